// Stands in for kernels/primitives.cuh and for CUDA's built-ins.
#define DEVICE inline
#define __global__
#define __device__
#define __launch_bounds__(...)
#define __shared__ static
#define memcpy __builtin_memcpy
#define memset __builtin_memset
#define fma __builtin_fma
#define fabs __builtin_fabs
#define fabsf __builtin_fabsf
#define sqrtf __builtin_sqrtf
#define log2f __builtin_log2f
#define fminf __builtin_fminf
#define fmaxf __builtin_fmaxf
#define copysignf __builtin_copysignf
typedef __SIZE_TYPE__ size_t;

struct alignas(8) uint2 { unsigned x, y; };
struct alignas(16) uint4 { unsigned x, y, z, w; };
struct Index { unsigned x, y, z; };
extern "C" {
extern Index threadIdx, blockIdx, blockDim, gridDim;
extern unsigned exchanged[1024];
extern char dynamic_shared_memory[];
void __syncthreads();
}

template <class To, class From> To same_bits(From value) { return __builtin_bit_cast(To, value); }
template <class T> T min(T a, T b) { return a < b ? a : b; }
template <class T> T max(T a, T b) { return a > b ? a : b; }
template <class T> T __ldg(const T* address) { return *address; }
inline unsigned __float_as_uint(float value) { return same_bits<unsigned>(value); }
inline float __uint_as_float(unsigned bits) { return same_bits<float>(bits); }
inline long long __double_as_longlong(double value) { return same_bits<long long>(value); }
inline double __longlong_as_double(long long bits) { return same_bits<double>(bits); }

inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __clzll(unsigned long long bits) { return bits ? __builtin_clzll(bits) : 64; }
inline unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long long)a * b >> 32; }
inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) { return (unsigned __int128)a * b >> 64; }
inline unsigned __dp4a(unsigned a, unsigned b, unsigned sum) {
    for (int i = 0; i < 32; i += 8) sum += (a >> i & 255) * (b >> i & 255);
    return sum;
}

inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) {
    return (low | (unsigned long long)high << 32) >> shift % 32;
}

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
    const unsigned long long bytes = low | (unsigned long long)high << 32;
    unsigned result = 0;
    for (int i = 0; i < 4; ++i) result |= (bytes >> 8 * (selector >> 4 * i & 7) & 0xFF) << 8 * i;
    return result;
}

template <class T> T value_of_thread(T own, unsigned thread) {
    exchanged[threadIdx.x] = same_bits<unsigned>(own);
    __syncthreads();
    const T theirs = same_bits<T>(exchanged[thread]);
    __syncthreads();
    return theirs;
}
inline double value_of_thread(double own, unsigned thread) {
    const auto bits = same_bits<unsigned long long>(own);
    const unsigned long long high = value_of_thread(unsigned(bits >> 32), thread);
    return same_bits<double>(high << 32 | value_of_thread(unsigned(bits), thread));
}
template <class T> T __shfl_xor_sync(unsigned, T own, unsigned mask) {
    return value_of_thread(own, threadIdx.x ^ mask);
}
template <class T> T __shfl_sync(unsigned, T own, unsigned lane, unsigned width) {
    return value_of_thread(own, threadIdx.x / width * width + lane);
}

inline bool __syncthreads_or(bool own) {
    if (threadIdx.x == 0) exchanged[0] = 0;
    exchanged[0] |= own;
    __syncthreads();
    own = exchanged[0];
    __syncthreads();
    return own;
}

// The warps of a block keep step here, so all take a branch that one of them needs.
inline bool __any_sync(unsigned, bool own) { return __syncthreads_or(own); }

inline void __threadfence() {}
template <class T> T atomicAdd(T* total, T value) {
    const T before = *total;
    *total += value;
    return before;
}
template <class T> T atomicExch(T* place, T value) {
    const T before = *place;
    *place = value;
    return before;
}
inline int atomicMax(int* largest, int value) {
    const int before = *largest;
    *largest = max(before, value);
    return before;
}

inline char* dynamic_shared() { return dynamic_shared_memory; }

template <class T> T kept(T value) { return value; }

inline float add(float a, float b) { return a + b; }
inline float multiply(float a, float b) { return a * b; }
inline float multiply_add(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
inline float double_to_float(double value) { return value; }
inline double float_to_double(float value) { return value; }
inline float rintf(float value) { return __builtin_rintf(value); }
inline float half_to_float(unsigned short bits) { return same_bits<_Float16>(bits); }
inline unsigned pack_halves(float low, float high) {
    return same_bits<unsigned short>(_Float16(low)) | unsigned(same_bits<unsigned short>(_Float16(high))) << 16;
}

inline unsigned short pack_quarters(float low, float high) {
    auto round = [](float value) -> unsigned {
        const unsigned sign = same_bits<unsigned>(value) >> 24 & 0x80, bits = same_bits<unsigned>(fminf(fabsf(value), 448));
        if (value != value) return 0x7F;
        if (fabsf(value) < 0x1p-6f) return sign | unsigned(__builtin_rintf(fabsf(value) * 512));
        return sign | ((bits + 0x7FFFF + (bits >> 20 & 1) >> 20) - (120 << 3));
    };
    return round(low) | round(high) << 8;
}

template <bool IS_HALF> void multiply_tiles(float (&sums)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
    static unsigned tiles[1024][6];
    memcpy(tiles[threadIdx.x], a, sizeof(a));
    tiles[threadIdx.x][4] = b0, tiles[threadIdx.x][5] = b1;
    __syncthreads();
    const unsigned warp = threadIdx.x / 32 * 32, lane = threadIdx.x % 32;
    auto element = [&](unsigned line, unsigned k, unsigned word) {
        const unsigned bits = tiles[warp + 4 * line + k % 8 / 2][word] >> 16 * (k % 2);
        return IS_HALF ? half_to_float(bits) : same_bits<float>(bits << 16);
    };
    for (unsigned i = 0; i < 4; ++i)
        for (unsigned k = 0; k < 16; ++k)
            sums[i] += element(lane / 4, k, i / 2 + k / 8 * 2) * element(lane % 4 * 2 + i % 2, k, 4 + k / 8);
    __syncthreads();
}

// A copy spoils its target at once and arrives as late as it may, so that a missing wait or barrier shows.
struct Copies {
    struct { uint4 bytes; unsigned to, group; } under_way[128];
    unsigned started, arrived, groups;
};
static Copies copies_of_thread[512];

inline void start_copy(unsigned to, const char* from, unsigned present = 16) {
    constexpr unsigned size = 16;
    Copies& own = copies_of_thread[threadIdx.x];
    if (size_t(from) % size || to % size || own.started - own.arrived == 128) __builtin_trap();
    auto& copy = own.under_way[own.started++ % 128] = {{}, to, own.groups};
    memcpy(&copy.bytes, from, present);
    memset(dynamic_shared() + to, 0xFF, size);
}

inline void end_group_of_copies() { ++copies_of_thread[threadIdx.x].groups; }

template <int LATEST> void await_copies() {
    Copies& own = copies_of_thread[threadIdx.x];
    for (; own.arrived != own.started && own.groups - own.under_way[own.arrived % 128].group > LATEST; ++own.arrived) {
        const auto& copy = own.under_way[own.arrived % 128];
        memcpy(dynamic_shared() + copy.to, &copy.bytes, sizeof(copy.bytes));
    }
}
