// What the two kernels share that quantise x[batch, rows, columns] to MXFP8, MXFP4 or NVFP4 along
// its columns. A thread takes a span of a row, which is one block of NVFP4 or half a block of MX.
// Then the lane beside it has the other half. holding.cuh has further macros.
//
// VALUE_CODE  the code of the values' type: E4M3, E5M2 or E2M1
// SCALE_CODE  that of the blocks' scales: E8M0, or E4M3 for NVFP4
// PHASE       where the scales come from
#include "_kernels/quantize/holding.cuh"

// The blocks of NVFP4 always measure their scales, so there this is about its one float32.
enum Phase : int {
    OWN,       // each block of MX measures its scale
    MEASURED,  // an earlier launch has left the largest finite magnitude of x in `largest`
    WHOLE,     // each block of threads measures all of a small x, which saves two launches
    GIVEN,
};

EXPORTED enum SpanLength : int { SPAN = 16 };

constexpr bool IS_NVFP4 = SCALE_CODE == E4M3;
constexpr bool IS_PACKED = VALUE_CODE == E2M1;
constexpr int SPANS_IN_BLOCK = IS_NVFP4 ? 1 : 2;
constexpr int VALUES_IN_BYTE = IS_PACKED ? 2 : 1;
constexpr bool IS_READ_AGAIN = PHASE == WHOLE;

static_assert(IS_NVFP4 || SCALE_CODE == E8M0, "no format has such scales");
static_assert(IS_PACKED || (!IS_NVFP4 && (VALUE_CODE == E4M3 || VALUE_CODE == E5M2)),
              "no format has such values");
static_assert(PHASE == GIVEN || (PHASE == OWN) != IS_NVFP4, "the format lacks this phase");

typedef Values<SPAN / VALUES_IN_BYTE> SpanValues;

EXPORTED struct Parameters {
    const void* x;
    u8* values;    // dense
    u8* scales;    // of the blocks; dense, or null if they are not wanted
    float* whole;  // NVFP4's float32; null if it is not wanted
    const void* given;
    const u32* largest;
    i64 x_stride[3], rows, columns;
    i64 given_stride[3];  // of MX's scales, by block
    u32 spans_across;     // in a row that is filled up to whole blocks
    u32 spans;            // in all such rows
    int given_code;
    int lets_next_start;
};

// A span's place.
struct Span {
    u32 batch, row, across;
    u32 line;  // the row's number among those of all batches
    bool exists;

    DEVICE i64 left() const { return (i64)across * SPAN; }

    DEVICE const Stored* x(const Parameters& p, i64 column_stride) const {
        const i64 first_of_row = batch * p.x_stride[0] + row * p.x_stride[1];
        return (const Stored*)p.x + first_of_row + left() * column_stride;
    }

    DEVICE u8* values(const Parameters& p) const {
        return p.values + (u64)(line * p.columns + left()) / VALUES_IN_BYTE;
    }
};

// `run[i]`, with one instruction less for every other bfloat16.
DEVICE float element_of(const HeldRun& run, int i) {
    if (X_CODE == BF16 && i % 2) return __uint_as_float(run.part[0].word[i / 2] & 0xffff0000);
    return run[i];
}

// NVFP4's float32, as its blocks use it.
struct Whole {
    float size = 1, inverse = 1;
};

constexpr float LEAST_BLOCK_SCALE = 0x1p-6f;  // of NVFP4: the least normal e4m3
constexpr float LEAST_WHOLE = 0x1p-121f;      // so that 1 / (whole * block scale) is finite

// `largest` is that of all x, in the phase WHOLE. The grid's first thread writes the scale.
DEVICE Whole find_whole(const Parameters& p, u32 largest) {
    if (!IS_NVFP4) return {};
    if (PHASE == MEASURED) largest = *p.largest;
    float scale = 1;
    if (PHASE == GIVEN) {
        scale = read_at(p.given, p.given_code, 0);
    } else if (largest) {
        scale = fmaxf(__uint_as_float(largest) / (LARGEST_E4M3 * LARGEST_E2M1), LEAST_WHOLE);
    }
    if (p.whole && blockIdx.x == 0 && threadIdx.x == 0) *p.whole = scale;
    const float size = fmaxf(fabsf(scale), LEAST_WHOLE);
    return {size, scale < 0 ? -1.0f / size : 1.0f / size};
}

// A block's scale, and what its elements are multiplied by.
struct BlockScale {
    u32 bits;
    float inverse;
};

// The order of the divisions is torchao's, so that float32 data gives its bytes.
DEVICE BlockScale nvfp4_scale(u32 largest, Whole whole) {
    const float wanted = __uint_as_float(largest) / LARGEST_E2M1 / whole.size;
    const u8 bits = Float8E4M3::write(fmaxf(wanted, LEAST_BLOCK_SCALE));
    const float scale = __uint_as_float((bits << 20) + (120 << 23));  // the biases differ by 120
    return {bits, whole.inverse / scale};
}

