// Convert and pad an operand from SOURCE to TARGET, through VALUE. With a guard, each row gets its own scale.
// A team keeps the first HELD octets of each thread in registers, so a row that FITS is read only once.
// 16-bit values may stay PACKED there and be unpacked twice, which lets as many bytes be under way as with FP32.
#include "balance.cuh"
#include "centring.cuh"
#include "guard.cuh"
#include "sources.cuh"

enum { FROM, TO, EXPONENTS, A_LEVELS, B_LEVELS, MISSING, ROW_FACTORS, COLUMN_FACTORS };
struct Settings { i64 source_rows, source_columns, team_bits, tiles, side; Parts parts; };
typedef Arguments<8, Settings> Args;

// If the compiler cannot tell that `zero` is zero, it cannot keep what it has unpacked before, and spill it.
template <class Value> DEVICE void unpack_words(uint4 words, u32 zero, Value (&values)[8]) {
    if constexpr (PACKED) {
        const u32 same_words[] = {words.x | zero, words.y | zero, words.z | zero, words.w | zero};
        SOURCE::Raw raw;
        memcpy(&raw, same_words, sizeof(same_words));
        SOURCE::unpack(raw, values);
    }
}

template <class Value> DEVICE void convert(const Args& args) {
    const Settings& settings = args.settings;
    // After a pass that measured the lines, backwards, to start with what it left in the cache.
    const Team team(CENTRED ? gridDim.x - 1 - blockIdx.x : blockIdx.x, settings.team_bits, settings.tiles);
    Args::Place place = args.place(team.row);
    char* to = args.at(TO, place);
    int* exponent_at = reinterpret_cast<int*>(args.at(EXPONENTS, place));
    const bool in_source = place.exists && place.row() < settings.source_rows;
    if (!in_source) place.index[RANK] = 0;
    const auto from = args.source<FROM>(place);
    const i64 readable = in_source ? settings.source_columns : 0, writable = place.exists ? args.columns() : 0;
    const i64 step = args.column_step(FROM), stride = 8 * team.size;
    const i64 rest = HELD * stride + 8 * team.lane;
    constexpr int BUNDLES = HELD / SOURCE::OCTETS;
    auto start = [&](int h) {
        return i64(bundle_start((size_t(team.tile) * BUNDLES + h / SOURCE::OCTETS) * team.size + team.lane));
    };
    auto beyond = [](int h) { return h % SOURCE::OCTETS * SOURCE::APART; };

    const bool starts_levels = BALANCE == STARTS_LEVELS && in_source && place.row() == 0;
    auto levels = [&] { return levels_of(args, A_LEVELS, place, settings.side); };

    const f32 factor = CENTRED && in_source ? *reinterpret_cast<const f32*>(args.at(ROW_FACTORS, place)) : 0;
    auto unpack = [&](const SOURCE::Raw& raw, i64 column, Value (&values)[8]) {
        SOURCE::unpack(raw, values);
        if (CENTRED && column < readable) centre(values, factor, args.at(COLUMN_FACTORS, place) + column * sizeof(f32));
    };

    SOURCE::Raw raw[HELD];
    uint4 packed[HELD];
    Value held[PACKED ? 1 : HELD][8], values[8];
#pragma unroll
    for (int h = 0; h < HELD; ++h) {
        if constexpr (PACKED) packed[h] = start(h) < readable ? *reinterpret_cast<const uint4*>(located<u16>(from + 2 * start(h))) : uint4{};
        else raw[h] = SOURCE::fetch(from, start(h), readable, step, beyond(h));
    }
#pragma unroll
    for (int h = 0; h < (PACKED ? 0 : HELD); ++h) unpack(raw[h], start(h), held[h]);

    int exponent = 0;
    if constexpr (GUARD != 0) {
        Size size = Size::of_nothing();
#pragma unroll
        for (int h = 0; h < HELD; ++h) {
            if (PACKED) unpack_words(packed[h], 0, held[0]);
            size.absorb(held[PACKED ? 0 : h]);
        }
        for (i64 column = rest; !FITS && column < readable; column += stride) {
            unpack(SOURCE::fetch(from, column, readable, step), column, values);
            size.absorb(values);
        }
        exponent = agreed_exponent(size_of_team(size, team), team);
        if (in_source && team.lane == 0) *exponent_at = exponent;
#pragma unroll
        for (int h = 0; h < (PACKED ? 0 : HELD); ++h) apply_scale(held[h], exponent);
        for (i64 column = rest; !FITS && column < writable; column += stride) {
            unpack(SOURCE::fetch(from, column, readable, step), column, values);
            apply_scale(values, exponent);
            if (starts_levels) start_levels(levels() + column, values);
            store_inputs(to + column * STORED_BYTES, values, settings.parts);
        }
    }
#pragma unroll
    for (int h = 0; h < HELD; ++h) {
        if (start(h) >= writable) continue;
        if constexpr (PACKED) {
            unpack_words(packed[h], u32(settings.team_bits >> 32), held[0]);
            apply_scale(held[0], exponent);
            if (starts_levels) start_levels(levels() + start(h), held[0]);
        }
        store_inputs(to + (start(h) + beyond(h)) * STORED_BYTES, held[PACKED ? 0 : h], settings.parts);
    }
    if constexpr (BALANCE == STARTS_LEVELS) {
        start_missing(args, MISSING);
#pragma unroll
        for (int h = 0; h < (PACKED ? 0 : HELD); ++h)
            if (starts_levels && start(h) < writable) start_levels(levels() + start(h), held[h]);
    }
}

// Several blocks must fit a multiprocessor, or its loads stop whenever one waits at its barrier. Blackwell's compiler
// needs more registers for the same code, and would spill them. With centring, so would those before Hopper's, and FP8.
#if __CUDA_ARCH__ >= 1000 || (CENTRED && __CUDA_ARCH__ < 900)
constexpr int RESIDENT_THREADS = 768;
#else
constexpr int RESIDENT_THREADS = CENTRED && same<TARGET, f8> ? 768 : 1024;
#endif
constexpr int LEAST_BLOCKS = GUARD && sizeof(VALUE) == 4 ? RESIDENT_THREADS / BLOCK : 0;

extern "C" __global__ void __launch_bounds__(BLOCK, LEAST_BLOCKS) convert_rows(const Args args) {
    convert<VALUE>(args);
}
