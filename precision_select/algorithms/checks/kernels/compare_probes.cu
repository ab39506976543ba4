// Add up, over all rows, how far the result's probes lie from those of alpha * a @ b + beta * c + bias.
// A thread takes a row, whose columns are the planes. RUNNING gathers the fields of `ProbeTotals` in
// policies/measurement.py, and counts the blocks; the last one copies them to TOTALS, which is in the host's memory.
#include "probes.cuh"

enum { OF_RESULT, OF_PRODUCT, OF_C, OF_BIAS, RUNNING, TOTALS };
struct Settings { i64 rows; };
typedef Arguments<6, Settings> Args;

enum { RESULT_SQUARES = PROBES, TERM_SQUARES, DROPPED, OVERFLOWED, FIELDS };
constexpr int THREADS = 256;

extern "C" __global__ void __launch_bounds__(THREADS) compare_probes(const Args args) {
    const i64 count = i64(blockIdx.x) * THREADS + threadIdx.x;
    const Args::Place row = args.place(count);
    auto read = [&](int view, int plane) {
        return cast<WIDE>(*reinterpret_cast<const VALUE*>(args.at(view, row) + plane * args.column_step(view)));
    };
    const WIDE alpha = scalar<WIDE>(args.alpha), beta = scalar<WIDE>(args.beta);
    f64 fields[FIELDS] = {};
    bool dropped = false, overflowed = false;
#pragma unroll
    for (int plane = 0; plane < PROBES; ++plane) {
        WIDE exact = multiply(alpha, read(OF_PRODUCT, plane));
        if (HAS_C) exact = multiply_add(beta, read(OF_C, plane), exact);
        if (HAS_BIAS) exact = add(exact, read(OF_BIAS, plane));
        const WIDE result = read(OF_RESULT, plane);
        dropped |= !is_finite(exact), overflowed |= !is_finite(result);
        // A difference whose square underflows must not pass for none.
        const WIDE difference = multiply_add(cast<WIDE>(-1.0), exact, result);
        fields[plane] = is_zero(difference) ? 0 : max(squared(difference), 1e-300);
    }
    fields[RESULT_SQUARES] = real_part(read(OF_RESULT, SQUARES));
    fields[TERM_SQUARES] = squared(alpha) * real_part(read(OF_PRODUCT, SQUARES));
    fields[DROPPED] = dropped, fields[OVERFLOWED] = overflowed && !dropped;

    __shared__ f64 partial[FIELDS][THREADS];
#pragma unroll
    for (int field = 0; field < FIELDS; ++field) {
        const bool counts = count < args.settings.rows && (field >= DROPPED || !(dropped || overflowed));
        partial[field][threadIdx.x] = counts ? fields[field] : 0;
    }
    f64* running = reinterpret_cast<f64*>(args.start[RUNNING]);
    for (u32 width = 16; width; width /= 16) {
        __syncthreads();
        const u32 field = threadIdx.x / 16, lane = threadIdx.x % 16;
        if (field >= FIELDS || lane >= width) continue;
        f64 sum = 0;
        for (u32 i = 0; i < 16; ++i) sum += partial[field][lane + i * width];
        if (width > 1) partial[field][lane] = sum;
        else atomicAdd(running + field, sum);
    }
    __threadfence();
    __syncthreads();
    const bool is_last = __syncthreads_or(threadIdx.x == 0 && atomicAdd(running + FIELDS, 1.0) == gridDim.x - 1);
    if (is_last && threadIdx.x < FIELDS)
        reinterpret_cast<f64*>(args.start[TOTALS])[threadIdx.x] = atomicAdd(running + threadIdx.x, 0.0);
}
