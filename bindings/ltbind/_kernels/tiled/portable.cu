// The tiled kernel's mma.sync form, for capability 8.0 and later. tile.cuh has the macros and the
// parameters, but for WARP_ROWS: the rows of x that one warp has.
//
// A tile is one panel. Its warps lie along the places, the rows and, with SPLIT, along k. All
// threads copy, some stages ahead. Blocks that share a multiprocessor cover each other's starts and
// ends.
//
// A warp takes a span of 64 values of k at a time, and a lane 16 neighbours of these, of both w and
// x: mma.sync does not mind the order of k, and so every read is wide.
#include "_kernels/tiled/results.cuh"
#include "_kernels/tiled/schedule.cuh"

constexpr int WARP_PLACES = TILES * MMA_A_ROWS;
constexpr int PLACE_WARPS = PLACES / WARP_PLACES, ROW_WARPS = ROWS / WARP_ROWS;
constexpr int THREADS = PLACE_WARPS * ROW_WARPS * SPLIT * WARP_SIZE;
constexpr int SUMS = WARP_ROWS / 2;  // of a lane, in one tile
constexpr int SPAN = 64, LANE_K = SPAN / MMA_MEMBERS;
constexpr int SCALE_BLOCKS = BLOCKED ? STEP / BLOCK_COLUMNS : 1;  // in a step

// FP8 is multiplied as float16, which every GPU can do, and which adds in full float32.
constexpr int OPERAND_CODE = WEIGHT_ONLY || X_CODE == I8 ? X_CODE : F16;

static_assert(PANEL == PLACES && PLACES % WARP_PLACES == 0 && ROWS % WARP_ROWS == 0);
static_assert(WARP_ROWS % MMA_B_ROWS == 0 && ROWS <= THREADS);
static_assert(!MICROSCALED || PLACES <= THREADS);
static_assert(STEP % 128 == 0 && STEP % (SPLIT * SPAN) == 0 && STAGES >= 2);

constexpr int W_BITS = 8 / W_PACKING, X_BITS = 8 * X_BYTES;

// Rows of an operand. Those that are read together have their pieces in different orders, so that
// they meet in no bank: two rows, or four that are packed.
template <int COUNT, int BITS>
struct Operand {
    static constexpr int LINE_BYTES = 128;
    static constexpr int ROW_BYTES = STEP * BITS / 8, SPAN_BYTES = SPAN * BITS / 8;
    static constexpr int ROWS_AT_ONCE = BITS == 4 ? 4 : 2;
    alignas(LINE_BYTES) u8 rows[COUNT][ROW_BYTES];

    DEVICE const u8* piece(int row, int byte) const {
        constexpr int SWAPPED_BYTES = BITS == 16 ? PIECE_BYTES : SPAN_BYTES;
        constexpr int ROWS_OF_LINE = ROW_BYTES < LINE_BYTES ? LINE_BYTES / ROW_BYTES : 1;
        return &rows[row][byte ^ row % ROWS_AT_ONCE / ROWS_OF_LINE * SWAPPED_BYTES];
    }
};

struct Stage {
    Operand<PLACES, W_BITS> w;
    Operand<ROWS, X_BITS> x;
    float row_scales[SCALE_BLOCKS][SCALE_X_CODE == NONE ? 2 : ROWS];
};

union Shared {
    Stage stages[STAGES];
    StagedRow parts[SPLIT][ROWS];  // once the stages have been read
};
extern __shared__ Shared shared[];

// The microscales of all stages, if there are any, follow it.
typedef StagedMicroscales<STEP> MicroStage[PLACES];
static_assert(sizeof(Shared) + (MICROSCALED ? STAGES * sizeof(MicroStage) : 0) == SHARED_BYTES);

DEVICE MicroStage& micro_stage(int step) { return ((MicroStage*)(shared + 1))[step % STAGES]; }

typedef float Totals[TILES][SUMS];

