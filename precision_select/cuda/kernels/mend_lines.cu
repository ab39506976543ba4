// Integers have no infinity, so add to each result of such a row or column its terms that are not finite.
// Both operands have K along their rows. A block takes a tile, and on ordinary data only looks at its lines.
#include "norms.cuh"

enum { A, B, OUT, A_LINES, B_LINES };
struct Settings { i64 rows, k, tiles, a_slab, b_slab; };
typedef Arguments<5, Settings> Args;

constexpr int TILE = 256;

DEVICE bool is_nan(f64 value) { return value != value; }
DEVICE bool is_nan(c128 value) { return is_nan(value.re) && is_nan(value.im); }

template <class T, class Address> DEVICE VALUE value_at(Address address) {
    return cast<VALUE>(*reinterpret_cast<const T*>(located<T>(address)));
}

extern "C" __global__ void __launch_bounds__(TILE) mend_lines(const Args args) {
    const Settings& settings = args.settings;
    Args::Place matrix = args.place(blockIdx.x / u32(settings.tiles));
    const i64 top = matrix.row() * TILE, column = blockIdx.x % u32(settings.tiles) * i64(TILE) + threadIdx.x;
    matrix.index[RANK] = 0;
    const Line* rows = reinterpret_cast<const Line*>(args.at(A_LINES, matrix));
    const Line of_b = reinterpret_cast<const Line*>(args.at(B_LINES, matrix))[min(column, args.columns() - 1)];
    if (!__syncthreads_or(of_b.end || rows[min(top + threadIdx.x, settings.rows - 1)].end) || column >= args.columns())
        return;

    const auto b = args.source<B>(matrix) + column * args.row_step(B);
    for (i64 row = top; row < min(top + TILE, settings.rows); ++row) {
        const Line of_a = rows[row];
        if (!(of_a.end || of_b.end)) continue;
        const auto a = args.source<A>(matrix) + row * args.row_step(A);
        VALUE sum = {};
        auto add_terms = [&](const Line& line, i64 slab) {
            for (i64 k = line.first * slab; k < min(line.end * slab, settings.k) && !is_nan(sum); ++k) {
                const VALUE x = value_at<A_TYPE>(a + k * args.column_step(A));
                const VALUE y = value_at<B_TYPE>(b + k * args.column_step(B));
                if (!(is_finite(x) && is_finite(y))) sum = add_product(x, y, sum);
            }
        };
        add_terms(of_a, settings.a_slab), add_terms(of_b, settings.b_slab);
        char* to = args.at(OUT, matrix) + row * args.row_step(OUT) + column * args.column_step(OUT);
        VALUE* out = reinterpret_cast<VALUE*>(to);
        *out = ADDS ? add(*out, sum) : sum;
    }
}
