// Arithmetic on two 16-bit values in one word, from compute capability 8.0. The first is low.
#include "_kernels/include/numbers.cuh"

template <int CODE>
DEVICE u32 pair_of(float low, float high) {
    u32 pair;
    if constexpr (CODE == F16) {
        asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    } else {
        asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    }
    return pair;
}

// The low (0) or high (1) half, twice. Written so, it costs a multiplication's operand nothing.
DEVICE u32 doubled(u32 pair, int half) {
    u16 low, high;
    asm("mov.b32 {%0, %1}, %2;" : "=h"(low), "=h"(high) : "r"(pair));
    asm("mov.b32 %0, {%1, %1};" : "=r"(pair) : "h"(half ? high : low));
    return pair;
}

// a * b + c, in bfloat16.
DEVICE u32 fused(u32 a, u32 b, u32 c) {
    u32 result;
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
    return result;
}

DEVICE u32 larger_bfloat16_pair(u32 a, u32 b) {
    u32 result;
    asm("max.bf16x2 %0, %1, %2;" : "=r"(result) : "r"(a), "r"(b));
    return result;
}

// Subnormal values count.
template <int CODE>
DEVICE u32 product_of_pairs(u32 a, u32 b) {
    if constexpr (CODE == BF16) {  // which has no plain multiplication before 9.0
        constexpr u32 MINUS_ZEROS = 0x80008000;
        return fused(a, b, MINUS_ZEROS);
    } else {
        u32 result;
        asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(result) : "r"(a), "r"(b));
        return result;
    }
}

// `__byte_perm`, where the top bit of a selector's digit asks for the byte's sign, eight times.
DEVICE u32 permuted(u32 first, u32 second, u32 selector) {
    u32 result;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(first), "r"(second), "r"(selector));
    return result;
}
