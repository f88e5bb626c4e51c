// Quantises an x whose rows lie side by side to a microscaled format. micro.cuh has the macros.
//
// A block takes a square. A thread loads SPAN runs, which go down its columns, and so holds a span
// in each of RUN rows. The planner sees to it that x has whole runs and spans, and is aligned.
#include "_kernels/quantize/micro.cuh"

EXPORTED enum Size : int { SIDE = 128, THREADS = 128 };
constexpr int LANES = SIDE / SPAN;  // that share the same rows

static_assert(THREADS * RUN * SPAN == SIDE * SIDE, "the threads hold the whole square");
static_assert(LANES % SPANS_IN_BLOCK == 0, "neighbouring lanes hold a block");
static_assert(sizeof(Stored) <= 4, "wider elements would not fit into the registers");
static_assert(PHASE != WHOLE, "only a large x comes here");

extern "C" __global__ void __launch_bounds__(THREADS)
    quantize_micro_transposed(const Parameters p) {
    // Blocks count through [batch, across, down]. Those that were measured last are still cached.
    const u32 number = PHASE == MEASURED ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
    const u32 squares_down = (p.rows + SIDE - 1) / SIDE;
    const u32 squares_across = (p.columns + SIDE - 1) / SIDE;
    const u32 stack = number / squares_down;  // of the squares that lie under each other
    Span span;
    span.batch = stack / squares_across;
    span.across = (stack - span.batch * squares_across) * LANES + threadIdx.x % LANES;
    span.row = (number - stack * squares_down) * SIDE + threadIdx.x / LANES * RUN;
    span.line = span.batch * p.rows + span.row;
    span.exists = span.row < p.rows && span.left() < p.columns;
    const Stored* first = span.x(p, p.x_stride[2]);
    wait_for_earlier_kernels();
    if (p.lets_next_start) let_next_kernel_start();

    HeldRun held[SPAN] = {};
    UNROLL
    for (int j = 0; j < SPAN; ++j) {
        if (span.exists) held[j] = load_run<IS_READ_AGAIN>(first + j * p.x_stride[2]);
    }
    const Whole whole = find_whole(p, /*largest=*/0);
    UNROLL
    for (int i = 0; i < RUN; ++i, ++span.row, ++span.line) {
        float x[SPAN];
        u32 largest = 0;
        UNROLL
        for (int j = 0; j < SPAN; ++j) {
            x[j] = element_of(held[j], i);
            largest = max(largest, magnitude(x[j]));
        }
        const SpanValues values = quantize_span(p, span, x, largest, whole);
        if (span.exists) *(SpanValues*)span.values(p) = values;
    }
}
