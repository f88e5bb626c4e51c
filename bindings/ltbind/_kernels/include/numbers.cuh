// Reading and writing elements by their type's code, which may be known at run time only.
#include "_runtime/jit/basics.cuh"

// The values of cudaDataType. NONE is the code of an array that is absent.
enum Code : int {
    NONE = -1,
    F32 = 0,
    F64 = 1,
    F16 = 2,
    I8 = 3,
    I32 = 10,
    BF16 = 14,
    E4M3 = 28,
    E5M2 = 29,
    E8M0 = 30,
    E2M1 = 33,  // two to a byte, so it has no `FormatOf`
};

constexpr bool is_8_bit_value(int code) { return code == E4M3 || code == E5M2 || code == I8; }
constexpr bool is_16_bit_value(int code) { return code == F16 || code == BF16; }

DEVICE float from_half(u16 bits) {
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
    return x;
}

// Rounds to the nearest FP8 value, ties to even, and saturates at the value with LARGEST_BITS.
template <int MANTISSA_BITS, int EXPONENT_BIAS, int LARGEST_BITS>
DEVICE u8 to_fp8(float x) {
#if ARCH >= 890
    u16 pair;
    if constexpr (MANTISSA_BITS == 3) {
        asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %1;" : "=h"(pair) : "f"(x));
    } else {
        asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %1;" : "=h"(pair) : "f"(x));
    }
    return (u8)pair;
#else
    constexpr int FLOAT_MANTISSA_BITS = 23;
    constexpr int LEAST_NORMAL = 128 - EXPONENT_BIAS;  // as an exponent of float32, with its bias
    if (x != x) return 0x7f;
    const float size = fminf(fabsf(x), 65536.0f);
    const int exponent = max(__float_as_int(size) >> FLOAT_MANTISSA_BITS, LEAST_NORMAL);
    // Adding a power of two that is large enough rounds to the units of this exponent.
    const int large = (exponent + FLOAT_MANTISSA_BITS - MANTISSA_BITS) << FLOAT_MANTISSA_BITS;
    const int units = __float_as_int(size + __int_as_float(large)) - large;
    const int bits = min(((exponent - LEAST_NORMAL) << MANTISSA_BITS) + units, LARGEST_BITS);
    const u32 sign = (__float_as_uint(x) >> 24) & 0x80;
    return (u8)(bits | sign);
#endif
}

// Each format: its storage, and its conversions. Integers round to even and saturate; NaN gives 0.
template <int OWN_CODE>
struct FormatOf;

template <>
struct FormatOf<F32> {
    typedef float Stored;
    static DEVICE float read(Stored x) { return x; }
    template <class Real>
    static DEVICE Stored write(Real x) {
        return (float)x;
    }
};

template <>
struct FormatOf<F64> {
    typedef double Stored;
    static DEVICE double read(Stored x) { return x; }
    template <class Real>
    static DEVICE Stored write(Real x) {
        return x;
    }
};

template <>
struct FormatOf<F16> {
    typedef u16 Stored;
    static DEVICE float read(Stored x) { return from_half(x); }
    static DEVICE Stored write(float x) {
        u16 bits;
        asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
        return bits;
    }
};

template <>
struct FormatOf<BF16> {
    typedef u16 Stored;
    static DEVICE float read(Stored x) { return __uint_as_float((u32)x << 16); }
    static DEVICE Stored write(float x) {
#if ARCH >= 800
        u16 bits;
        asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(x));
        return bits;
#else
        const u32 bits = __float_as_uint(x);
        const u32 is_odd = (bits >> 16) & 1;
        return x != x ? 0x7fff : (bits + 0x7fff + is_odd) >> 16;
#endif
    }
};

template <>
struct FormatOf<E4M3> {
    typedef u8 Stored;
    static DEVICE float read(Stored x) {
        if ((x & 0x7f) == 0x7f) return from_half(0x7fff);
        return from_half((x & 0x80) << 8 | (x & 0x7f) << 7) * 256.0f;  // the biases differ by 8
    }
    static DEVICE Stored write(float x) { return to_fp8<3, 7, 0x7e>(x); }
};

template <>
struct FormatOf<E5M2> {
    typedef u8 Stored;
    static DEVICE float read(Stored x) { return from_half(x << 8); }
    static DEVICE Stored write(float x) { return to_fp8<2, 15, 0x7b>(x); }
};

// A power of two, for scales. It is never written.
template <>
struct FormatOf<E8M0> {
    typedef u8 Stored;
    static DEVICE float read(Stored x) {
        // The mantissa's first bit turns the exponent 0 into 2^-127, and 255 into NaN.
        const bool is_extreme = x % 255 == 0;
        return __uint_as_float(x << 23 | is_extreme << 22);
    }
    static DEVICE Stored write(float) { return 0; }
};

template <>
struct FormatOf<I8> {
    typedef signed char Stored;
    static DEVICE int read(Stored x) { return x; }
    static DEVICE Stored write(float x) { return max(-128, min(127, __float2int_rn(x))); }
};

template <>
struct FormatOf<I32> {
    typedef int Stored;
    static DEVICE int read(Stored x) { return x; }
    static DEVICE Stored write(float x) { return __float2int_rn(x); }
    static DEVICE Stored write(double x) { return __double2int_rn(x); }
};

typedef FormatOf<F32> Float32;
typedef FormatOf<F64> Float64;
typedef FormatOf<F16> Float16;
typedef FormatOf<BF16> BFloat16;
typedef FormatOf<E4M3> Float8E4M3;
typedef FormatOf<E5M2> Float8E5M2;
typedef FormatOf<E8M0> Float8E8M0;
typedef FormatOf<I8> Int8;
typedef FormatOf<I32> Int32;

// Calls `work` with the format, or for NONE not at all. The branch is taken once for a whole run
// of elements, and where the code is a constant there is none.
template <class Work>
DEVICE void with_format(i64 code, Work work) {
    switch (code) {
        case F32: return work(Float32());
        case F64: return work(Float64());
        case F16: return work(Float16());
        case BF16: return work(BFloat16());
        case E4M3: return work(Float8E4M3());
        case E5M2: return work(Float8E5M2());
        case I8: return work(Int8());
        case I32: return work(Int32());
        case E8M0: return work(Float8E8M0());
    }
}

DEVICE const u8* address_of(const void* array, i64 code, i64 index) {
    with_format(code, [&](auto format) { index *= sizeof(typename decltype(format)::Stored); });
    return (const u8*)array + index;
}

// For NONE this is 1, which a missing scale stands for.
DEVICE float read_at(const void* array, i64 code, i64 index) {
    float x = 1;
    with_format(code, [&](auto format) {
        x = format.read(((const typename decltype(format)::Stored*)array)[index]);
    });
    return x;
}

// As bits, magnitudes keep their order, and NaN is above all.
DEVICE u32 magnitude(float x) { return __float_as_uint(x) & 0x7fffffff; }

// The largest value of each group of `lanes` neighbours. The whole warp must call it.
DEVICE u32 lanes_max(u32 value, int lanes) {
#if ARCH >= 800
    if (lanes == WARP_SIZE) {
        asm volatile("redux.sync.max.u32 %0, %0, ~0;" : "+r"(value));
        return value;
    }
#endif
    for (int apart = lanes / 2; apart; apart >>= 1) {
        value = max(value, __shfl_xor_sync(ALL_LANES, value, apart));
    }
    return value;
}

// Most values are not the largest, and a load is cheaper than an atomic operation.
DEVICE void raise_to(u32* largest, u32 value) {
    if (value > *(volatile u32*)largest) atomicMax(largest, value);
}