// The least power of two under which `largest` fits into the values' type.
DEVICE BlockScale mx_scale(u32 largest) {
    constexpr int MANTISSA_BITS = 23, MANTISSA = (1 << MANTISSA_BITS) - 1;
    constexpr float LIMIT = largest_value(VALUE_CODE);
    const int exponent = (int)(largest - __float_as_uint(LIMIT) + MANTISSA) >> MANTISSA_BITS;
    const u32 bits = max(exponent + 127, 0);
    return {bits, __uint_as_float((254 - bits) << MANTISSA_BITS)};
}

DEVICE BlockScale given_mx_scale(const Parameters& p, Span span) {
    const i64 index = span.batch * p.given_stride[0] + span.row * p.given_stride[1] +
                      span.across / SPANS_IN_BLOCK * p.given_stride[2];
    const u8 bits = span.exists ? ((const u8*)p.given)[index] : 0;
    return {bits, Float8E8M0::read(254 - bits)};  // 255, which is NaN, stays that
}

// Rounds to e2m1, ties to even. The code is in the lowest four bits, without its sign. `size` is
// below 7.
DEVICE u32 e2m1_code(float size) {
    // From 0 to 2, to 4 and to 6, the codes lie on three lines, and each is the lowest in its own
    // part. Adding 2^23 rounds to a whole number.
    constexpr float WHOLE_NUMBERS = 0x1p23f;
    const u32 up_to_2 = __float_as_uint(fmaf(size, 2.0f, WHOLE_NUMBERS));
    const u32 up_to_4 = __float_as_uint(size + (WHOLE_NUMBERS + 2));
    const u32 up_to_6 = __float_as_uint(fmaf(size, 0.5f, WHOLE_NUMBERS + 4));
    return min(min(up_to_2, up_to_4), up_to_6);
}

// Eight values times `inverse` as e2m1, with the first in the lowest bits.
DEVICE u32 e2m1_word(const float* x, float inverse) {
    u32 word = 0;
    UNROLL
    for (int i = 0; i < 8; ++i) {
        const float quotient = __fmul_rn(x[i], inverse);  // which is rounded by itself
        float size = fabsf(quotient);
        // Under a measured scale it is at most 6, or for NVFP4 a rounding of that scale more.
        if (PHASE == GIVEN) size = fminf(size, LARGEST_E2M1);
        word = __funnelshift_r(word, e2m1_code(size), 4) | (__float_as_uint(quotient) & 0x80000000);
    }
    return word;
}

// Four values times `inverse` as FP8.
DEVICE u32 fp8_word(const float* x, float inverse) {
    const u32 low = narrow_pair(x[0] * inverse, x[1] * inverse);
    const u32 high = narrow_pair(x[2] * inverse, x[3] * inverse);
    return low | high << 16;
}

// Finds and writes the scale of a span's block, and gives the span's values. `largest` is its
// largest `magnitude`, finite or not. The whole warp must call it.
//
// In FP8, what is not finite becomes a NaN and does not count for the scale. e2m1 has no NaN, so
// there the block's scale becomes one, and its values zeros.
DEVICE SpanValues quantize_span(const Parameters& p, Span span, float (&x)[SPAN], u32 largest,
                                Whole whole) {
    if (!IS_PACKED && largest >= INFINITE) {
        largest = 0;
        UNROLL
        for (float& element : x) {
            element = fmaf(element, 0.0f, element);  // which changes only an infinity, to NaN
            largest = __float_as_uint(fmaxf(__uint_as_float(largest), fabsf(element)));
        }
    }
    largest = lanes_max(largest, SPANS_IN_BLOCK);

    BlockScale scale;
    if (IS_NVFP4) {
        scale = nvfp4_scale(largest, whole);
    } else if (PHASE == GIVEN) {
        scale = given_mx_scale(p, span);
    } else {
        scale = mx_scale(largest);
    }
    constexpr u32 NAN_SCALE = IS_NVFP4 ? 0x7f : 0xff;
    const bool is_spoilt = IS_PACKED && (largest >= INFINITE || scale.bits == NAN_SCALE);
    if (span.exists && p.scales && span.across % SPANS_IN_BLOCK == 0) {
        const u32 number = span.line * p.spans_across + span.across;
        p.scales[number / SPANS_IN_BLOCK] = is_spoilt ? NAN_SCALE : scale.bits;
    }

    SpanValues values;
    UNROLL
    for (int i = 0; i < sizeof(values) / 4; ++i) {
        const float* first = x + i * 4 * VALUES_IN_BYTE;
        const u32 word =
            IS_PACKED ? e2m1_word(first, scale.inverse) : fp8_word(first, scale.inverse);
        values.word[i] = is_spoilt ? 0 : word;
    }
    return values;
}
