// An operand's direction: the mean of those sampled lines that point the same way, each brought to a norm near 1.
// blockIdx.y picks the operand. Every block finds those lines from the sketches, and then takes its share of K.
#include "centring.cuh"

enum { A, B, SKETCHES, DIRECTIONS, HEADINGS };
struct Settings { i64 a_lines, b_lines, k; };
typedef Arguments<5, Settings> Args;

constexpr int THREADS = 4 * SAMPLED, QUARTER = SAMPLED / 4;
// Lines that centring would shrink enough have a cosine of 0.64 or more. Those of unrelated sketches spread by 0.125.
constexpr f32 ALIKE = 0.55f;

struct Shared {
    alignas(16) f32 units[SAMPLED][SAMPLED + 4];  // a column for each line
    f32 cosines[SAMPLED][SAMPLED + 1], norms[SAMPLED], scores[SAMPLED], weights[SAMPLED], partial[THREADS];
    i64 lines[SAMPLED];
};

DEVICE f32 sum_of_four_lanes(f32 value) {
    value += __shfl_xor_sync(~0u, value, 1);
    return value + __shfl_xor_sync(~0u, value, 2);
}

// A line that is not finite, or whose size is near FP32's limits, counts as zero.
DEVICE void normalise(const f32* sketches, Shared& shared) {
    const int line = threadIdx.x / 4, first = threadIdx.x % 4 * QUARTER;
    f32 values[QUARTER], total = 0, squares = 0;
    load_vector(reinterpret_cast<const char*>(sketches + line * SAMPLED + first), values);
#pragma unroll
    for (int i = 0; i < QUARTER; ++i) total += fabsf(values[i]);
    total = sum_of_four_lanes(total);
    const bool counts = total > 0x1p-100f && total < 0x1p100f;
    const f32 inverse = 1 / total;
#pragma unroll
    for (int i = 0; i < QUARTER; ++i) values[i] = counts ? values[i] * inverse : 0, squares += values[i] * values[i];
    const f32 norm = sqrtf(sum_of_four_lanes(squares)), factor = counts ? 1 / norm : 0;
#pragma unroll
    for (int i = 0; i < QUARTER; ++i) shared.units[first + i][line] = values[i] * factor;
    shared.norms[line] = counts ? norm * total : 0;
}

DEVICE void find_cosines(Shared& shared) {
    const int top = threadIdx.x / QUARTER * 4, left = threadIdx.x % QUARTER * 4;
    f32 sums[4][4] = {};
#pragma unroll 8
    for (int k = 0; k < SAMPLED; ++k) {
        f32 down[4], across[4];
        load_vector(reinterpret_cast<const char*>(&shared.units[k][top]), down);
        load_vector(reinterpret_cast<const char*>(&shared.units[k][left]), across);
#pragma unroll
        for (int i = 0; i < 16; ++i) sums[i / 4][i % 4] += down[i / 4] * across[i % 4];
    }
#pragma unroll
    for (int i = 0; i < 16; ++i) shared.cosines[top + i / 4][left + i % 4] = sums[i / 4][i % 4];
}

// The line that most others are like, or -1 if no two are alike.
DEVICE int leading_line(Shared& shared) {
    const int line = threadIdx.x / 4;
    f32 score = 0;
#pragma unroll
    for (int other = threadIdx.x % 4; other < SAMPLED; other += 4) {
        const f32 cosine = fabsf(shared.cosines[line][other]);
        score += cosine > ALIKE && other != line ? cosine : 0;
    }
    shared.scores[line] = score = sum_of_four_lanes(score);
    if (!__syncthreads_or(score > 0)) return -1;
    int best = 0;
    for (int other = 1; other < SAMPLED; ++other) best = shared.scores[other] > shared.scores[best] ? other : best;
    return best;
}

template <int SIDE, class T>
DEVICE f32 weighted_sum(const Args& args, const Args::Place& matrix, const Shared& shared, i64 k) {
    const auto from = args.source<A + SIDE>(matrix) + k * args.column_step(A + SIDE);
    const int first = threadIdx.x / SAMPLED * QUARTER;
    f32 values[QUARTER], sum = 0;
#pragma unroll
    for (int i = 0; i < QUARTER; ++i) {
        const char* address = located<T>(from + shared.lines[first + i] * args.row_step(A + SIDE));
        values[i] = cast<f32>(*reinterpret_cast<const T*>(address)) * shared.weights[first + i];
    }
    // The sketch of a long line has not seen all its values, so some may yet be huge or NaN.
#pragma unroll
    for (int i = 0; i < QUARTER; ++i) sum += fabsf(values[i]) < 16 ? values[i] : 0;
    return sum;
}

extern "C" __global__ void __launch_bounds__(THREADS) find_directions(const Args args) {
    Args::Place matrix = args.place(blockIdx.x);
    const i64 share = matrix.row(), k = args.settings.k;
    matrix.index[RANK] = 0;
    auto own = [&](int view) { return args.at(view, matrix) + blockIdx.y * args.row_step(view); };
    __shared__ Shared shared;
    normalise(reinterpret_cast<const f32*>(own(SKETCHES)), shared);
    __syncthreads();
    find_cosines(shared);
    __syncthreads();
    const int leader = leading_line(shared);
    if (share == 0 && threadIdx.x == 0) *reinterpret_cast<Heading*>(own(HEADINGS)) = {leader < 0 ? 0 : shared.norms[leader], 0};
    f32* direction = reinterpret_cast<f32*>(own(DIRECTIONS));
    if (leader < 0) {
        for (i64 i = share * THREADS + threadIdx.x; i < args.columns(); i += args.rows() * THREADS) direction[i] = 0;
        return;
    }

    int alike = 0;
    for (int line = 0; line < SAMPLED; ++line) alike += fabsf(shared.cosines[leader][line]) > ALIKE;
    if (const int line = threadIdx.x; line < SAMPLED) {
        const f32 cosine = shared.cosines[leader][line];
        const bool counts = fabsf(cosine) > ALIKE;
        shared.weights[line] = counts ? copysignf(1 / shared.norms[line], cosine) : 0;
        shared.lines[line] = sampled_line(counts ? line : leader, blockIdx.y ? args.settings.b_lines : args.settings.a_lines);
    }
    for (i64 first = share * SAMPLED; first < args.columns(); first += args.rows() * SAMPLED) {
        __syncthreads();
        const i64 at = first + threadIdx.x % SAMPLED;
        shared.partial[threadIdx.x] = at >= k      ? 0
                                      : blockIdx.y ? weighted_sum<1, B_TYPE>(args, matrix, shared, at)
                                                   : weighted_sum<0, A_TYPE>(args, matrix, shared, at);
        __syncthreads();
        const f32* own_sums = shared.partial + threadIdx.x;
        if (threadIdx.x < SAMPLED)
            direction[at] = (own_sums[0] + own_sums[SAMPLED] + own_sums[2 * SAMPLED] + own_sums[3 * SAMPLED]) / alike;
    }
}
