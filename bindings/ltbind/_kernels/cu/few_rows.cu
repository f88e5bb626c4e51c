// d = epilogue(x[m, k] @ w[n, k].T) for an 8-bit w and few rows, where the time is reading w.
//
// A job is TILES * 16 rows of w by ROW_TILES * 8 rows of x, and a block takes one job after another.
// Its WARPS take turns along k in spans of 128, and load straight into the operands of the tensor
// cores. The order of k within a span is whatever makes those loads 16 bytes wide.
//
// Rows of w come in pairs, one from each half, so that one thread has a gate and its `up`.
//
// VALUE_CODE is the type in which x is multiplied, and a 16-bit one means weight-only. If X_FORMAT
// is defined, each block first quantises its X_ROWS from that, with HELD runs for each thread.
#include "numbers.cuh"
#include "widen.cuh"

constexpr int THREADS = 32 * WARPS, PAIRS = 8 * TILES, ROWS = 8 * ROW_TILES, SPAN = 128;
constexpr int X_BYTES = VALUE_CODE == F16 || VALUE_CODE == BF16 ? 2 : 1;
constexpr int PITCH = 2 * PAIRS + 8;  // of a row's sums in shared memory; 8 spreads them over banks
constexpr int W_SCALES = (2 * PAIRS + 31) / 32;

EXPORTED enum Array : int { X, W, SCALE_X, SCALE_W, TARGET, ADDEND, BIAS, RESIDUAL, ARRAYS };

EXPORTED struct Parameters {
    const u8 *x, *w;  // k is contiguous, a multiple of 16, and aligned to that
    const void *scale_x, *scale_w, *addend, *bias, *residual;
    void* target;
    const float *scale_c, *scale_d;
    u32* amax;
    i64 stride[ARRAYS][3];  // those of the scales are by block
    int code[ARRAYS];
    int m, n, k, x_shift, w_shift;  // a scale's block has 2^shift rows
    int row_blocks, column_blocks, jobs, activation, prefetch_bytes;
    int sums_offset;  // in shared memory, where they follow a quantised x
    float alpha, beta;
};

extern __shared__ uint4 shared[];

#if VALUE_IS_INT8
typedef int Sum;

DEVICE void multiply(Sum (&sums)[4], u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
    asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
        : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
}
#else
typedef float Sum;

// FP8 is multiplied as float16: Hopper's warps have no other way, and older GPUs no FP8 at all.
DEVICE void multiply(Sum (&sums)[4], u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
#define MMA(TYPE)                                                                                 \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE                                    \
        ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"                              \
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                              \
        : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1))
    if (VALUE_CODE == BF16) MMA("bf16");
    else MMA("f16");
}
#endif

// bfloat16 holds an 8-bit value too, so nothing needs rounding.
DEVICE u32 as_operand(u32 halves) {
    if (VALUE_CODE != BF16) return halves;
    const float2 x = from_halves(halves);
    return __byte_perm(__float_as_uint(x.x), __float_as_uint(x.y), 0x7632);
}

// What one lane has of a span: 32 values of each of its rows. If BLOCKED, the lanes also share out
// the scales of all the job's rows.
struct Span {
    alignas(16) u32 w[TILES][2][8], x[ROW_TILES][8 * X_BYTES];
    float scale_w[W_SCALES], scale_x;
};

typedef Sum Sums[TILES][ROW_TILES][4];

DEVICE void add_products(Sums& sums, const Span& s) {
    UNROLL for (int i = 0; i < 8; i += 1 + VALUE_IS_INT8) {
        Pairs x[ROW_TILES];
        UNROLL for (int r = 0; r < ROW_TILES; ++r) {
            const u32* words = s.x[r] + X_BYTES * i;
            x[r] = VALUE_IS_INT8 || X_BYTES == 2 ? Pairs{words[0], words[1]} : widened<VALUE_CODE>(words[0]);
        }
        UNROLL for (int t = 0; t < TILES; ++t) {
            Pairs w[2];
            UNROLL for (int half = 0; half < 2; ++half) {
                const u32* words = s.w[t][half] + i;
                const Pairs wide = widened<W_CODE>(words[0]);
                w[half] = VALUE_IS_INT8 ? Pairs{words[0], words[1]} : Pairs{as_operand(wide.low), as_operand(wide.high)};
            }
            UNROLL for (int r = 0; r < ROW_TILES; ++r) {
                multiply(sums[t][r], w[0].low, w[1].low, w[0].high, w[1].high, x[r].low, x[r].high);
            }
        }
    }
}

