// The guarded conversion of convert_rows.cu, reading each row twice. That lets it do two things more.
// A long row can be cut into tiles, a block each: one launch then MEASURES them, and the next CONVERTS.
// If BALANCED, it replaces an earlier conversion with a balanced one where that is needed.
#include "balance.cuh"
#include "centring.cuh"
#include "guard.cuh"

enum { FROM, TO, EXPONENTS, SIZES, A_LEVELS, B_LEVELS, MISSING, ROW_FACTORS, COLUMN_FACTORS };
struct Settings { i64 source_rows, source_columns, team_bits, tiles, tile_columns, side; Parts parts; };
typedef Arguments<9, Settings> Args;

constexpr int DEPTH = (BALANCED ? 2 : 4) / (is_complex<VALUE> ? 2 : 1);

extern "C" __global__ void __launch_bounds__(256) rescale_rows(const Args args) {
    if (BALANCED && !needs_balancing(args, MISSING)) return;
    const Settings& settings = args.settings;
    // Backwards, to start with what the measuring launch left in the cache.
    const Team team(MEASURES ? blockIdx.x : gridDim.x - 1 - blockIdx.x, settings.team_bits, settings.tiles);
    Args::Place place = args.place(team.row);
    char* to = args.at(TO, place);
    const bool in_source = place.exists && place.row() < settings.source_rows;
    if (!in_source) place.index[RANK] = 0;
    const auto from = args.source<FROM>(place);
    int* exponent_at = reinterpret_cast<int*>(args.at(EXPONENTS, place));
    Size* sizes = reinterpret_cast<Size*>(args.at(SIZES, place));
    const Shifts shifts = BALANCED ? Shifts(args, A_LEVELS, place) : Shifts();
    const i64 start = team.tile * settings.tile_columns, end = start + settings.tile_columns, stride = 8 * team.size;
    const i64 readable = in_source ? min(end, settings.source_columns) : 0;
    const i64 writable = place.exists ? min(end, args.columns()) : 0;
    const f32 factor = CENTRED && in_source ? *reinterpret_cast<const f32*>(args.at(ROW_FACTORS, place)) : 0;

    // Calls `use(column, values)` for each of the thread's octets, shifted and divided by 2^exponent if it `scales`.
    auto walk = [&](i64 stop, bool scales, int exponent, auto use) {
        for (i64 first = start + 8 * team.lane; first < stop; first += DEPTH * stride) {
            SOURCE::Raw raw[DEPTH];
#pragma unroll
            for (int d = 0; d < DEPTH; ++d)
                raw[d] = SOURCE::fetch(from, first + d * stride, readable, args.column_step(FROM));
#pragma unroll
            for (int d = 0; d < DEPTH; ++d) {
                const i64 column = first + d * stride;
                VALUE values[8];
                SOURCE::unpack(raw[d], values);
                if (CENTRED && column < readable)
                    centre(values, factor, args.at(COLUMN_FACTORS, place) + column * sizeof(f32));
                if (BALANCED && column < readable) {
#pragma unroll
                    for (int i = 0; i < 8; ++i) values[i] = shifted(values[i], shifts.at(column + i) - exponent);
                } else if (!BALANCED && scales) apply_scale(values, exponent);
                if (column < stop) use(column, values);
            }
        }
    };

    Size size = Size::of_nothing();
    if (MEASURES) {
        const int undone = BALANCED && in_source ? *exponent_at - HEADROOM : 0;
        walk(readable, false, undone, [&](i64, VALUE (&values)[8]) { size.absorb(values); });
        size.exponent += undone;
    } else {
        for (i64 tile = team.lane; tile < settings.tiles; tile += team.size) size.merge(sizes[tile]);
    }
    size = size_of_team(size, team);
    if (!CONVERTS) {
        if (in_source && team.lane == 0) sizes[team.tile] = size;
        return;
    }
    const int exponent = agreed_exponent(size, team);
    if (in_source && team.lane == 0 && team.tile == 0) *exponent_at = exponent;
    walk(writable, true, exponent,
         [&](i64 column, VALUE (&values)[8]) { store_inputs(to + column * STORED_BYTES, values, settings.parts); });
    start_missing(args, MISSING);
    // The last row's blocks start first, so their extra pass holds nothing up.
    if (BALANCE == STARTS_LEVELS && in_source && place.row() == settings.source_rows - 1) {
        int* levels = levels_of(args, A_LEVELS, place, settings.side);
        walk(readable, true, exponent, [&](i64 column, VALUE (&values)[8]) { start_levels(levels + column, values); });
    }
}
