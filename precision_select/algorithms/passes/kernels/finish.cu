// out = alpha * 2^(row exponent + column exponent) * (carry + the pieces) + beta * c + bias, computed in VALUE.
// The terms of centred lines join the sum before alpha. PIECES is their number, or -1 if a setting has it.
// Each view has its element type in NAME_TYPE, or Absent. Bit n of VECTORS: view n allows vector accesses.
// A thread takes WIDTH neighbours at a time: 4 where `out` allows it, or 1 to keep odd rows coalesced.
#include "centring.cuh"

struct Absent {};
enum { OUT, PIECE, CARRY, ROW_EXPONENTS, COLUMN_EXPONENTS, C, BIAS, ROW_TERMS, COLUMN_TERMS };
struct Settings { i64 team_bits, tiles, piece_stride, pieces; };
typedef Arguments<9, Settings> Args;

constexpr int WIDTH = VECTORS >> OUT & 1 ? 4 : 1, GROUPS = PER_THREAD / WIDTH;

// Calls `use(group, i, value)` for each of the thread's elements of a view, cast from T to As.
template <int VIEW, class T, class As, class Use>
DEVICE void read(const Args& args, const char* row, const i64 (&columns)[GROUPS], Use use) {
    if constexpr (!same<T, Absent>) {
        T values[GROUPS][WIDTH];
#pragma unroll
        for (int g = 0; g < GROUPS; ++g) {
            if constexpr (WIDTH > 1 && (VECTORS >> VIEW & 1)) load_vector(row + columns[g] * sizeof(T), values[g]);
            else {
#pragma unroll
                for (int i = 0; i < WIDTH; ++i)
                    values[g][i] = *reinterpret_cast<const T*>(row + (columns[g] + i) * args.column_step(VIEW));
            }
        }
#pragma unroll
        for (int i = 0; i < PER_THREAD; ++i) use(i / WIDTH, i % WIDTH, cast<As>(values[i / WIDTH][i % WIDTH]));
    }
}

template <class Value> DEVICE void finish_as(const Args& args) {
    // Backwards, to start with what the GEMM left in the cache.
    const Team team(gridDim.x - 1 - blockIdx.x, args.settings.team_bits, args.settings.tiles);
    const Args::Place place = args.place(team.row);
    const i64 first = (i64(team.tile) * GROUPS * team.size + team.lane) * WIDTH, stride = team.size * WIDTH;
    if (!place.exists || first >= args.columns()) return;
#if ONLY_TERMS  // `out` has all the rest already
    if (const Terms of_row = *reinterpret_cast<const Terms*>(args.at(ROW_TERMS, place)); is_zero(of_row.factor) && is_zero(of_row.dot)) return;
#endif
    // Groups past the end read the thread's first group again, which keeps the loads free of branches.
    i64 columns[GROUPS];
#pragma unroll
    for (int g = 0; g < GROUPS; ++g) columns[g] = first + g * stride < args.columns() ? first + g * stride : first;

    Value sums[GROUPS][WIDTH] = {};
    auto add_in = [&](int g, int i, Value value) { sums[g][i] = add(sums[g][i], value); };
    read<CARRY, CARRY_TYPE, Value>(args, args.at(CARRY, place), columns, add_in);
#pragma unroll 4
    for (int piece = 0; piece < (PIECES < 0 ? args.settings.pieces : PIECES); ++piece)
        read<PIECE, PIECE_TYPE, Value>(args, args.at(PIECE, place) + piece * args.settings.piece_stride, columns,
                                       add_in);

    constexpr bool BY_ROW = !same<ROW_EXPONENTS_TYPE, Absent>, BY_COLUMN = !same<COLUMN_EXPONENTS_TYPE, Absent>;
    const int row_exponent = !BY_ROW ? 0 : *reinterpret_cast<const int*>(args.at(ROW_EXPONENTS, place));
    auto unscale = [&](int g, int i, int exponent) { sums[g][i] = scaled(sums[g][i], row_exponent + exponent); };
    read<COLUMN_EXPONENTS, COLUMN_EXPONENTS_TYPE, int>(args, args.at(COLUMN_EXPONENTS, place), columns, unscale);
    if constexpr (!same<ROW_TERMS_TYPE, Absent>) {
        const Terms of_row = *reinterpret_cast<const Terms*>(args.at(ROW_TERMS, place));
        if (!is_zero(of_row.factor) || !is_zero(of_row.dot))
            read<COLUMN_TERMS, Terms, Terms>(args, args.at(COLUMN_TERMS, place), columns, [&](int g, int i, Terms of_column) {
                sums[g][i] = with_terms(sums[g][i], of_row, of_column);
            });
    }
    const Value alpha = scalar<Value>(args.alpha), beta = scalar<Value>(args.beta);
#pragma unroll
    for (int i = 0; i < PER_THREAD; ++i) {
        Value& sum = sums[i / WIDTH][i % WIDTH];
        if (BY_ROW && !BY_COLUMN) sum = scaled(sum, row_exponent);
        if (ALPHA) sum = multiply(alpha, sum);
    }
    read<C, C_TYPE, Value>(args, args.at(C, place), columns,
                           [&](int g, int i, Value value) { add_in(g, i, multiply(beta, value)); });
    read<BIAS, BIAS_TYPE, Value>(args, args.at(BIAS, place), columns, add_in);

    char* out = args.at(OUT, place);
#pragma unroll
    for (int g = 0; g < GROUPS; ++g) {
        if (first + g * stride >= args.columns()) break;
        if constexpr (WIDTH > 1) store_vector<OUT_TYPE>(out + columns[g] * sizeof(OUT_TYPE), sums[g]);
        else *reinterpret_cast<OUT_TYPE*>(out + columns[g] * args.column_step(OUT)) = cast<OUT_TYPE>(sums[g][0]);
    }
}

extern "C" __global__ void __launch_bounds__(256) finish(const Args args) { finish_as<VALUE>(args); }
