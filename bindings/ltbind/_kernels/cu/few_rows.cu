// d = epilogue(x[m, k] @ w[n, k].T) for an 8-bit w and few rows, where the time is reading w.
//
// A block takes TILES * 16 rows of w and ROW_TILES * 8 rows of x. Its WARPS take turns along k in
// spans of 128, and load straight into the operands of the tensor cores. The order of k within a
// span is whatever makes those loads 16 bytes wide, and the same for x and w.
//
// Rows of w come in pairs, one from each half, so that one thread has a gate and its `up`.
//
// VALUE_CODE is the type in which x is multiplied, and a 16-bit one means weight-only. If X_FORMAT
// is defined, each block first quantises x from that, with HELD runs for each thread.
#include "numbers.cuh"
#include "widen.cuh"

constexpr int THREADS = 32 * WARPS, PAIRS = 8 * TILES, ROWS = 8 * ROW_TILES, SPAN = 128;
constexpr int X_BYTES = VALUE_CODE == F16 || VALUE_CODE == BF16 ? 2 : 1;
constexpr int PITCH = 2 * PAIRS + 4;  // of a row's sums in shared memory; 4 spreads them over banks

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
    int row_blocks, column_blocks, activation, prefetch_bytes;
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

// What one lane has of a span: 32 values of each of its rows, and their scales if BLOCKED.
struct Span {
    alignas(16) u32 w[TILES][2][8], x[ROW_TILES][8 * X_BYTES];
    float scale_w[TILES][2], scale_x[ROW_TILES][2];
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
DEVICE void quantize_x(const Parameters& p, u8* values, float* scales, u32* largest) {
    const int spans = (p.k + SPAN - 1) / SPAN;
    Held<X_FORMAT> held[HELD] = {};
    const auto for_runs = [&](auto work) {
        UNROLL for (int i = 0; i < HELD; ++i) {
            const u32 run = threadIdx.x + i * THREADS, row = run / 16 / spans;
            const int column = (run - row * spans * 16) * RUN;
            const i64 source = (row >> p.x_shift) * p.stride[SCALE_X][1] + column / SPAN * p.stride[SCALE_X][2];
            float x[RUN];
            held[i].forget();
            held[i].read(x);
            work(held[i], x, row < p.m && column < p.k, row, column, source);
        }
    };
    for_runs([&](auto& run, auto&, bool exists, int row, int column, i64) {
        const auto* first = (const X_FORMAT::Stored*)p.x + row * p.stride[X][1] + column;
        if (exists) run = *(const Held<X_FORMAT>*)first;
    });
    if (!p.scale_x) {
        for_runs([&](auto&, auto& x, bool exists, int, int column, i64 source) {
            const u32 of_span = lanes_max(measure(x), 16);
            if (exists && column % SPAN == 0) atomicMax(largest + source, of_span);
        });
        __syncthreads();
    }
    for_runs([&](auto&, auto& x, bool exists, int row, int column, i64 source) {
        if (!exists) return;
        const float scale = p.scale_x ? read_at(p.scale_x, SCALE_X_CODE, source) : scale_for(largest[source]);
        if (column % SPAN == 0) scales[row * spans + column / SPAN] = scale;
        *(Values<RUN>*)(values + row * p.k + column) = quantized(x, scale, 1.0f / scale);
    });
    __syncthreads();
}
#endif

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) few_rows(const Parameters p) {
    const int warp = threadIdx.x / 32, group = threadIdx.x % 32 / 4, member = threadIdx.x % 4;
    const u32 line = blockIdx.x / p.row_blocks, batch = line / p.column_blocks;
    const int top = (blockIdx.x - line * p.row_blocks) * ROWS;
    const int first_pair = (line - batch * p.column_blocks) * PAIRS, pairs = (p.n + 1) / 2;
    const int spans = (p.k + SPAN - 1) / SPAN;
    // Rows past the end repeat the last one, and their sums are dropped.
    const auto row_of_x = [&](int row) { return min(top + row, p.m - 1); };
    const auto row_of_w = [&](int pair, int half) { return min(first_pair + pair + half * pairs, p.n - 1); };
    const auto index = [&](Array array, int i, int j) {
        return batch * p.stride[array][0] + i * p.stride[array][1] + j * p.stride[array][2];
    };
    const auto scale_of_w = [&](int row, int span) {
        return read_at(p.scale_w, SCALE_W_CODE, index(SCALE_W, row >> p.w_shift, span));
    };

    for (int i = threadIdx.x % 32 * WARPS + warp; i < 2 * PAIRS && p.prefetch_bytes; i += THREADS) {
        prefetch(p.w + index(W, row_of_w(i / 2, i % 2), 0), p.prefetch_bytes);
    }
    // The epilogue would otherwise wait for memory, with nothing else left to do.
    if (threadIdx.x < 2 * PAIRS) {
        const int column = row_of_w(threadIdx.x / 2, threadIdx.x % 2);
        const auto fetch = [&](const void* array, Array which, i64 at) {
            with_format(p.code[which], [&](auto format) {
                asm volatile("prefetch.global.L2 [%0];" ::"l"((const typename decltype(format)::Stored*)array + at));
            });
        };
        fetch(p.scale_w, SCALE_W, index(SCALE_W, column >> p.w_shift, 0));
        fetch(p.bias, BIAS, index(BIAS, top, column));
    }
#ifdef X_FORMAT
    __shared__ float scales[HELD * THREADS / 16];
    __shared__ u32 largest[HELD * THREADS / 16];
    for (int i = threadIdx.x; i < HELD * THREADS / 16; i += THREADS) largest[i] = 0;
    __syncthreads();
    const auto start_of_x = [&](int row) { return (const u8*)shared + row * p.k; };
    const auto scale_of_x = [&](int row, int span) { return scales[row * spans + span]; };
#else
    const auto start_of_x = [&](int row) { return p.x + index(X, row, 0) * X_BYTES; };
    const auto scale_of_x = [&](int row, int span) {
        return read_at(p.scale_x, SCALE_X_CODE, index(SCALE_X, row >> p.x_shift, span));
    };
#endif

    const u8 *own_w[2 * TILES], *own_x[ROW_TILES];
    UNROLL for (int t = 0; t < 2 * TILES; ++t) {
        own_w[t] = p.w + index(W, row_of_w(t / 2 * 8 + group, t % 2), 0);
        asm volatile("" : "+l"(own_w[t]));  // or else it is worked out again for each span
    }
    UNROLL for (int r = 0; r < ROW_TILES; ++r) own_x[r] = start_of_x(row_of_x(r * 8 + group));

    wait_for_earlier_kernels();
    let_next_kernel_start();
#ifdef X_FORMAT
    quantize_x(p, (u8*)shared, scales, largest);
#endif

    const auto load = [&](Span& s, int span) {
        UNROLL for (int part = 0; part < 2; ++part) {
            const u32 column = span * SPAN + part * 64 + member * 16;
            UNROLL for (int t = 0; t < 2 * TILES; ++t) {
                load_weights(s.w[t / 2][t % 2] + 4 * part, own_w[t] + column, column < p.k);
            }
            UNROLL for (int r = 0; r < ROW_TILES; ++r) UNROLL for (int i = 0; i < X_BYTES; ++i) {
                const uint4* from = (const uint4*)(own_x[r] + column * X_BYTES);
                ((uint4*)s.x[r])[part * X_BYTES + i] = column < p.k ? from[i] : uint4{};
            }
        }
        if (!BLOCKED) return;
        span = min(span, spans - 1);
        UNROLL for (int i = 0; i < 2; ++i) {
            UNROLL for (int t = 0; t < TILES; ++t) s.scale_w[t][i] = scale_of_w(row_of_w(t * 8 + group, i), span);
            UNROLL for (int r = 0; r < ROW_TILES; ++r) s.scale_x[r][i] = scale_of_x(row_of_x(r * 8 + 2 * member + i), span);
        }
    };
    // Element i of a tile's sums has half i / 2 of w, and row 2 * member + i % 2 of x.
    const auto for_sums = [](auto work) {
        UNROLL for (int t = 0; t < TILES; ++t) UNROLL for (int r = 0; r < ROW_TILES; ++r) {
            UNROLL for (int i = 0; i < 4; ++i) work(t, r, i);
        }
    };
#if BLOCKED
    typedef float Total;
#else
    typedef Sum Total;
#endif
    Total totals[TILES][ROW_TILES][4] = {};
    const auto add = [&](const Span& s) {
#if BLOCKED
        Sums sums = {};
        add_products(sums, s);
        for_sums([&](int t, int r, int i) {
            totals[t][r][i] += sums[t][r][i] * (s.scale_w[t][i / 2] * s.scale_x[r][i % 2]);
        });
#else
        add_products(totals, s);
#endif
    };
    // DEPTH spans are on their way at any time.
    Span ahead[DEPTH];
    UNROLL for (int i = 0; i < DEPTH; ++i) load(ahead[i], warp + i * WARPS);
    for (int span = warp; span < spans; span += DEPTH * WARPS) {
        UNROLL for (int i = 0; i < DEPTH; ++i) {
            if (span + i * WARPS < spans) add(ahead[i]);
            load(ahead[i], span + (i + DEPTH) * WARPS);
        }
    }

    __syncthreads();  // x may be where the sums go
    const int rows = min(ROWS, p.m - top);
    Total* parts = (Total*)shared;  // [warp][row][half][pair]
    for_sums([&](int t, int r, int i) {
        const int row = r * 8 + 2 * member + i % 2;
        if (row < rows) parts[(warp * rows + row) * PITCH + i / 2 * PAIRS + t * 8 + group] = totals[t][r][i];
    });
    __syncthreads();

    // Each thread takes one sum. A gate and its `up` are in neighbouring lanes.
    for (int item = threadIdx.x; item - threadIdx.x % 32 < rows * 2 * PAIRS; item += THREADS) {
        const int own = min(item / (2 * PAIRS), rows - 1), pair = item / 2 % PAIRS, half = item % 2;
        const int row = top + own, column = row_of_w(pair, half);
        const auto term = [&](const void* array, Array which) {
            return read_at(array, p.code[which], index(which, row, column));
        };
        float x = BLOCKED ? p.alpha : p.alpha * scale_of_x(row, 0) * scale_of_w(column, 0);
        Total total = 0;
        UNROLL for (int w = 0; w < WARPS; ++w) total += parts[(w * rows + own) * PITCH + half * PAIRS + pair];
        x *= total;
        if (p.addend && p.beta != 0) x += p.beta * (p.scale_c ? *p.scale_c : 1.0f) * term(p.addend, ADDEND);
        if (p.bias) x += term(p.bias, BIAS);
        const float up = __shfl_xor_sync(~0u, x, 1);
        x = activated(x, p.activation);
        const bool gated = p.activation == SWIGLU;
        if (gated) x *= up;
        if (item >= rows * 2 * PAIRS || first_pair + pair >= (half ? gated ? 0 : p.n - pairs : pairs)) continue;
        if (p.residual) x += term(p.residual, RESIDUAL);
        if (p.amax) raise_to(p.amax, magnitude(x));
        if (p.scale_d) x *= *p.scale_d;
        with_format(p.code[TARGET], [&](auto format) {
            ((typename decltype(format)::Stored*)p.target)[index(TARGET, row, column)] = format.write(x);
        });
    }
}
