// target = epilogue(x[m, k] @ w[n, k].T) for a narrow w and few rows, where the time is reading w.
//
// A job is some rows of w by some rows of x, and a block takes one job after another. Its warps
// take turns along k, a span at a time. Each copies its next spans into shared memory of its own,
// so warps meet only at a job's end.
//
// Rows of w come in pairs, one from each half, so that a gate and its `up` end in neighbouring
// lanes. job.cuh has the macros and the parameters.
#include "_kernels/few_rows/spans.cuh"

// An element of at most 4 bytes that is loaded at a job's start, and converted at its end. A load
// there would queue behind all the copies.
class Preloaded {
    u32 bits = 0;

public:
    DEVICE Preloaded(const void* array, int code, i64 index) {
        const u8* at = address_of(array, code, index);
        const int size = address_of(at, code, 1) - at;
        if (code == NONE) return;
        if (size == 4) {
            bits = *(const u32*)at;
        } else {
            bits = size == 2 ? *(const u16*)at : *at;
        }
    }

    DEVICE float read(int code) const {
        float x = 1;
        with_format(code, [&](auto format) {
            typename decltype(format)::Stored stored = {};
            if constexpr (sizeof(stored) <= sizeof(bits)) memcpy(&stored, &bits, sizeof(stored));
            x = format.read(stored);
        });
        return x;
    }
};

// What a thread has loaded for the epilogue, in which it stays with one place of w. If BLOCKED, the
// scales are in the totals already.
struct Loaded {
    float scale_w, bias;  // of its place
    float scale_x;        // of the row that has its lane's number
};

// Afterwards all threads see all warps' totals.
DEVICE void share_totals(const Totals& totals, int rows) {
    __syncthreads();
    for_each_sum([&](SumPlace at) {
        if (at.row >= rows) return;
        (Total&)shared->totals[own_warp()][at.row][at.place] = totals[at.tile][at.row_tile][at.i];
    });
    __syncthreads();
}

DEVICE Total add_up_warps(int row, int place) {
    Total total = 0;
    UNROLL
    for (int warp = 0; warp < WARPS; ++warp) {
        total += (Total&)shared->totals[warp][row][place];
    }
    return total;
}

// Whether the target has a column for this place. If gated, the second half of w has none.
DEVICE bool has_column(const Parameters& p, const Job& job, int place) {
    const int in_second_half = is_gated(p.epilogue) ? 0 : p.n - count_pairs(p);
    const int in_own_half = place % 2 == 0 ? count_pairs(p) : in_second_half;
    return job.first_pair + place / 2 < in_own_half;
}

// Adds up the warps' totals, applies the epilogue, and writes the job's part of the target.
DEVICE void finish_job(const Parameters& p, const Job& job, const Totals& totals, Loaded loaded) {
    const Epilogue& epilogue = p.epilogue;
    const int rows = min(ROWS, job.end - job.top), items = rows * PLACES;
    share_totals(totals, rows);

    // A warp stays whole, for its shuffles, as long as its first lane has an item.
    constexpr int FINISHERS = THREADS / PLACES * PLACES;  // which each stay with one place
    ROLLED
    for (int item = threadIdx.x; item - (int)threadIdx.x % WARP_SIZE < items; item += FINISHERS) {
        const int own_row = min(item / PLACES, rows - 1), place = threadIdx.x % PLACES;
        const int row = job.top + own_row, column = job.row_of_w(p, place);
        const auto with_term = [&](Term term, auto use) {
            if (term == TERM_BIAS) {
                use(0, loaded.bias);
            } else {
                const i64 index = job.index(p.term_strides[term], row, column);
                use(0, read_at(epilogue.term[term], epilogue.code[term], index));
            }
        };

        const float scale_x = BLOCKED ? 1 : __shfl_sync(ALL_LANES, loaded.scale_x, own_row);
        const float scale_w = BLOCKED ? 1 : loaded.scale_w;
        const Total total = add_up_warps(own_row, place);
        float x[1];
        scale_sums(x, (float)epilogue.alpha, single(scale_x), single(scale_w), single(total));
        add_terms_before_activation(epilogue, x, with_term);

        const float up = __shfl_xor_sync(ALL_LANES, x[0], 1);
        if (epilogue.activation != IDENTITY) {
            x[0] = activated(x[0], epilogue.activation) * (is_gated(epilogue) ? up : 1);
        }
        if (item >= items || threadIdx.x >= FINISHERS || !has_column(p, job, place)) continue;

        conclude(epilogue, x, with_term, [&](u32* amax) { raise_to(amax, magnitude(x[0])); });
        typedef FormatOf<TARGET_CODE> Target;
        ((Target::Stored*)p.target)[job.index(p.target_strides, row, column)] = Target::write(x[0]);
    }
}