// No other warp reads the same weights, so they pass by the L1 cache, and leave it to x.
DEVICE void load_weights(u32* words, const u8* from, bool exists) {
    words[0] = words[1] = words[2] = words[3] = 0;
    if (exists) {
        asm volatile("ld.global.L1::no_allocate.L2::128B.v4.u32 {%0,%1,%2,%3}, [%4];"
                     : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3]) : "l"(from));
    }
}

#ifdef X_FORMAT
#include "quantize.cuh"

// Leaves the values of x, dense, in `values`, and a scale for each row and span in `scales`.
// A null `scale_x` is to be measured, and its strides say which rows and spans share one.
// `meanwhile` runs while x is on its way.
template <class Work>
DEVICE void quantize_x(const Parameters& p, u8* values, float* scales, u32* largest, Work meanwhile) {
    const int spans = (p.k + SPAN - 1) / SPAN;
    Held<X_FORMAT> held[HELD] = {};
    const auto for_runs = [&](auto work) {
        UNROLL for (int i = 0; i < HELD; ++i) {
            const u32 run = threadIdx.x + i * THREADS, row = X_ROWS > 1 ? run / 16 / spans : 0;
            const u32 column = (run - row * spans * 16) * RUN;
            const i64 source = (row >> p.x_shift) * p.stride[SCALE_X][1] + column / SPAN * p.stride[SCALE_X][2];
            work(held[i], row < X_ROWS && column < p.k, row, column, source);
        }
    };
    for_runs([&](auto& run, bool exists, u32 row, u32 column, i64) {
        const auto* first = (const X_FORMAT::Stored*)p.x + row * p.stride[X][1] + column;
        if (exists) run = *(const Held<X_FORMAT>*)first;
    });
    meanwhile();
    if (!p.scale_x) {
        u32 of_all = 0;
        const bool has_one = !p.stride[SCALE_X][1] && !p.stride[SCALE_X][2];
        for_runs([&](auto& run, bool exists, u32, u32 column, i64 source) {
            if (has_one) return void(of_all = max(of_all, measure(run)));
            const u32 of_span = lanes_max(measure(run), 16);
            if (exists && column % SPAN == 0) atomicMax(largest + source, of_span);
        });
        of_all = lanes_max(of_all, 32);
        if (threadIdx.x % 32 == 0) atomicMax(largest, of_all);
        __syncthreads();
    }
    for_runs([&](auto& run, bool exists, u32 row, u32 column, i64 source) {
        if (!exists) return;
        float x[RUN];
        run.read(x);
        const float scale = p.scale_x ? read_at(p.scale_x, SCALE_X_CODE, source) : scale_for(largest[source]);
        if (column % SPAN == 0) scales[row * spans + column / SPAN] = scale;
        *(Values<RUN>*)(values + row * p.k + column) = quantized(x, scale, 1.0f / scale);
    });
    __syncthreads();
}
#endif

// Where a job lies. Rows past the end repeat the last one, and their sums are dropped.
struct Job {
    const Parameters& p;
    u32 batch;
    int top, first_pair;

    DEVICE Job(const Parameters& p, u32 number) : p(p) {
        const u32 line = number / p.row_blocks;
        batch = line / p.column_blocks, top = (number - line * p.row_blocks) * ROWS;
        first_pair = (line - batch * p.column_blocks) * PAIRS;
    }
    DEVICE int pairs() const { return (p.n + 1) / 2; }
    DEVICE int row_of_x(int row) const { return min(top + row, p.m - 1); }
    // Place 2 * pair + half.
    DEVICE int row_of_w(int place) const { return min(first_pair + place / 2 + place % 2 * pairs(), p.n - 1); }
    DEVICE i64 index(Array array, int i, int j = 0) const {
        return batch * p.stride[array][0] + i * p.stride[array][1] + j * p.stride[array][2];
    }
    DEVICE i64 scale_of_w(int place) const { return index(SCALE_W, row_of_w(place) >> p.w_shift); }
#ifdef X_FORMAT
    DEVICE const u8* start_of_x(int row) const { return (const u8*)shared + row_of_x(row) * p.k; }
    DEVICE i64 scale_of_x(int row) const { return row_of_x(row) * ((p.k + SPAN - 1) / SPAN); }
#else
    DEVICE const u8* start_of_x(int row) const { return p.x + index(X, row_of_x(row)) * X_BYTES; }
    DEVICE i64 scale_of_x(int row) const { return index(SCALE_X, row_of_x(row) >> p.x_shift); }
#endif
};

