// The warpgroup of hopper.cu that fills the ring.

// One box has all places of w, unless they alternate between the gates and their `up`.
constexpr int W_BOX_ROWS = GATED ? PANEL_COLUMNS : PLACES;

constexpr int PREFETCHED_STEPS = 2;  // more only delay the first loads

// A map has one batch if all share it.
DEVICE int map_batch(const MatrixStrides& strides, int batch) { return strides.batch ? batch : 0; }

// While the kernel before ends, w comes into the cache. The groups are not known until it has.
DEVICE void prefetch_first_job(const Parameters& p) {
    if (own_lane() == 0) prefetch(p.w_map);
    if constexpr (!GROUPED) {
        if (own_lane() == 0) prefetch(p.x_map);
        Job job;
        if (!Schedule<SPLIT>(p).next(p, job)) return;
        const Steps steps(job);
        for (int place = own_lane(); MICROSCALED && place < PLACES; place += WARP_SIZE) {
            prefetch_byte(job.microscales(p, place) + steps.first * STEP_BLOCKS);
        }
        const int step = steps.first + own_lane();
        if (own_lane() >= PREFETCHED_STEPS || step >= steps.end) return;
        UNROLL
        for (int place = 0; place < PLACES; place += W_BOX_ROWS) {
            const int batch = map_batch(p.w_strides, job.batch);
            prefetch_box(p.w_map, step * W_ROW_BYTES, job.row_of_w(p, place), batch);
        }
    }
}

// One thread starts the copy engine's part of a step.
DEVICE void load_boxes(const Parameters& p, const Job& job, int step, const StageRing& ring) {
    Stage& stage = shared->stages[ring.stage];
    barrier_expect(ring.filled(), sizeof(stage.w) + (GROUPED ? 0 : sizeof(stage.x)));
    UNROLL
    for (int place = 0; place < PLACES; place += W_BOX_ROWS) {
        load_box(shared_address(stage.w[place]), ring.filled(), p.w_map, step * W_ROW_BYTES,
                 job.row_of_w(p, place), map_batch(p.w_strides, job.batch));
    }
    if constexpr (!GROUPED) {
        UNROLL
        for (int box = 0; box < X_BOXES; ++box) {
            load_box(shared_address(stage.x[box]), ring.filled(), p.x_map,
                     step * STEP + box * X_ROW_BYTES / X_BYTES, job.top,
                     map_batch(p.x_strides, job.batch));
        }
    }
}

// The tensor cores read what these copies bring once the stage's barrier has counted them. A proxy
// fence in each step would wait for the consumers' stores too, and CUTLASS's kernels have none.
//
// A thread's share of a grouped product's x: the same piece of every sixteenth row. Rows beyond the
// group are not copied, and the sums of what lies there are dropped.
class RowCopies {
    static constexpr int PIECES = X_ROW_BYTES / PIECE_BYTES;
    static constexpr int APART = WARPGROUP_THREADS / PIECES;
    static constexpr int ABSENT = -1;

    int rows_of_x[ROWS / APART];

    static DEVICE int first_row() { return threadIdx.x % WARPGROUP_THREADS / PIECES; }

public:
    DEVICE RowCopies(const Parameters& p, const Job& job) {
        if constexpr (!GROUPED) return;
        UNROLL
        for (int i = 0; i < ROWS / APART; ++i) {
            const int row = first_row() + i * APART;
            rows_of_x[i] = row < job.rows() ? job.row_of_x(p, row) : ABSENT;
        }
    }

    // With the swizzle that the copy engine would apply.
    DEVICE void start(const Parameters& p, int step, Stage& stage) const {
        const int piece = threadIdx.x % PIECES;
        const u32 pitch = p.x_strides.row * X_BYTES;
        UNROLL
        for (int box = 0; box < X_BOXES; ++box) {
            const int byte = (step * X_BOXES + box) * X_ROW_BYTES + piece * PIECE_BYTES;
            const bool is_within = byte < p.k * X_BYTES;
            const u8* from = (const u8*)p.x + (is_within ? byte : 0);
            u8* to = &stage.x[box][first_row()][(piece ^ first_row() % 8) * PIECE_BYTES];
            UNROLL
            for (int i = 0; i < ROWS / APART; ++i) {
                if (rows_of_x[i] == ABSENT) continue;
                stream_piece_or_zero(shared_address(to) + i * APART * X_ROW_BYTES,
                                     from + (u64)(u32)rows_of_x[i] * pitch, is_within);
            }
        }
    }
};

DEVICE void feed(const Parameters& p) {
    constexpr int SCALED_ROWS = (ROWS + WARPGROUP_THREADS - 1) / WARPGROUP_THREADS;  // of a thread
    const int thread = threadIdx.x % WARPGROUP_THREADS;
    const bool is_first_warp = __shfl_sync(ALL_LANES, thread, 0) == 0;
    const bool fills_stages = THREADS_COPY || is_first_warp;
    if (!fills_stages && !MICROSCALED) return;
    StageRing ring = start_of_ring();
    MicroRing micro_ring = start_of_micro_ring();
    Schedule<SPLIT> schedule(p);
    Job job;
    while (schedule.next(p, job)) {
        const Steps steps(job);
        const RowCopies row_copies(p, job);
        int scaled_rows[SCALED_ROWS];
        UNROLL
        for (int i = 0; i < SCALED_ROWS && SCALE_X_CODE != NONE; ++i) {
            scaled_rows[i] = job.row_of_x(p, min(thread + i * WARPGROUP_THREADS, job.rows() - 1));
        }
        ROLLED
        for (int step = steps.first; step < steps.end; ++step, ring.advance()) {
            if (starts_leg(steps, step)) feed_leg(p, job, step, micro_ring);
            if (!fills_stages) continue;
            ring.wait_until_emptied();
            if (is_first_warp && elected()) load_boxes(p, job, step, ring);
            if constexpr (GROUPED) row_copies.start(p, step, shared->stages[ring.stage]);
            // Scales that hold for all of k come with the last step.
            if (SCALE_X_CODE != NONE && (BLOCKED || step + 1 == steps.end)) {
                UNROLL
                for (int i = 0; i < SCALED_ROWS; ++i) {
                    const int row = thread + i * WARPGROUP_THREADS;
                    if (row >= ROWS) continue;
                    float* to = &shared->row_scales[ring.stage][row];
                    copy_row_scale(p, job, scaled_rows[i], BLOCKED ? step : 0, to);
                }
            }
            if constexpr (THREADS_COPY) barrier_arrive_after_copies(ring.filled());
        }
    }
    if constexpr (THREADS_COPY || MICROSCALED) {
        commit_copies();
        wait_for_copies<0>();
    }
}