// The start of each row of w comes into the cache while the kernel before ends.
DEVICE void prefetch_first_job(const Parameters& p, int warp) {
    const Job job(p, blockIdx.x);
    const int first = own_lane() * WARPS + warp;  // which spreads the places over the warps
    for (int place = first; place < PLACES && p.prefetch_bytes; place += THREADS) {
        prefetch(job.start_of_w(p, place), p.prefetch_bytes);
        if constexpr (MICROSCALED) {
            prefetch_microscales(job.microscales(p, place), p.prefetch_bytes * W_PACKING);
        }
    }
}

// Starts the copies into all of a warp's stages, and has x ready if the block quantises it.
template <int HELD_RUNS>
DEVICE void start_up(const Parameters& p, Fetcher& fetcher, Stage* stages) {
    const auto fill_stages = [&] {
        ROLLED
        for (int i = 0; i < STAGES; ++i) {
            fetcher.fetch(p, stages[i]);
        }
    };
    if constexpr (HELD_RUNS > 0) {
        quantize_x<FormatOf<X_CODE>, HELD_RUNS>(p, fill_stages);
    } else {
        fill_stages();
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
    few_rows(const __grid_constant__ Parameters p) {
    const int warp = own_warp();
    if constexpr (GROUPED) wait_for_earlier_kernels();  // which write the table
    prefetch_first_job(p, warp);
    Fetcher fetcher;
    fetcher.begin(p, blockIdx.x);
    if constexpr (QUANTIZES) clear_own_largest();
    wait_for_earlier_kernels();
    let_next_kernel_start();

    Stage* stages = shared->stages[warp];
    start_up<HELD>(p, fetcher, stages);

    // The scales that are applied to the totals, and come from global memory.
    constexpr int LATE_W_CODE = BLOCKED ? NONE : SCALE_W_CODE;
    constexpr int LATE_X_CODE = BLOCKED || QUANTIZES ? NONE : SCALE_X_CODE;
    const int bias_code = p.epilogue.code[TERM_BIAS];
    int stage = 0;
    for (u32 number = blockIdx.x; number < count_jobs(p); number += gridDim.x) {
        const Job job(p, number);
        const int place = threadIdx.x % PLACES, lane = own_lane();
        const Preloaded scale_w(p.scale_w, LATE_W_CODE, job.first_scale_of_w(p, place));
        const i64 bias_index = job.index(p.term_strides[TERM_BIAS], 0, job.row_of_w(p, place));
        const Preloaded bias(p.epilogue.term[TERM_BIAS], bias_code, bias_index);
        const Preloaded scale_x(p.scale_x, LATE_X_CODE, job.first_scale_of_x(p, lane));
        const Leads leads(p, job);

        Totals totals = {};
        ROLLED
        for (int span = warp; span * SPAN < p.k; span += WARPS) {
            fetcher.wait_for_oldest();
            const Span values = read_span(p, stages[stage], span, leads);
            __syncwarp();
            fetcher.fetch(p, stages[stage]);
            stage = stage + 1 < STAGES ? stage + 1 : 0;
            add_span(totals, values);
        }

        Loaded loaded;
        loaded.scale_x = QUANTIZES ? own_scale(p, lane, 0) : scale_x.read(LATE_X_CODE);
        loaded.scale_w = scale_w.read(LATE_W_CODE) * MICRO_GAIN;
        loaded.bias = bias.read(bias_code);
        finish_job(p, job, totals, loaded);
    }
}
