// Copy some rows of a stored weight, and their exponents if it is SCALED. The batch's shape is that of the index.
// Without INDEXED, the rows are evenly spaced. An index that is out of range WRAPS, or gives a row of NaNs.
#include "arguments.cuh"

enum { FROM, INDEX, TO, FROM_EXPONENTS, TO_EXPONENTS };
struct Settings { i64 source_rows, pitch, spacing, team_bits, tiles; };
typedef Arguments<5, Settings> Args;

extern "C" __global__ void __launch_bounds__(256) take_rows(const Args args) {
    const Settings& settings = args.settings;
    const Team team(blockIdx.x, settings.team_bits, settings.tiles);
    const Args::Place place = args.place(team.row);
    const i64 unit = i64(team.tile) * team.size + team.lane;
    if (!place.exists || unit >= args.columns()) return;
    i64 row = team.row * settings.spacing;
    bool exists = true;
    if (INDEXED) {
        row = *reinterpret_cast<const INDEX_TYPE*>(args.at(INDEX, place));
        if (WRAPS) row %= settings.source_rows;
        if (row < 0) row += settings.source_rows;
        exists = 0 <= row && row < settings.source_rows;
    }
    UNIT bytes;
    if (exists) bytes = reinterpret_cast<const UNIT*>(args.start[FROM] + row * settings.pitch)[unit];
    else memset(&bytes, 0xFF, sizeof(bytes));
    reinterpret_cast<UNIT*>(args.at(TO, place))[unit] = bytes;
    if (SCALED && unit == 0) {
        const int* exponents = reinterpret_cast<const int*>(args.start[FROM_EXPONENTS]);
        *reinterpret_cast<int*>(args.at(TO_EXPONENTS, place)) = exists ? exponents[row] : 0;
    }
}