DEVICE int first_own_place() { return own_warp() % PLACE_WARPS * WARP_PLACES; }
DEVICE int first_own_row() { return own_warp() / PLACE_WARPS % ROW_WARPS * WARP_ROWS; }
DEVICE int own_part() { return SPLIT > 1 ? own_warp() / (PLACE_WARPS * ROW_WARPS) : 0; }

// A thread's share of an operand: the same piece of every so many rows. Rows beyond the operand are
// zeros.
template <int COUNT, int BITS>
class Copies {
    typedef Operand<COUNT, BITS> Target;
    static constexpr int STORED_BYTES = BITS == 16 ? 2 : 1;  // in which strides count
    static constexpr int PIECES = Target::ROW_BYTES / PIECE_BYTES, APART = THREADS / PIECES;
    static_assert(THREADS % (Target::ROWS_AT_ONCE * PIECES) == 0 && COUNT % APART == 0);

    const u8* matrix;
    u32 pitch;
    int rows[COUNT / APART];

public:
    static constexpr int ABSENT = -1;

    // `row_in_matrix(row)` may give ABSENT.
    template <class RowInMatrix>
    DEVICE Copies(const void* array, const MatrixStrides& strides, int batch,
                  RowInMatrix row_in_matrix)
        : matrix((const u8*)array + batch * strides.batch * STORED_BYTES),
          pitch(strides.row * STORED_BYTES) {
        UNROLL
        for (int i = 0; i < COUNT / APART; ++i) {
            rows[i] = row_in_matrix(threadIdx.x / PIECES + i * APART);
        }
    }

    DEVICE void start(Target& target, int step, int k) const {
        const int in_step = threadIdx.x % PIECES * PIECE_BYTES;
        const int byte = step * Target::ROW_BYTES + in_step;
        const bool is_within = byte < (BITS == 4 ? k / 2 : k * STORED_BYTES);
        const u8* from = matrix + (is_within ? byte : 0);
        const u32 to = shared_address(target.piece(threadIdx.x / PIECES, in_step));
        UNROLL
        for (int i = 0; i < COUNT / APART; ++i) {
            stream_piece_or_zero(to + i * APART * Target::ROW_BYTES,
                                 from + (u64)(u32)max(rows[i], 0) * pitch,
                                 is_within && rows[i] != ABSENT);
        }
    }
};

// The block of scales in which this value of k lies. Beyond the operands, that is their last.
DEVICE int scale_block(const Parameters& p, int k) {
    return BLOCKED ? min(k, p.k - 1) / BLOCK_COLUMNS : 0;
}

class Fetcher {
    typedef Copies<PLACES, W_BITS> WCopies;
    typedef Copies<ROWS, X_BITS> XCopies;

    const Parameters& p;
    const Job& job;
    const WCopies w;
    const XCopies x;
    const int scaled_row;
    const u8* const microscales;  // of the place that has this thread's number

public:
    DEVICE Fetcher(const Parameters& p, const Job& job)
        : p(p),
          job(job),
          w(p.w, p.w_strides, job.batch,
            [&](int place) {
                const int row = job.row_of_w(p, place);
                return row < p.n ? row : WCopies::ABSENT;
            }),
          x(p.x, p.x_strides, job.target_batch(),
            [&](int row) { return row < job.rows() ? job.row_of_x(p, row) : XCopies::ABSENT; }),
          scaled_row(job.row_of_x(p, min((int)threadIdx.x, job.rows() - 1))),
          microscales(job.microscales(p, threadIdx.x)) {}

