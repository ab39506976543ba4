// Single instructions. CuPy compiles with -ftz=true, which flushes FP32 subnormals to zero;
// inline PTX is not affected, so all arithmetic on the user's values goes through these.

#define DEVICE __device__ __forceinline__

// The `shared_bytes` of the launch.
DEVICE char* dynamic_shared() {
    extern __shared__ __align__(16) char bytes[];
    return bytes;
}

DEVICE float add(float a, float b) {
    float sum;
    asm("add.rn.f32 %0, %1, %2;" : "=f"(sum) : "f"(a), "f"(b));
    return sum;
}

DEVICE float multiply(float a, float b) {
    float product;
    asm("mul.rn.f32 %0, %1, %2;" : "=f"(product) : "f"(a), "f"(b));
    return product;
}

DEVICE float multiply_add(float a, float b, float c) {
    float result;
    asm("fma.rn.f32 %0, %1, %2, %3;" : "=f"(result) : "f"(a), "f"(b), "f"(c));
    return result;
}

DEVICE float double_to_float(double value) {
    float narrow;
    asm("cvt.rn.f32.f64 %0, %1;" : "=f"(narrow) : "d"(value));
    return narrow;
}

DEVICE double float_to_double(float value) {
    double wide;
    asm("cvt.f64.f32 %0, %1;" : "=d"(wide) : "f"(value));
    return wide;
}

DEVICE float half_to_float(unsigned short bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

DEVICE unsigned pack_halves(float low, float high) {
    unsigned pair;
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
#else
    asm("{ .reg .b16 l, h; cvt.rn.f16.f32 l, %1; cvt.rn.f16.f32 h, %2; mov.b32 %0, {l, h}; }"
        : "=r"(pair) : "f"(low), "f"(high));
#endif
    return pair;
}

// To E4M3, where an infinity becomes the largest value.
DEVICE unsigned short pack_quarters(float low, float high) {
    unsigned short pair = 0;
#if __CUDA_ARCH__ >= 890
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;" : "=h"(pair) : "f"(low), "f"(high));
#else
    __trap();  // these cards are never given FP8
#endif
    return pair;
}

// sums (16 x 8) += a (16 x 16) @ b (16 x 8), each spread over the warp as PTX's mma.m16n8k16 lays down.
#define MULTIPLY_TILES(TYPES)                                                                                  \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." TYPES ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                                           \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))

template <bool IS_HALF> DEVICE void multiply_tiles(float (&sums)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
#if __CUDA_ARCH__ >= 800
    if constexpr (IS_HALF) MULTIPLY_TILES("f16.f16");
    else MULTIPLY_TILES("bf16.bf16");
#elif __CUDA_ARCH__ >= 750
    if (!IS_HALF) __trap();  // these cards are never given BF16
#pragma unroll
    for (int half = 0; half < 2; ++half)
        asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
            : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
            : "r"(a[2 * half]), "r"(a[2 * half + 1]), "r"(half ? b1 : b0));
#else
    __trap();  // nor these this instruction
#endif
}

// The same value, which the compiler now keeps in a register instead of working it out again in each turn of a loop.
template <class T> DEVICE T kept(T value) {
    if constexpr (sizeof(T) == 8) asm volatile("mov.b64 %0, %0;" : "+l"(value));
    else asm volatile("mov.b32 %0, %0;" : "+r"(value));
    return value;
}

// Copy 16 aligned bytes to an offset in `dynamic_shared`, with zeros for all but the first `present`.
// Unless that is none, all 16 must be readable.
// Before capability 8.0 the thread waits for them here. From then on it waits in `await_copies`.
DEVICE void start_copy(unsigned to, const char* from, unsigned present = 16) {
#if __CUDA_ARCH__ >= 800
    const unsigned address = __cvta_generic_to_shared(dynamic_shared()) + to;
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(address), "l"(from), "r"(present));
#else
    const uint4 all = present ? __ldg(reinterpret_cast<const uint4*>(from)) : uint4{};
    auto cut = [=](unsigned word, unsigned at) { return word & __funnelshift_lc(~0u, 0, 8 * (max(present, at) - at)); };
    *reinterpret_cast<uint4*>(dynamic_shared() + to) = {cut(all.x, 0), cut(all.y, 4), cut(all.z, 8), cut(all.w, 12)};
#endif
}

DEVICE void end_group_of_copies() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.commit_group;");
#endif
}

// Wait for all of this thread's groups but the LATEST.
template <int LATEST> DEVICE void await_copies() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.wait_group %0;" ::"n"(LATEST) : "memory");
#endif
}
