// What both forms of the tiled kernel share: the macros, the parameters, and a tile's geometry.
//
// They compute target = epilogue(x[m, k] @ w[n, k].T) for a narrow w, as its transpose: w is the
// tensor cores' first operand, which may come from registers, and so can be widened there.
//
// A tile has ROWS of x and PLACES of w. Its places come in panels, each of which some threads
// finish together. If gated, a panel has the gates in its first half and their `up` in its second.
//
// X_CODE, W_CODE, TARGET_CODE      the types. x has 8 bits, or 16 in a weight-only product
// MICRO_CODE                       that of the microscales of w, or NONE
// SCALE_X_CODE, SCALE_W_CODE       those of the other scales, or NONE
// C_CODE, BIAS_CODE, RESIDUAL_CODE those of the epilogue's terms, or NONE
// ACTIVATION                       an `Activation`
// PLAIN                            whether the epilogue has only a bias and an activation, and
//                                  all runs of the target are whole and aligned
// BLOCKED                          whether one of those other scales changes along k
// W_SCALE_ROWS                     16 if so many neighbouring places always share a scale, or 1
// GROUPED                          whether the rows of x are divided among the batches of w
// ROWS, PLACES, PANEL              the tile
// TILES                            how many times 16 places a warp has
// STEP, STAGES                     the k of one stage in shared memory, and their number
// SPLIT                            the blocks or warps that share a tile's k
// RESIDENT                         the blocks that share a multiprocessor
// SHARED_BYTES                     what the planner gives a block
#include "_kernels/include/copies.cuh"
#include "_kernels/include/epilogue.cuh"
#include "_kernels/include/matrices.cuh"
#include "_kernels/include/microscales.cuh"
#include "_kernels/include/scales.cuh"

constexpr bool WEIGHT_ONLY = is_16_bit_value(X_CODE);
constexpr bool GATED = ACTIVATION == SWIGLU;
constexpr int X_BYTES = WEIGHT_ONLY ? 2 : 1;
constexpr int W_ROW_BYTES = STEP / W_PACKING;  // in a stage
constexpr int PIECE_BYTES = 16;  // of one copy. Rows of x and w are whole pieces, and so aligned

// Whether the next kernel may start while this one runs. That gains 5% between weight-only layers.
// A quantiser that follows loses by it, and so do a mixture's products.
constexpr bool LETS_NEXT_START = WEIGHT_ONLY && !GROUPED;

// Of the target.
constexpr int PANEL_COLUMNS = GATED ? PANEL / 2 : PANEL;
constexpr int TILE_COLUMNS = PLACES / PANEL * PANEL_COLUMNS;

static_assert(WEIGHT_ONLY || is_8_bit_value(X_CODE));
static_assert(!MICROSCALED || (WEIGHT_ONLY && !BLOCKED));
static_assert(WEIGHT_ONLY || (X_CODE == I8) == (W_CODE == I8), "FP8 and int8 do not mix");
static_assert(SCALE_X_CODE == NONE || SCALE_X_CODE == F32, "they are copied as they are");
static_assert(is_scale(SCALE_W_CODE) && (W_SCALE_ROWS == 1 || W_SCALE_ROWS == 16));
static_assert(TARGET_CODE != F64 && TARGET_CODE != I32, "the epilogue computes in float32");
static_assert(!PLAIN || (C_CODE == NONE && RESIDUAL_CODE == NONE));
static_assert(!BLOCKED || STEP % BLOCK_COLUMNS == 0);
static_assert(PLACES % PANEL == 0 && PANEL_COLUMNS % 16 == 0 && ROWS % 16 == 0);

// How `group_ends` lies in memory.
EXPORTED struct Groups {
    i64 pitch;  // of `group_ends`, in bytes
    int count;
    int is_wide;  // whether `group_ends` is int64, and not int32
};

EXPORTED struct Parameters {
    TensorMap w_map, x_map;  // for the wgmma form, whose grouped products need only the first
    const void *x, *w;
    const void *scale_x, *scale_w;
    void* target;
    const void* group_ends;    // the row at which each group ends
    const int* gathered_rows;  // if not null, the row of x that each row of the target comes from
    Epilogue epilogue;
    Groups groups;
    MatrixStrides x_strides, w_strides, target_strides, term_strides[TERMS];
    ScaleLayout scale_x_layout, scale_w_layout;
    int batches, m, n, k;  // of the target, but n is that of w
    int column_tiles;
    const u8* microscales;
    MicroLayout micro_layout;
};

DEVICE int target_columns(const Parameters& p) { return GATED ? p.n / 2 : p.n; }

// One tile of the target.
struct Job {
    int batch;     // of w. It is also that of x and the target, unless GROUPED
    int top, end;  // rows of the target. `end` is that of the group or matrix
    int column;    // the first of the target
    int steps;     // along all of k. The rows after the last group have none, and sums of 0

    DEVICE int rows() const { return min(end - top, ROWS); }
    DEVICE int target_batch() const { return GROUPED ? 0 : batch; }

    // It may lie beyond w.
    DEVICE int row_of_w(const Parameters& p, int place) const {
        const int within = place % PANEL;
        const int own = column + place / PANEL * PANEL_COLUMNS + within % PANEL_COLUMNS;
        return within < PANEL_COLUMNS ? own : own + p.n / 2;
    }

    // Places beyond w have those of its last row.
    DEVICE const u8* microscales(const Parameters& p, int place) const {
        return microscales_of(p.microscales, p.micro_layout, batch,
                              min(row_of_w(p, place), p.n - 1));
    }

    // For a row of the tile that is below `rows()`.
    DEVICE int row_of_x(const Parameters& p, int row) const {
        return GROUPED && p.gathered_rows ? p.gathered_rows[top + row] : top + row;
    }
};
