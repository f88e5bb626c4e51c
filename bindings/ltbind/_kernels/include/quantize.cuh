// The arithmetic of quantising. Every kernel that does it gives the same bits.
//
// VALUE_CODE  the code of the values' type: E4M3, E5M2 or I8, or in quantize/micro.cuh E2M1
#include "_kernels/include/numbers.cuh"

// What a scale maps the largest magnitude to. The planner holds these against `Element.largest`.
EXPORTED enum Largest : int {
    LARGEST_E4M3 = 448,
    LARGEST_E5M2 = 57344,
    LARGEST_I8 = 127,
    LARGEST_E2M1 = 6
};

// For another type it is 0, which `scale_for` refuses.
constexpr float largest_value(int code) {
    switch (code) {
        case E4M3: return LARGEST_E4M3;
        case E5M2: return LARGEST_E5M2;
        case I8: return LARGEST_I8;
        case E2M1: return LARGEST_E2M1;
        default: return 0;
    }
}

constexpr u32 INFINITE = 0x7f800000;  // as a `magnitude`; those of NaNs are above it

// What is not finite becomes a NaN: in FP8 among the values, and in int8, which has none, in the
// scale.
constexpr bool SCALE_TAKES_NAN = VALUE_CODE == I8;
DEVICE float not_a_number() { return __uint_as_float(0x7fffffff); }

// The largest `magnitude` that counts for the scale.
template <int LENGTH>
DEVICE u32 measure(const float (&x)[LENGTH]) {
    u32 largest = 0;
    UNROLL
    for (int i = 0; i < LENGTH; ++i) {
        largest = max(largest, magnitude(x[i]));
    }
    if (SCALE_TAKES_NAN || largest < INFINITE) return largest;

    largest = 0;
    UNROLL
    for (int i = 0; i < LENGTH; ++i) {
        const u32 bits = magnitude(x[i]);
        if (bits < INFINITE) largest = max(largest, bits);
    }
    return largest;
}

// The scale for what `measure` found. It is a normal number, so its inverse is finite.
template <int TYPE_CODE = VALUE_CODE>
DEVICE float scale_for(u32 largest) {
    constexpr float LIMIT = largest_value(TYPE_CODE);
    constexpr float LEAST_NORMAL = 0x1p-126f;
    static_assert(LIMIT > 0 && TYPE_CODE != E2M1, "values are not quantised to this type");
    if (SCALE_TAKES_NAN && largest >= INFINITE) return not_a_number();
    const float scale = largest ? __uint_as_float(largest) / LIMIT : 1.0f;
    return scale < LEAST_NORMAL ? LEAST_NORMAL : scale;
}

// The bits of an int8 whose range is symmetric: -128 is left out.
DEVICE u8 symmetric_int8(float x) { return max(-LARGEST_I8, (int)Int8::write(x)); }

// Two values, with the first in the low byte.
DEVICE u32 narrow_pair(float low, float high) {
    if (VALUE_CODE == I8) return symmetric_int8(low) | symmetric_int8(high) << 8;
#if ARCH >= 890
    u16 pair;
    if (VALUE_CODE == E4M3) {
        asm("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;" : "=h"(pair) : "f"(low), "f"(high));
    } else {
        asm("cvt.rn.satfinite.e5m2x2.f32 %0, %2, %1;" : "=h"(pair) : "f"(low), "f"(high));
    }
    return pair;
#else
    if (VALUE_CODE == E4M3) return Float8E4M3::write(low) | Float8E4M3::write(high) << 8;
    return Float8E5M2::write(low) | Float8E5M2::write(high) << 8;
#endif
}

// Bytes that move in one access.
template <int LENGTH>
struct alignas(LENGTH) Values {
    u32 word[LENGTH / 4];
};

// What a caller of `quantized` knows of the quotients x / scale.
enum Quotients : int { ANY_QUOTIENTS, FINITE_QUOTIENTS };

// x / scale, narrowed. `inverse` is 1 / scale.
template <Quotients KNOWN = ANY_QUOTIENTS, int LENGTH>
DEVICE Values<LENGTH> quantized(const float (&x)[LENGTH], float scale, float inverse) {
    float quotients[LENGTH];
    UNROLL
    for (int i = 0; i < LENGTH; ++i) {
        // One Newton step makes the quotient exact. It gives NaN if x is not finite, as it should,
        // and also if the quotient overflows, which must saturate.
        const float rough = x[i] * inverse;
        const float exact = fmaf(fmaf(-rough, scale, x[i]), inverse, rough);
        const bool is_right =
            KNOWN == FINITE_QUOTIENTS || exact == exact || magnitude(x[i]) >= INFINITE;
        quotients[i] = is_right ? exact : rough;
    }
    Values<LENGTH> values;
    UNROLL
    for (int i = 0; i < LENGTH; i += 4) {
        const u32 low = narrow_pair(quotients[i], quotients[i + 1]);
        const u32 high = narrow_pair(quotients[i + 2], quotients[i + 3]);
        values.word[i / 4] = low | high << 16;
    }
    return values;
}

// A run as it was loaded. Its words are split only when they are used, which spares registers.
template <class Format>
struct Held {
    typedef typename Format::Stored Stored;
    static_assert(RUN * sizeof(Stored) % 16 == 0, "a run is loaded 16 bytes at a time");

    Values<16> part[RUN * sizeof(Stored) / 16];

    DEVICE float operator[](int i) const { return Format::read(((const Stored*)part)[i]); }

    DEVICE void read(float (&x)[RUN]) const {
        UNROLL
        for (int i = 0; i < RUN; ++i) {
            x[i] = (*this)[i];
        }
    }

    // Keeps the compiler from holding on to the floats that it has made of the words.
    DEVICE void forget() {
        UNROLL
        for (auto& own : part) {
            UNROLL
            for (u32& word : own.word) {
                asm volatile("" : "+r"(word));
            }
        }
    }
};

// The largest `magnitude` in some runs, finite or not. 16-bit values are compared two at a time.
template <class Format>
DEVICE u32 largest_of(const Held<Format>* runs, int count) {
    u32 largest = 0;
    if constexpr (sizeof(typename Format::Stored) == 2) {
        UNROLL
        for (int i = 0; i < count; ++i) {
            UNROLL
            for (u32 word : runs[i].part[0].word) {
                largest = __vmaxu2(largest, word & 0x7fff7fff);
            }
        }
        return magnitude(Format::read(max(largest >> 16, largest & 0xffff)));
    } else {
        UNROLL
        for (int i = 0; i < count; ++i) {
            UNROLL
            for (int j = 0; j < RUN; ++j) {
                largest = max(largest, magnitude(runs[i][j]));
            }
        }
        return largest;
    }
}

// `measure` for one run and for several. They widen the elements only if one is not finite.
template <class Format>
DEVICE u32 measure(const Held<Format>& run) {
    const u32 largest = largest_of(&run, 1);
    if (SCALE_TAKES_NAN || largest < INFINITE) return largest;
    float x[RUN];
    run.read(x);
    return measure(x);
}

template <class Format, int LENGTH>
DEVICE u32 measure(const Held<Format> (&runs)[LENGTH]) {
    u32 largest = largest_of(runs, LENGTH);
    if (SCALE_TAKES_NAN || largest < INFINITE) return largest;
    largest = 0;
    UNROLL
    for (const auto& run : runs) {
        largest = max(largest, measure(run));
    }
    return largest;
}

template <class Format, int LENGTH>
DEVICE void forget(Held<Format> (&runs)[LENGTH]) {
    UNROLL
    for (auto& run : runs) {
        run.forget();
    }
}
