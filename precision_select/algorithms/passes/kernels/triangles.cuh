// The tiles on and below a diagonal, counted row by row.
#include "values.cuh"

struct InTriangle {
    u32 row, column;

    DEVICE explicit InTriangle(u32 index) {
        row = sqrtf(8.0f * index + 1) / 2;  // the right row, or one too many
        row -= u64(row) * (row + 1) / 2 > index;
        column = index - u64(row) * (row + 1) / 2;
    }
};