#ifdef X_FORMAT
__shared__ float scales[HELD * THREADS / 16];
__shared__ u32 largest[HELD * THREADS / 16];
DEVICE float read_scale_x(const Parameters&, i64 first, int span) { return scales[(int)first + span]; }
#else
DEVICE float read_scale_x(const Parameters& p, i64 first, int span) {
    return read_at(p.scale_x, SCALE_X_CODE, first + span * p.stride[SCALE_X][2]);
}
#endif

// One lane's way through a job.
struct Reader {
    const u8 *w[TILES][2], *x[ROW_TILES];
    i64 scale_w[W_SCALES], scale_x;

    DEVICE void begin(const Job& job) {
        const Parameters& p = job.p;
        const int lane = threadIdx.x % 32, group = lane / 4;
        UNROLL for (int t = 0; t < TILES; ++t) UNROLL for (int half = 0; half < 2; ++half) {
            w[t][half] = p.w + job.index(W, job.row_of_w(2 * (t * 8 + group) + half));
            asm volatile("" : "+l"(w[t][half]));  // or else it is worked out again for each span
        }
        UNROLL for (int r = 0; r < ROW_TILES; ++r) x[r] = job.start_of_x(r * 8 + group);
        UNROLL for (int i = 0; i < W_SCALES; ++i) scale_w[i] = job.scale_of_w(32 * i + lane);
        scale_x = job.scale_of_x(lane);

        // The epilogue would otherwise wait for memory.
        const auto fetch = [&](const void* array, i64 code, i64 at) {
            with_format(code, [&](auto format) {
                asm volatile("prefetch.global.L2 [%0];" ::"l"((const typename decltype(format)::Stored*)array + at));
            });
        };
        if (threadIdx.x >= 2 * PAIRS) return;
        fetch(p.scale_w, SCALE_W_CODE, job.scale_of_w(threadIdx.x));
        if (p.bias) fetch(p.bias, p.code[BIAS], job.index(BIAS, job.top, job.row_of_w(threadIdx.x)));
    }
    static DEVICE u32 column(int span, int part) { return span * SPAN + part * 64 + threadIdx.x % 4 * 16; }
    DEVICE void load_w(const Parameters& p, Span& s, int span) const {
        UNROLL for (int t = 0; t < TILES; ++t) UNROLL for (int half = 0; half < 2; ++half) {
            UNROLL for (int part = 0; part < 2; ++part) {
                load_weights(s.w[t][half] + 4 * part, w[t][half] + column(span, part), column(span, part) < p.k);
            }
        }
        UNROLL for (int i = 0; i < W_SCALES; ++i) if (BLOCKED && span * SPAN < p.k) {
            s.scale_w[i] = read_at(p.scale_w, SCALE_W_CODE, scale_w[i] + span * p.stride[SCALE_W][2]);
        }
    }
    DEVICE void load_x(const Parameters& p, Span& s, int span) const {
        UNROLL for (int r = 0; r < ROW_TILES; ++r) UNROLL for (int part = 0; part < 2; ++part) {
            const uint4* from = (const uint4*)(x[r] + column(span, part) * X_BYTES);
            UNROLL for (int i = 0; i < X_BYTES; ++i) {
                ((uint4*)s.x[r])[part * X_BYTES + i] = column(span, part) < p.k ? from[i] : uint4{};
            }
        }
        if (BLOCKED && span * SPAN < p.k) s.scale_x = read_scale_x(p, scale_x, span);
    }
};

#if BLOCKED
typedef float Total;
#else
typedef Sum Total;
#endif
typedef Total Totals[TILES][ROW_TILES][4];

// Calls work(t, r, i, place in w, row of x) for each of a lane's sums.
template <class Work>
DEVICE void for_sums(Work work) {
    const int group = threadIdx.x % 32 / 4, member = threadIdx.x % 4;
    UNROLL for (int t = 0; t < TILES; ++t) UNROLL for (int r = 0; r < ROW_TILES; ++r) {
        UNROLL for (int i = 0; i < 4; ++i) work(t, r, i, 2 * (t * 8 + group) + i / 2, r * 8 + 2 * member + i % 2);
    }
}

DEVICE void add_span(Totals& totals, const Span& s) {
#if BLOCKED
    Sums sums = {};
    add_products(sums, s);
    float of_w[TILES][2], of_x[ROW_TILES][2];
    for_sums([&](int t, int r, int i, int place, int row) {
        if (!r && i % 2 == 0) of_w[t][i / 2] = __shfl_sync(~0u, s.scale_w[t / 2], place);
        if (!t && i < 2) of_x[r][i] = __shfl_sync(~0u, s.scale_x, row);
        totals[t][r][i] += sums[t][r][i] * (of_w[t][i / 2] * of_x[r][i % 2]);
    });
#else
    add_products(totals, s);
#endif
}