    // Makes one group of copies, which is empty after the last step.
    DEVICE void fetch(int step) const {
        Stage& stage = shared->stages[step % STAGES];
        if (step < job.steps) {
            w.start(stage.w, step, p.k);
            x.start(stage.x, step, p.k);
            if (MICROSCALED && threadIdx.x < PLACES) {
                micro_stage(step)[threadIdx.x].start_copy(microscales, p.micro_layout.blocks, step);
            }
            // Scales that hold for all of k come with the last step.
            if (SCALE_X_CODE != NONE && threadIdx.x < ROWS && (BLOCKED || step + 1 == job.steps)) {
                UNROLL
                for (int i = 0; i < SCALE_BLOCKS; ++i) {
                    const int block = scale_block(p, step * STEP + i * BLOCK_COLUMNS);
                    copy_row_scale(p, job, scaled_row, block, &stage.row_scales[i][threadIdx.x]);
                }
            }
        }
        commit_copies();
    }
};

constexpr int WIDE_CODE = OPERAND_CODE == I8 ? F16 : OPERAND_CODE;
typedef Widener<WIDE_CODE> RowWidener;

// A lane's 16 values of one row, as the operands of two products of int8 or four of 16 bits.
constexpr int SPAN_PRODUCTS = OPERAND_CODE == I8 ? 2 : 4;
struct SpanRow {
    MmaRow at[SPAN_PRODUCTS];
};

template <class Widen>
DEVICE SpanRow from_8_bits(const u8* piece, Widen widen) {
    const uint4 words = *(const uint4*)piece;
    if constexpr (OPERAND_CODE == I8) {
        return {{{words.x, words.y}, {words.z, words.w}}};
    } else {  // in a loop, since NVRTC 12.1 would count a list's items for int8 too
        const u32 all[] = {words.x, words.y, words.z, words.w};
        SpanRow values;
        UNROLL
        for (int i = 0; i < SPAN_PRODUCTS; ++i)
            values.at[i] = widen(all[i]);
        return values;
    }
}

template <class X>
DEVICE SpanRow read_x(const X& x, int row, int k) {
    if constexpr (WEIGHT_ONLY) {
        const uint4 first = *(const uint4*)x.piece(row, X_BYTES * k);
        const uint4 second = *(const uint4*)x.piece(row, X_BYTES * k + PIECE_BYTES);
        SpanRow values;
        const MmaRow all[] = {
            {first.x, first.y}, {first.z, first.w}, {second.x, second.y}, {second.z, second.w}};
        UNROLL
        for (int i = 0; i < SPAN_PRODUCTS; ++i)
            values.at[i] = all[i];
        return values;
    } else {
        return from_8_bits(x.piece(row, k), [](u32 word) {
            const Pairs pairs = widened<WEIGHT_ONLY ? I8 : X_CODE>(word);
            return MmaRow{pairs.low, pairs.high};
        });
    }
}

typedef Microscale<WIDE_CODE> RowMicroscale;

DEVICE SpanRow read_w(const u8* piece, RowWidener& widener, const RowMicroscale& scale) {
    const auto widen = [&](u32 word, int first = 0) {
        return MmaRow{widener.pair(word, first, scale), widener.pair(word, first + 1, scale)};
    };
    if constexpr (!PACKED) return from_8_bits(piece, widen);
    const uint2 words = *(const uint2*)piece;
    SpanRow values;
    UNROLL
    for (int i = 0; i < SPAN_PRODUCTS; ++i) {
        values.at[i] = widen(i < 2 ? words.x : words.y, i % 2 * 2);
    }
    return values;
}

