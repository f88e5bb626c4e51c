// target[batch, rows, k] = values * scales. A warp takes a stretch of one row.
//
// VALUE_CODE, SCALE_CODE and TARGET_CODE are the types, and BLOCK_WIDTH is that of a scale's block.
#include "_kernels/include/scales.cuh"
#include "_kernels/include/widen.cuh"

EXPORTED enum Size : int { THREADS = 256, STRETCH = 1024 };
constexpr int PASS = WARP_SIZE * RUN;  // the columns that a warp loads at once
constexpr int PASSES = STRETCH / PASS;

typedef FormatOf<TARGET_CODE> Target;
typedef Target::Stored Wide;

static_assert(is_8_bit_value(VALUE_CODE) && is_scale(SCALE_CODE));
static_assert(is_16_bit_value(TARGET_CODE) || TARGET_CODE == F32);
static_assert(is_block_width(BLOCK_WIDTH), "the kernel does not know a block's width");
static_assert(BLOCK_COLUMNS % RUN == 0, "a run has one scale");
static_assert(THREADS % WARP_SIZE == 0 && STRETCH % PASS == 0);
static_assert(RUN == sizeof(uint2), "a run of values is one load");

EXPORTED struct Parameters {
    const u8* values;  // k is contiguous, a multiple of 16, and aligned to that
    const void* scales;
    Wide* target;  // each matrix is dense, and aligned to 16 bytes
    i64 target_batch_stride, value_batch_stride, value_row_stride;
    ScaleLayout scale_layout;
    int rows, k;
    int stretches, warps;  // in a row, and in all
};

// Two float16 times their scale, in the target's 16-bit type.
DEVICE u32 scaled_pair(u32 halves, float scale) {
    const float2 x = from_halves(halves);
    const float low = x.x * scale, high = x.y * scale;
    return (u16)Target::write(low) | (u16)Target::write(high) << 16;
}

DEVICE uint4 scaled_run(uint2 values, float scale) {
    const Pairs first = widened<VALUE_CODE>(values.x), second = widened<VALUE_CODE>(values.y);
    return {scaled_pair(first.low, scale), scaled_pair(first.high, scale),
            scaled_pair(second.low, scale), scaled_pair(second.high, scale)};
}

// Four values times their scale, in float32.
DEVICE float4 scaled_floats(u32 values, float scale) {
    const Pairs halves = widened<VALUE_CODE>(values);
    const float2 low = from_halves(halves.low), high = from_halves(halves.high);
    return {low.x * scale, low.y * scale, high.x * scale, high.y * scale};
}

extern "C" __global__ void __launch_bounds__(THREADS) dequantize(const Parameters p) {
    const u32 warp = blockIdx.x * (THREADS / WARP_SIZE) + own_warp();
    const u32 line = warp / p.stretches;  // the row's number among those of all batches
    const u32 batch = line / p.rows;
    const u32 row = line - batch * p.rows;
    const int left = (warp - line * p.stretches) * STRETCH + own_lane() * RUN;
    const u8* values = p.values + batch * p.value_batch_stride + row * p.value_row_stride;
    const i64 scale_of_row = first_scale(p.scale_layout, batch, row);
    wait_for_earlier_kernels();
    if (warp >= p.warps) return;

    uint2 runs[PASSES];
    float scales[PASSES];
    UNROLL
    for (int i = 0; i < PASSES; ++i) {
        const int column = min(left + i * PASS, p.k - RUN);  // past the end, the last run again
        runs[i] = __ldcs((const uint2*)(values + column));   // which leaves the cache to the target
        const i64 index = later_scale(p.scale_layout, scale_of_row, column / BLOCK_COLUMNS);
        scales[i] = read_at(p.scales, SCALE_CODE, index);
    }
    UNROLL
    for (int i = 0; i < PASSES; ++i) {
        const int column = left + i * PASS;
        const uint4 run = scaled_run(runs[i], scales[i]);
        if (column < p.k) {
            Wide* first = p.target + batch * p.target_batch_stride + (i64)row * p.k + column;
            if (TARGET_CODE == F32) {
                *(float4*)first = scaled_floats(runs[i].x, scales[i]);
                *(float4*)(first + 4) = scaled_floats(runs[i].y, scales[i]);
            } else {
                *(uint4*)first = run;
            }
        }
    }
}
