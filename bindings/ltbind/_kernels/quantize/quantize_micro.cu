// Quantises an x with any strides to a microscaled format, and is fast where its columns are
// contiguous. Neighbouring threads take neighbouring spans. micro.cuh has further macros.
//
// WIDE     whether all spans are whole, contiguous and aligned
// ONE_ROW  whether x has only one row, as a dense x of whole blocks can be said to have
// HELD     the spans that a thread holds
#include "_kernels/quantize/micro.cuh"

EXPORTED enum Size : int { MOST_THREADS = 1024 };
constexpr int RUNS = SPAN / RUN;  // in a span

static_assert(HELD >= 1 && HELD * SPAN * sizeof(Stored) <= 128,
              "a thread of the largest block has 64 registers, and x may take half of them");

// One of this thread's spans, in the work of a block.
DEVICE Span own_span(const Parameters& p, u32 block, int i) {
    const u32 number = (block * HELD + i) * blockDim.x + threadIdx.x;
    Span span;
    span.line = ONE_ROW ? 0 : number / p.spans_across;
    span.across = number - span.line * p.spans_across;
    span.batch = ONE_ROW ? 0 : span.line / (u32)p.rows;
    span.row = span.line - span.batch * (u32)p.rows;
    span.exists = number < p.spans && span.left() < p.columns;
    return span;
}

// What lies outside x is held as zeros.
DEVICE void load(const Parameters& p, Span span, HeldRun (&held)[RUNS]) {
    const Stored* first = span.x(p, WIDE ? 1 : p.x_stride[2]);
    const int count = span.exists ? min(p.columns - span.left(), (i64)SPAN) : 0;
    UNROLL
    for (int run = 0; run < RUNS; ++run) {
        held[run] = {};
        if (WIDE) {
            if (span.exists) held[run] = load_run<IS_READ_AGAIN>(first + run * RUN);
        } else {
            UNROLL
            for (int j = 0; j < RUN; ++j) {
                const int column = run * RUN + j;
                if (column < count) ((Stored*)&held[run])[j] = first[column * p.x_stride[2]];
            }
        }
    }
}

DEVICE void load_all(const Parameters& p, u32 block, HeldRun (&held)[HELD][RUNS]) {
    UNROLL
    for (int i = 0; i < HELD; ++i) {
        load(p, own_span(p, block, i), held[i]);
    }
}

DEVICE void store(const Parameters& p, Span span, SpanValues values) {
    if (!span.exists) return;
    u8* first = span.values(p);
    if (WIDE) {
        *(SpanValues*)first = values;
    } else {
        const int count = min(p.columns - span.left(), (i64)SPAN) / VALUES_IN_BYTE;
        UNROLL
        for (int j = 0; j < sizeof(values); ++j) {
            if (j < count) first[j] = values.word[j / 4] >> (j % 4 * 8);
        }
    }
}

// The largest finite magnitude in all of x. Every thread of the block must call it.
DEVICE u32 measure_all(const Parameters& p) {
    u32 largest = 0;
    for (u32 block = 0; block < gridDim.x; ++block) {
        HeldRun held[HELD][RUNS];
        load_all(p, block, held);
        UNROLL
        for (const auto& runs : held) {
            largest = max(largest, measure(runs));
        }
    }
    return team_max(largest, blockDim.x);
}

extern "C" __global__ void __launch_bounds__(MOST_THREADS) quantize_micro(const Parameters p) {
    // The spans that were measured last are still cached.
    const u32 block = PHASE == MEASURED ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
    wait_for_earlier_kernels();
    if (p.lets_next_start) let_next_kernel_start();

    const u32 largest_of_all = PHASE == WHOLE ? measure_all(p) : 0;
    HeldRun held[HELD][RUNS];
    load_all(p, block, held);
    const Whole whole = find_whole(p, largest_of_all);
    UNROLL
    for (int i = 0; i < HELD; ++i) {
        const Span span = own_span(p, block, i);
        float x[SPAN];
        UNROLL
        for (int j = 0; j < SPAN; ++j) {
            x[j] = element_of(held[i][j / RUN], j % RUN);
        }
        store(p, span, quantize_span(p, span, x, largest_of(held[i], RUNS), whole));
    }
}
