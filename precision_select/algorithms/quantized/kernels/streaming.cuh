// Bringing x and the weight through shared memory, STAGES - 1 steps ahead of their use.
//
// GGUF's blocks have odd sizes. So the weight is copied as it is, a CHUNK of each row at a time, and is taken apart
// only in shared memory. Every chunk starts at a multiple of CHUNK_ALIGNMENT bytes.
#include "fused.cuh"

// Where a byte of a row goes in shared memory, as the bits of its offset that are flipped.
struct InOrder {
    static DEVICE constexpr u32 flips(u32, u32) { return 0; }
};

// The four lanes of a row, for two tokens, read x at the same time. Bits 4 to 6 of an offset choose the banks, so each
// thing that tells those eight apart gets one of them. Copies stay within their 128 bytes, which keeps them fast.
struct AcrossBanks {
    static constexpr u32 LOW = sizeof(X_TYPE) << LOW_BIT, HIGH = sizeof(X_TYPE) << HIGH_BIT;
    static constexpr u32 FREE = 0x70 & ~LOW & ~HIGH, OF_TOKEN = FREE & -FREE;
    static constexpr u32 OF_HIGH = (FREE - OF_TOKEN) & -(FREE - OF_TOKEN), OF_LOW = FREE - OF_TOKEN - OF_HIGH;

    static DEVICE constexpr u32 flips(u32 token, u32 offset) {
        return token % 2 * OF_TOKEN | (offset & HIGH ? OF_HIGH : 0) | (offset & LOW ? OF_LOW : 0);
    }
};

// The last row's last piece may reach past the array, so it is read by bytes.
struct Tail {
    const char* from;
    u32 to, present;

    DEVICE void copy() const {
        u32 words[4] = {};
#pragma unroll
        for (u32 i = 0; i < 15; ++i) words[i / 4] |= (i < present ? u32(u8(from[i])) : 0) << i % 4 * 8;
        *reinterpret_cast<uint4*>(dynamic_shared() + to) = {words[0], words[1], words[2], words[3]};
    }
};

// Room from START on for SLOTS runs of BYTES from each of LINES rows, and a thread's share in filling it.
// A run is copied as the aligned 16-byte pieces that cover it. Past a row's end come zeros, which are zeros in every
// format. Rows past the last are left as they happen to be, since their results are dropped.
// IS_RAGGED: a row may end inside a piece.
template <u32 START, u32 SLOTS, u32 LINES, u32 BYTES, u32 ALIGNMENT, bool IS_RAGGED, class Order> struct Ring {
    static constexpr u32 PIECES = (BYTES + 16 - ALIGNMENT + 15) / 16;
    static constexpr u32 PITCH = (PIECES | same<Order, InOrder>) * 16;  // an odd count puts 8 rows in different banks
    static constexpr u32 SLOT = LINES * PITCH, END = START + SLOTS * SLOT;
    static constexpr u32 ACROSS = PIECES < THREADS ? PIECES : THREADS, DOWN = THREADS / ACROSS;
    static_assert(END <= SHARED_BYTES, "the launch gives too little memory");

    const char* from;
    i64 stride;
    int rows_left, bytes_left;
    u32 to, filling = START, reading = START;

    DEVICE Ring(const char* first, i64 pitch, i64 rows, u32 first_run, u32 row_bytes) {
        const u32 row = threadIdx.x / ACROSS, piece = threadIdx.x % ACROSS * 16;
        from = kept(first + row * pitch + (first_run * BYTES + piece)), stride = kept(DOWN * pitch);
        rows_left = kept(row < DOWN ? int(min(rows, i64(LINES))) - int(row) : 0);
        bytes_left = kept(int(row_bytes - first_run * BYTES - piece));
        to = kept(row * PITCH + (piece ^ Order::flips(row, piece)));
    }

    static DEVICE u32 after(u32 slot) { return slot + SLOT == END ? START : slot + SLOT; }

    template <bool IS_NEAR_END> DEVICE void copy() const {
        const char* row = from;
        Tail tail = {};
#pragma unroll
        for (int down = 0; down < LINES; down += DOWN, row += stride) {
            const int before = ALIGNMENT == 16 ? 0 : reinterpret_cast<size_t>(row) % 16;
#pragma unroll
            for (int across = 0; across < 16 * PIECES; across += 16 * ACROSS) {
                const u32 present = IS_NEAR_END ? max(0, min(bytes_left + before - across, 16)) : 16;
                const u32 target = filling + (to ^ Order::flips(down, across)) + down * PITCH + across;
                const bool exists = down < rows_left && (PIECES % ACROSS == 0 || across / 16 + threadIdx.x < PIECES);
                const bool is_tail = IS_RAGGED && present % 16 && down == rows_left - 1;
                if (exists && is_tail) tail = {row - before + across, target, present};
                if (exists && !is_tail) start_copy(target, row - before + across, present);
            }
        }
        if (tail.present) tail.copy();
    }

    DEVICE void fill() {
        if (bytes_left >= int((PIECES - 1) / ACROSS * ACROSS * 16 + 16)) copy<false>();
        else copy<true>();
        from += BYTES, bytes_left -= BYTES, filling = after(filling);
    }

    DEVICE u32 next() {
        const u32 slot = reading;
        reading = after(reading);
        return slot;
    }
};

