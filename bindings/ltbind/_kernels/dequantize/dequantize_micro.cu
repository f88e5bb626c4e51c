// target[batch, rows, k] = (values * microscales) * scales, for MXFP8, MXFP4 and NVFP4. A row has
// one of the `scales`. A warp takes a stretch of one row.
//
// VALUE_CODE, MICROSCALE_CODE, SCALE_CODE and TARGET_CODE are the types.
#include "_kernels/include/scales.cuh"
#include "_kernels/include/widen.cuh"

EXPORTED enum Size : int { THREADS = 256, STRETCH = 1024 };
constexpr int PASSES = STRETCH / (WARP_SIZE * RUN);
constexpr bool IS_NVFP4 = MICROSCALE_CODE == E4M3;
constexpr int RUNS_IN_BLOCK = (IS_NVFP4 ? 16 : 32) / RUN;

typedef Either<VALUE_CODE == E2M1, u32, uint2> NarrowRun;
typedef FormatOf<TARGET_CODE> Target;

static_assert(IS_NVFP4 || MICROSCALE_CODE == E8M0, "no format has such scales");
static_assert(VALUE_CODE == E2M1 || (!IS_NVFP4 && (VALUE_CODE == E4M3 || VALUE_CODE == E5M2)),
              "no format has such values");
static_assert(is_scale(SCALE_CODE) && (is_16_bit_value(TARGET_CODE) || TARGET_CODE == F32));
static_assert(THREADS % WARP_SIZE == 0 && STRETCH % (WARP_SIZE * RUN) == 0);
static_assert(RUN == sizeof(uint2), "a run of values is one load");

EXPORTED struct Parameters {
    const u8* values;  // k is contiguous, has a multiple of 16 bytes, and is aligned to that
    const u8* microscales;
    const void* scales;
    void* target;  // each matrix is dense, and aligned to 16 bytes
    i64 target_batch_stride, value_batch_stride, value_row_stride;
    ScaleLayout micro_layout, scale_layout;
    u32 rows, k;
    u32 micro_blocks;      // in a row; the padding of k may have none
    u32 stretches, warps;  // in a row, and in all
};

// As the sign and the bits 22 to 24 of a float32, a code of e2m1 is its value times 2^-126.
template <int CODE>
DEVICE float value_of(u32 codes, int i) {
    const int code_on_top = codes << (28 - 4 * i);
    return __uint_as_float((code_on_top >> 6) & 0x81c00000) * 0x1p126f;
}

template <int CODE>
DEVICE float value_of(uint2 bytes, int i) {
    const Pairs halves = widened<CODE>(i < 4 ? bytes.x : bytes.y);
    const float2 pair = from_halves(i % 4 < 2 ? halves.low : halves.high);
    return i % 2 ? pair.y : pair.x;
}

// The sign of NVFP4's is not read.
DEVICE float microscale_of(u8 bits) {
    return IS_NVFP4 ? Float8E4M3::read(bits & 0x7f) : Float8E8M0::read(bits);
}

extern "C" __global__ void __launch_bounds__(THREADS) dequantize_micro(const Parameters p) {
    const u32 warp = blockIdx.x * (THREADS / WARP_SIZE) + own_warp();
    const u32 line = warp / p.stretches;  // the row's number among those of all batches
    const u32 batch = line / p.rows;
    const u32 row = line - batch * p.rows;
    const u32 first_run = (warp - line * p.stretches) * (STRETCH / RUN) + own_lane();
    const u32 runs = p.k / RUN;
    const u8* values = p.values + batch * p.value_batch_stride + row * p.value_row_stride;
    const i64 first_microscale = only_scale(p.micro_layout, batch, row);
    const i64 first_target = batch * p.target_batch_stride + (i64)row * p.k;
    auto* target = (Run<Target::Stored>*)((Target::Stored*)p.target + first_target);
    wait_for_earlier_kernels();
    if (warp >= p.warps) return;

    NarrowRun held[PASSES];
    u8 microscales[PASSES];
    UNROLL
    for (int i = 0; i < PASSES; ++i) {
        const u32 run = min(first_run + i * WARP_SIZE, runs - 1);  // past the end, the last again
        const u32 block = min(run / RUNS_IN_BLOCK, p.micro_blocks - 1);
        held[i] = __ldcs((const NarrowRun*)values + run);  // which leaves the cache to the target
        microscales[i] = p.microscales[later_scale(p.micro_layout, first_microscale, block)];
    }
    const float scale = read_at(p.scales, SCALE_CODE, only_scale(p.scale_layout, batch, row));
    UNROLL
    for (int i = 0; i < PASSES; ++i) {
        const float microscale = microscale_of(microscales[i]);
        Run<Target::Stored> wide;
        UNROLL
        for (int j = 0; j < RUN; ++j) {
            wide.at[j] = Target::write(value_of<VALUE_CODE>(held[i], j) * microscale * scale);
        }
        const u32 run = first_run + i * WARP_SIZE;
        if (run < runs) target[run] = wide;
    }
}
