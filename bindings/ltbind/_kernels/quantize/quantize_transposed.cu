// Quantises an x whose rows lie side by side, so that a run goes down a column. tiles.cuh has the
// macros.
//
// A block takes a square, which is one tile or has one in each row. A thread takes RUN rows by SPAN
// columns of it, so that it loads and stores 16 bytes at a time. The planner sees to it that x has
// whole runs and spans, and is aligned.
#include "_kernels/quantize/tiles.cuh"

EXPORTED enum Size : int { SIDE = 128, THREADS = 128, SPAN = 16 };
constexpr int LANES = SIDE / SPAN;  // that share the same rows

static_assert(THREADS * RUN * SPAN == SIDE * SIDE, "the threads hold the whole square");
static_assert(LANES == RUN, "each of the lanes that share rows looks after the scale of one");
static_assert(sizeof(Stored) <= 4, "wider elements would not fit into the registers");
static_assert(PHASE != WHOLE, "only a large x comes here");

DEVICE void read_row(float (&x)[SPAN], const HeldRun (&held)[SPAN], int row) {
    UNROLL
    for (int j = 0; j < SPAN; ++j) {
        x[j] = held[j][row];
    }
}

extern "C" __global__ void __launch_bounds__(THREADS) quantize_transposed(const Parameters p) {
    // Blocks count through [batch, across, down]. Those that were measured last are still cached.
    const u32 number = PHASE == MEASURED ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
    const u32 blocks_down = (p.rows + SIDE - 1) / SIDE;
    const u32 line = number / blocks_down;
    const u32 batch = line / p.tiles_across;
    const u32 across = line - batch * p.tiles_across;
    const u32 top = (number - line * blocks_down) * SIDE + threadIdx.x / LANES * RUN;
    const i64 left = (i64)across * SIDE + threadIdx.x % LANES * SPAN;
    const bool exists = top < p.rows && left < p.columns;
    const Stored* first = (const Stored*)p.x + batch * p.x_stride[0] + top + left * p.x_stride[2];
    const Prologue prologue;
    wait_for_earlier_kernels();
    prologue.run(p);

    HeldRun held[SPAN] = {};
    UNROLL
    for (int j = 0; j < SPAN; ++j) {
        if (exists) held[j] = load_run<IS_READ_AGAIN>(first + j * p.x_stride[2]);
    }

    float x[SPAN];
    const int own_row = threadIdx.x % LANES;
    u32 largest = 0;
    if (MEASURES_TILE) {
        UNROLL
        for (int i = 0; i < RUN; ++i) {
            read_row(x, held, i);
            const u32 of_row = lanes_max(measure(x), LANES);
            if (i == own_row) largest = of_row;
        }
        if (p.tile_rows > 1) largest = team_max(largest, THREADS);
    }
    forget(held);
    const Tile tile(batch, (top + own_row) / p.tile_rows, across);
    const bool writes = top < p.rows && (p.tile_rows == 1 || !threadIdx.x);
    if (PHASE == MEASURE) {
        if (writes) raise_to(p.largest + tile.index(p.source_stride), largest);
        return;
    }

    const float own_scale = top < p.rows ? find_scale(p, tile, largest, writes) : 1;
    const float own_inverse = 1.0f / own_scale;
    UNROLL
    for (int i = 0; i < RUN; ++i) {
        read_row(x, held, i);
        const float scale = __shfl_sync(ALL_LANES, own_scale, i, LANES);
        const float inverse = __shfl_sync(ALL_LANES, own_inverse, i, LANES);
        const Values<SPAN> values = quantized(x, scale, inverse);
        if (exists) {
            *(Values<SPAN>*)(p.values + (batch * p.rows + top + i) * p.columns + left) = values;
        }
    }
}