constexpr u32 STEPS = CHUNK / STEP, CHUNK_BYTES = SOURCE::bytes_of(CHUNK);
// The weight comes first, as its decoders may read a word too far.
typedef Ring<0, (STAGES - 2) / STEPS + 2, ROWS, CHUNK_BYTES, CHUNK_ALIGNMENT, RAGGED_WEIGHT, InOrder> WeightRing;
constexpr u32 INPUTS_START = (WeightRing::END + 127) / 128 * 128;
typedef Ring<INPUTS_START, STAGES, TOKENS, STEP * sizeof(X_TYPE), 16, RAGGED_X, AcrossBanks> InputRing;

// What a lane can read during one step.
struct Step {
    const Lane& lane;
    u32 weight[2], x, column;

    // The nth of its rth row.
    DEVICE SOURCE::Raw octet(u32 r, u32 n) const {
        const At at = column_of(lane.layer, lane.quarter, n);
        return SOURCE::fetch_staged({weight[r % 2], 8 * r * WeightRing::PITCH}, {at.own, column + at.constant});
    }

    // The values of x that go with it.
    template <class T, int N> DEVICE void load_inputs(At token, u32 n, T (&values)[N]) const {
        const At at = column_of(lane.layer, lane.quarter, n) * int(sizeof(X_TYPE)), row = token * int(InputRing::PITCH);
        const u32 flips = AcrossBanks::flips(token.own + token.constant % 2, at.own);
        uint4 pieces[sizeof(values) / 16];
#pragma unroll
        for (u32 i = 0; i < sizeof(values) / 16; ++i) {
            const u32 flipped = (at.own + at.constant % 128 + 16 * i) ^ flips;
            pieces[i] = load<uint4>(Staged{x + row.own + flipped, row.constant + at.constant / 128 * 128});
        }
        memcpy(values, pieces, sizeof(values));
    }
};

// Calls `use(step)` for each step of the block's slice of K. Afterwards the shared memory is free.
template <class Use> DEVICE void stream(const Args& args, const Lane& lane, Use use) {
    const u32 k = args.settings.k, first = blockIdx.y * args.settings.slice_chunks;
    const i64 pitch = args.column_step(WEIGHT), x_pitch = args.row_step(X);
    const char* first_row = args.start[WEIGHT] + lane.first_row * pitch;
    i64 x_row = lane.first_token;
    if (ROUTED) {
        const i64 expert = *reinterpret_cast<const i64*>(args.start[EXPERTS] + x_row * args.row_step(EXPERTS));
        first_row += expert * args.settings.expert_stride, x_row = u32(x_row) / u32(args.settings.choices);
    }
    WeightRing weight(first_row, pitch, args.columns() - lane.first_row, first, SOURCE::bytes_of(k));
    InputRing x(args.start[X] + x_row * x_pitch, x_pitch, args.rows() - lane.first_token, first * STEPS, k * sizeof(X_TYPE));
    u32 chunks_left = max(0, min(int(args.settings.slice_chunks), int((k + CHUNK - 1) / CHUNK - first)));
    u32 low_bits = reinterpret_cast<size_t>(first_row) + lane.row * pitch + first * CHUNK_BYTES;
    auto fetch = [&](u32 ahead) {
        if (ahead / STEPS < chunks_left) {
            if (ahead % STEPS == 0) weight.fill();
            x.fill();
        }
        end_group_of_copies();
    };
#pragma unroll
    for (u32 ahead = 0; ahead < STAGES - 1; ++ahead) fetch(ahead);
#pragma unroll 1
    for (; chunks_left; --chunks_left, low_bits += CHUNK_BYTES) {
        const u32 row = weight.next() + lane.row * WeightRing::PITCH;
        const u32 even = row + (low_bits & 16 - CHUNK_ALIGNMENT);
        // Rows that are 16 apart are aligned alike, and with an even pitch so are those 8 apart.
        const u32 odd = CHUNK_ALIGNMENT > 1 ? even : row + (low_bits + 8 * u32(pitch)) % 16;
#pragma unroll
        for (u32 step = 0; step < STEPS; ++step) {
            await_copies<STAGES - 2>();
            __syncthreads();
            fetch(step + STAGES - 1);
            use(Step{lane, {even, odd}, x.next(), step * STEP});
        }
    }
    __syncthreads();
}
