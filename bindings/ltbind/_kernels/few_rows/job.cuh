// The few-row kernel's macros and parameters, what it demands of them, and where a job lies.
//
// TILES, ROWS    a job has TILES * 16 rows of w, and ROWS of x
// WARPS, STAGES  the warps of a block, and the spans that each has on their way
// RESIDENT       the blocks that share a multiprocessor
// SHARED_BYTES   what the planner takes to be the size of `Shared`
// VALUE_CODE     the type in which x is multiplied; a 16-bit one means weight-only
// X_CODE         the type in which x is stored; if that differs, each block first quantises x
// HELD           the runs of such an x that each thread holds, and otherwise 0
// W_CODE, MICRO_CODE, SCALE_X_CODE, SCALE_W_CODE, TARGET_CODE
//                the other types. A weight with microscales has any coarser scale as SCALE_W_CODE
// X_BLOCK_WIDTH, W_BLOCK_WIDTH
//                the columns that share a scale, or WHOLE_ROW
// GROUPED        each tile in the table of list_tiles.cu stands in for a batch
#include "_kernels/include/epilogue.cuh"
#include "_kernels/include/matrices.cuh"
#include "_kernels/include/microscales.cuh"
#include "_kernels/include/scales.cuh"
#include "_kernels/include/tensor_cores.cuh"

EXPORTED enum Size : int {
    SPAN = 128,                // the values of k that a warp takes at a time
    PIECE = 16,                // the bytes of one copy
    STAGED_SCALE_BYTES = 512,  // of a span, if it has scales
    TOTALS_PADDING = 4,        // words after a row of totals, which spread the rows over the banks
    STATIC_SHARED = 2048,      // the most bytes of shared memory beside those of the launch
};

constexpr int THREADS = WARP_SIZE * WARPS;
constexpr int PLACES = MMA_A_ROWS * TILES;  // a job's rows of w
constexpr int PAIRS = PLACES / 2;
constexpr int ROW_TILES = (ROWS + MMA_B_ROWS - 1) / MMA_B_ROWS;
constexpr int VALUE_BYTES = sizeof(FormatOf<VALUE_CODE>::Stored);
constexpr bool QUANTIZES = X_CODE != VALUE_CODE;
// Whether each span's sums are scaled, and not their total.
constexpr bool BLOCKED = X_BLOCK_WIDTH != WHOLE_ROW || W_BLOCK_WIDTH != WHOLE_ROW;

static_assert(TILES > 0 && ROWS > 0 && WARPS > 0 && STAGES > 0);
static_assert(PLACES <= THREADS, "a thread finishes one place");
static_assert(ROWS <= WARP_SIZE && (PLACES <= WARP_SIZE || !BLOCKED),
              "a warp's lanes hold a job's scales");
static_assert(!MICROSCALED || (is_16_bit_value(VALUE_CODE) && !BLOCKED));
static_assert(is_8_bit_value(VALUE_CODE) || is_16_bit_value(VALUE_CODE));
static_assert(VALUE_CODE != I8 || W_CODE == I8, "int8 is multiplied as it is");
static_assert(is_scale(SCALE_X_CODE) && is_scale(SCALE_W_CODE));
static_assert(TARGET_CODE != F64 && TARGET_CODE != I32, "the epilogue computes in float32");
static_assert(is_block_width(X_BLOCK_WIDTH) && is_block_width(W_BLOCK_WIDTH),
              "the kernel does not know a block's width");
static_assert((int)SPAN == BLOCK_COLUMNS, "a row has one scale in a span");
static_assert(QUANTIZES == (HELD > 0), "threads hold only an x that is quantised");
static_assert(!QUANTIZES || (is_16_bit_value(X_CODE) && is_8_bit_value(VALUE_CODE) && !GROUPED));

EXPORTED struct Parameters {
    const u8 *x, *w;  // k is contiguous, and rows are whole pieces, aligned as such
    const void *scale_x, *scale_w;
    void* target;
    const int *tile_groups, *tile_tops, *tile_counts, *tiles_used;  // if GROUPED
    MatrixStrides x_strides, w_strides, target_strides;
    MatrixStrides term_strides[TERMS];  // the bias is the same for all rows
    ScaleLayout scale_x_layout, scale_w_layout;
    Epilogue epilogue;
    int m, n, k;
    int row_blocks, column_blocks;  // a batch's jobs along m, and along n
    int jobs;                       // if GROUPED, the most that there can be
    int prefetch_bytes;             // of each row of w: a multiple of PIECE, and at most all
    const u8* microscales;
    MicroLayout micro_layout;
};

DEVICE u32 count_jobs(const Parameters& p) {
    return GROUPED ? *p.tiles_used * p.column_blocks : p.jobs;
}

// The rows of w's first half. Each is paired with one of the second, which may have one fewer.
DEVICE int count_pairs(const Parameters& p) { return (p.n + 1) / 2; }

// Where a job lies. Its rows of w have the places 2 * pair + half. Rows past the end repeat the
// last one, and their sums are dropped.
struct Job {
    u32 batch;
    int top, end;  // its first row of x, and the end of all rows of its batch
    int first_pair;

    DEVICE Job(const Parameters& p, u32 number) {
        const u32 line = number / p.row_blocks;
        batch = line / p.column_blocks;
        top = (number - line * p.row_blocks) * ROWS;
        first_pair = (line - batch * p.column_blocks) * PAIRS;
        end = p.m;
        if constexpr (GROUPED) {
            const u32 tile = number < p.jobs ? batch : 0;
            batch = p.tile_groups[tile];
            top = p.tile_tops[tile];
            end = top + p.tile_counts[tile];
        }
    }

    DEVICE int row_of_x(int row) const { return min(top + row, end - 1); }

    DEVICE int row_of_w(const Parameters& p, int place) const {
        return min(first_pair + place / 2 + place % 2 * count_pairs(p), p.n - 1);
    }

    DEVICE i64 index(const MatrixStrides& strides, int row, int column = 0) const {
        return batch * strides.batch + row * strides.row + column * strides.column;
    }

    DEVICE const u8* start_of_w(const Parameters& p, int place) const {
        return p.w + index(p.w_strides, row_of_w(p, place));
    }

    DEVICE const u8* start_of_x(const Parameters& p, int row) const {
        return p.x + index(p.x_strides, row_of_x(row)) * VALUE_BYTES;
    }

    DEVICE const u8* microscales(const Parameters& p, int place) const {
        return microscales_of(p.microscales, p.micro_layout, batch, row_of_w(p, place));
    }

    DEVICE i64 first_scale_of_w(const Parameters& p, int place) const {
        return first_scale(p.scale_w_layout, batch, row_of_w(p, place));
    }

    DEVICE i64 first_scale_of_x(const Parameters& p, int row) const {
        return first_scale(p.scale_x_layout, batch, row_of_x(row));
    }
};