// Adds the products of the step's span that starts at `first_k`.
DEVICE void add_span(Sum (&sums)[TILES][SUMS], int step, int first_k,
                     const PlaceScales& place_scales, RowWidener (&wideners)[TILES][2]) {
    const Stage& stage = shared->stages[step % STAGES];
    const int k = first_k + mma_member() * LANE_K;
    SpanRow w[TILES][2];
    UNROLL
    for (int tile = 0; tile < TILES; ++tile) {
        const int place = first_own_place() + tile * MMA_A_ROWS + mma_group();
        const u32 microscales =
            place_scales.microscales<WIDE_CODE>(micro_stage(step) + place, tile, k / MICRO_WIDTH);
        UNROLL
        for (int half = 0; half < 2; ++half) {
            const u8* piece = stage.w.piece(place + 8 * half, k / W_PACKING);
            w[tile][half] = read_w(piece, wideners[tile][half], RowMicroscale(microscales, half));
        }
    }
    UNROLL
    for (int first = 0; first < SUMS; first += MMA_SUMS) {
        const int row = first_own_row() + first / MMA_SUMS * MMA_B_ROWS + mma_group();
        const SpanRow x = read_x(stage.x, row, k);
        UNROLL
        for (int i = 0; i < SPAN_PRODUCTS; ++i) {
            UNROLL
            for (int tile = 0; tile < TILES; ++tile) {
                add_mma<OPERAND_CODE>((Sum(&)[MMA_SUMS])sums[tile][first], w[tile][0].at[i],
                                      w[tile][1].at[i], x.at[i]);
            }
        }
    }
}

// Gives the scaled sums of this warp's part of k.
DEVICE void multiply(const Parameters& p, const Job& job, Totals& totals) {
    const Fetcher fetcher(p, job);
    UNROLL
    for (int step = 0; step < STAGES - 1; ++step)
        fetcher.fetch(step);
    PlaceScales place_scales(p, job, first_own_place(), MMA_A_ROWS);
    if constexpr (!BLOCKED) place_scales.load(p, 0);
    RowWidener wideners[TILES][2];
    Sum sums[TILES][SUMS] = {};
    const auto add_scaled_sums = [&](const float* row_scales) {
        UNROLL
        for (int tile = 0; tile < TILES; ++tile) {
            for_each_scale<SUMS>(place_scales, tile, row_scales + first_own_row(),
                                 [&](int i, float scale) {
                                     totals[tile][i] += sums[tile][i] * scale;
                                     sums[tile][i] = 0;
                                 });
        }
    };

    constexpr int PART_K = STEP / SPLIT;  // which lies in one block of scales
    static_assert(!BLOCKED || PART_K <= BLOCK_COLUMNS);
    const int first_k = own_part() * PART_K;
    ROLLED
    for (int step = 0; step < job.steps; ++step) {
        if constexpr (BLOCKED) place_scales.load(p, scale_block(p, step * STEP + first_k));
        wait_for_copies<STAGES - 2>();
        __syncthreads();
        const Stage& stage = shared->stages[step % STAGES];
        UNROLL
        for (int k = 0; k < PART_K; k += SPAN) {
            add_span(sums, step, first_k + k, place_scales, wideners);
            if (k == 0) fetcher.fetch(step + STAGES - 1);  // while the tensor cores are busy
        }
        if constexpr (BLOCKED) add_scaled_sums(stage.row_scales[first_k / BLOCK_COLUMNS]);
    }
    if constexpr (!BLOCKED) add_scaled_sums(shared->stages[(job.steps - 1) % STAGES].row_scales[0]);
    restore_nans(totals, wideners);
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
    tiled_portable(const __grid_constant__ Parameters p) {
    wait_for_earlier_kernels();
    if constexpr (LETS_NEXT_START) let_next_kernel_start();
    Schedule<1> schedule(p);
    Job job;
    while (schedule.next(p, job)) {
        Totals totals = {};
        if (job.steps > 0) multiply(p, job, totals);
        __syncthreads();
        StagedRow* own_rows = shared->parts[own_part()] + first_own_row();
        stage_sums(own_rows, totals, 0, SUMS, first_own_place(), MMA_A_ROWS);
        __syncthreads();
        constexpr int PART_PITCH = sizeof(shared->parts[0]) / sizeof(float4);
        finish_staged_panel<THREADS>(
            p, job, 0, shared->parts[0], threadIdx.x,
            [](int part, const float4* at) { return at[part * PART_PITCH]; });
        __syncthreads();
    }
}
