// One of attention's arrays, a band of rows to a block and a row to a team: measure its channels, or scale them.
// DAMPS: a row that would pass FP16's range is scaled down as a whole, and DAMPING is told by how much.
// HAS_UNUSED: a row whose byte in USED is 0 may hold anything, and counts as zeros.
#include "arguments.cuh"
#include "sources.cuh"

enum { FROM, CHANNELS, TO, DAMPING, USED };
struct Settings { i64 rows, band_rows, team_bits; };
typedef Arguments<5, Settings> Args;

constexpr int MOST_CHANNELS = 256;
constexpr f32 TOP = 32768;

// Each thread takes eight channels of every so many rows. All take as many turns, as teams have to agree.
template <class Work> DEVICE void for_rows(const Args& args, const Args::Place& band, const Team& team, Work work) {
    Args::Place matrix = band;
    matrix.index[RANK] = 0;
    const i64 first = band.row() * args.settings.band_rows + (threadIdx.x >> args.settings.team_bits);
    const char* from = args.at(FROM, matrix);
#pragma unroll 4
    for (i64 passed = 0; passed < args.settings.band_rows; passed += blockDim.x >> args.settings.team_bits) {
        const i64 row = first + passed;
        const bool exists = row < args.settings.rows && 8 * team.lane < args.columns();
        f32 values[8] = {};
        if (exists && (!HAS_UNUSED || args.at(USED, matrix)[row * args.row_step(USED)])) {
            const char* at = from + row * args.row_step(FROM);
            SOURCE::unpack(SOURCE::fetch(at, 8 * team.lane, args.columns(), args.column_step(FROM)), values);
        }
        work(values, matrix, row, exists);
    }
}

DEVICE f32 finite_size(f32 value) { return is_finite(value) ? fabsf(value) : 0.0f; }

// CHANNELS gets the largest finite size in each channel of each band.
extern "C" __global__ void measure_channels(const Args args) {
    __shared__ int of_block[MOST_CHANNELS];  // floats that are not negative compare as their bits do
    const Team team(0, args.settings.team_bits, 1);
    const Args::Place band = args.place(blockIdx.x);
    of_block[threadIdx.x] = 0;
    __syncthreads();
    f32 largest[8] = {};
    for_rows(args, band, team, [&](f32(&values)[8], const Args::Place&, i64, bool) {
#pragma unroll
        for (int i = 0; i < 8; ++i) largest[i] = fmaxf(largest[i], finite_size(values[i]));
    });
#pragma unroll
    for (int i = 0; i < 8; ++i) atomicMax(of_block + 8 * team.lane + i, int(__float_as_uint(largest[i])));
    __syncthreads();
    if (threadIdx.x < args.columns()) reinterpret_cast<int*>(args.at(CHANNELS, band))[threadIdx.x] = of_block[threadIdx.x];
}

// CHANNELS holds a factor for each.
extern "C" __global__ void scale_channels(const Args args) {
    const Team team(0, args.settings.team_bits, 1);
    const Args::Place band = args.place(blockIdx.x);
    f32 factors[8] = {};
    if (8 * team.lane < args.columns()) load_vector(args.at(CHANNELS, band) + sizeof(factors) * team.lane, factors);
    for_rows(args, band, team, [&](f32(&values)[8], const Args::Place& matrix, i64 row, bool exists) {
        f32 largest = 0;
#pragma unroll
        for (int i = 0; i < 8; ++i) {
            values[i] = multiply(values[i], factors[i]);
            largest = fmaxf(largest, finite_size(values[i]));
        }
        if (DAMPS) {
            for (u32 distance = 1; distance < team.size; distance *= 2)
                largest = fmaxf(largest, __shfl_xor_sync(~0u, largest, distance));
            const f32 damping = largest > TOP ? TOP / largest : 1.0f;
#pragma unroll
            for (int i = 0; i < 8; ++i) values[i] = multiply(values[i], damping);
            if (exists && team.lane == 0)
                *reinterpret_cast<f32*>(args.at(DAMPING, matrix) + row * args.row_step(DAMPING)) = damping;
        }
        if (exists)
            store_vector<TARGET>(args.at(TO, matrix) + row * args.row_step(TO) + 8 * sizeof(TARGET) * team.lane, values);
    });
}
