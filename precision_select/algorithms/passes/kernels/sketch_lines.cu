// Fold each sampled line into SAMPLED sums, with random signs. That keeps the angles between lines, also where a few
// values hold most of a norm. blockIdx.y picks the operand, and a team takes a line. Both have K along their rows.
#include "centring.cuh"

enum { A, B, SKETCHES, COUNTERS };
struct Settings { i64 a_lines, b_lines, team_bits, turns, spacing, counters; };
typedef Arguments<4, Settings> Args;

constexpr int THREADS = 256, DEPTH = 16;

template <int SIDE, class T> DEVICE f32 folded(const Args& args, const Args::Place& matrix, const Team& team, i64 line) {
    const auto from = args.source<A + SIDE>(matrix) + line * args.row_step(A + SIDE);
    f32 sum = 0;
    for (int first = 0; first < args.settings.turns; first += DEPTH) {
        f32 values[DEPTH];
        auto k = [&](int d) { return (first + d) * args.settings.spacing + team.lane; };
#pragma unroll
        for (int d = 0; d < DEPTH; ++d) {
            const char* address = located<T>(from + min(k(d), args.columns() - 1) * args.column_step(A + SIDE));
            values[d] = k(d) < args.columns() ? cast<f32>(*reinterpret_cast<const T*>(address)) : 0;
        }
#pragma unroll
        for (int d = 0; d < DEPTH; ++d) sum += hashed(k(d) + 1) & 1 ? values[d] : -values[d];
    }
    return sum;
}

extern "C" __global__ void __launch_bounds__(THREADS) sketch_lines(const Args args) {
    const Settings& settings = args.settings;
    for (i64 i = blockIdx.x * i64(THREADS) + threadIdx.x; i < settings.counters; i += gridDim.x * i64(THREADS))
        reinterpret_cast<u32*>(args.start[COUNTERS])[i] = 0;
    const Team team(blockIdx.x, settings.team_bits, 1);
    Args::Place matrix = args.place(team.row);
    const u32 index = matrix.row();
    matrix.index[RANK] = 0;
    const i64 line = sampled_line(index, blockIdx.y ? settings.b_lines : settings.a_lines);
    __shared__ f32 sums[THREADS];
    sums[threadIdx.x] = line < 0     ? 0
                        : blockIdx.y ? folded<1, B_TYPE>(args, matrix, team, line)
                                     : folded<0, A_TYPE>(args, matrix, team, line);
    __syncthreads();
    if (team.lane >= SAMPLED) return;
    f32 sum = 0;
    for (u32 other = 0; other < team.size; other += SAMPLED) sum += sums[threadIdx.x + other];
    char* sketches = args.at(SKETCHES, matrix) + blockIdx.y * args.row_step(SKETCHES);
    reinterpret_cast<f32*>(sketches)[index * SAMPLED + team.lane] = sum;
}