// Adds up the warps' totals, and applies the epilogue. Each thread takes one sum at a time.
DEVICE void finish(const Job& job, const Totals& totals) {
    const Parameters& p = job.p;
    const int rows = min(ROWS, p.m - job.top), count = rows * 2 * PAIRS;
    Total* parts = (Total*)((u8*)shared + p.sums_offset);  // [warp][row][place]
    __syncthreads();
    for_sums([&](int t, int r, int i, int place, int row) {
        if (row < rows) parts[(threadIdx.x / 32 * rows + row) * PITCH + place] = totals[t][r][i];
    });
    __syncthreads();
    _Pragma("unroll 1") for (int item = threadIdx.x; item - (int)threadIdx.x % 32 < count; item += THREADS) {
        const int own = min(item / (2 * PAIRS), rows - 1), place = item % (2 * PAIRS);
        const int row = job.top + own, column = job.row_of_w(place);
        const auto term = [&](const void* array, Array which) {
            return read_at(array, p.code[which], job.index(which, row, column));
        };
        float x = p.alpha;
        if (!BLOCKED) x = x * read_scale_x(p, job.scale_of_x(own), 0) * read_at(p.scale_w, SCALE_W_CODE, job.scale_of_w(place));
        Total total = 0;
        UNROLL for (int warp = 0; warp < WARPS; ++warp) total += parts[(warp * rows + own) * PITCH + place];
        x *= total;
        if (p.addend && p.beta != 0) x += p.beta * (p.scale_c ? *p.scale_c : 1.0f) * term(p.addend, ADDEND);
        if (p.bias) x += term(p.bias, BIAS);
        const bool gated = p.activation == SWIGLU;
        const float up = __shfl_xor_sync(~0u, x, 1);
        if (p.activation) x = activated(x, p.activation) * (gated ? up : 1);
        const int in_half = place % 2 == 0 ? job.pairs() : gated ? 0 : p.n - job.pairs();
        if (item >= count || job.first_pair + place / 2 >= in_half) continue;
        if (p.residual) x += term(p.residual, RESIDUAL);
        if (p.amax) raise_to(p.amax, magnitude(x));
        if (p.scale_d) x *= *p.scale_d;
        with_format(TARGET_CODE, [&](auto format) {
            ((typename decltype(format)::Stored*)p.target)[job.index(TARGET, row, column)] = format.write(x);
        });
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) few_rows(const __grid_constant__ Parameters p) {
    const int warp = threadIdx.x / 32, spans = (p.k + SPAN - 1) / SPAN;
    const Job first(p, blockIdx.x);
    for (int i = threadIdx.x % 32 * WARPS + warp; i < 2 * PAIRS && p.prefetch_bytes; i += THREADS) {
        prefetch(p.w + first.index(W, first.row_of_w(i)), p.prefetch_bytes);
    }
    Reader reader;
    reader.begin(first);
#ifdef X_FORMAT
    for (int i = threadIdx.x; i < HELD * THREADS / 16; i += THREADS) largest[i] = 0;
    __syncthreads();
#endif
    wait_for_earlier_kernels();
    let_next_kernel_start();

    // DEPTH spans are on their way at any time, even during an epilogue.
    Span ahead[DEPTH];
    const auto start_w = [&] { UNROLL for (int i = 0; i < DEPTH; ++i) reader.load_w(p, ahead[i], warp + i * WARPS); };
    const auto start_x = [&] { UNROLL for (int i = 0; i < DEPTH; ++i) reader.load_x(p, ahead[i], warp + i * WARPS); };
#ifdef X_FORMAT
    quantize_x(p, (u8*)shared, scales, largest, start_w);
#else
    start_w();
#endif
    start_x();
    for (u32 number = blockIdx.x; number < p.jobs; number += gridDim.x) {
        Totals totals = {};
        for (int span = warp; span < spans; span += DEPTH * WARPS) {
            UNROLL for (int i = 0; i < DEPTH; ++i) {
                if (!i || span + i * WARPS < spans) add_span(totals, ahead[i]);
                reader.load_w(p, ahead[i], span + (i + DEPTH) * WARPS);
                reader.load_x(p, ahead[i], span + (i + DEPTH) * WARPS);
            }
        }
        if (number + gridDim.x < p.jobs) {
            reader.begin(Job(p, number + gridDim.x));
            start_w();
            start_x();
        }
        finish(Job(p, number), totals);
    }
}
