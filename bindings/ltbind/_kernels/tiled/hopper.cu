// The tiled kernel's wgmma form, for capability 9.0. tile.cuh has the macros and the parameters.
//
// One warpgroup feeds a ring of stages, and runs ahead into the next job. Each of the others
// multiplies one panel, 64 places at a time. With SPLIT, the blocks of a cluster each take a part
// of k, and a cluster has one job only.
#include "_kernels/include/clusters.cuh"
#include "_kernels/include/warpgroup.cuh"
#include "_kernels/tiled/results.cuh"
#include "_kernels/tiled/schedule.cuh"

constexpr int CONSUMERS = PLACES / PANEL;  // warpgroups
constexpr int CONSUMER_THREADS = CONSUMERS * WARPGROUP_THREADS;
constexpr int THREADS = CONSUMER_THREADS + WARPGROUP_THREADS;
constexpr int SUMS = ROWS / 2;  // of a lane, in one tile

// A stage has x as boxes whose rows have 128 bytes, which is what the widest swizzle spans.
constexpr int X_ROW_BYTES = 128;
constexpr int X_BOXES = STEP * X_BYTES / X_ROW_BYTES;

// Hopper adds FP8 products with about 14 bits, so each step's sums are added up in float32.
constexpr bool ADDS_STEPS = BLOCKED || !(WEIGHT_ONLY || X_CODE == I8);

// The copy engine cannot gather rows, would load those of the next group too, and takes no scales.
constexpr bool THREADS_COPY = GROUPED || SCALE_X_CODE != NONE;

// Where registers are short, the feeding warpgroup gives most of its own to the others.
constexpr int EVEN_REGISTERS = (1 << 16) / (RESIDENT * THREADS) / 8 * 8;
constexpr bool SHIFTS_REGISTERS = EVEN_REGISTERS < 232;
constexpr int FEEDER_REGISTERS = GROUPED && ROWS > 128 ? 56 : 40;
constexpr int CONSUMER_REGISTERS =
    !SHIFTS_REGISTERS ? 255
                      : EVEN_REGISTERS + (EVEN_REGISTERS - FEEDER_REGISTERS) / CONSUMERS / 8 * 8;

// The rows of a panel that are transposed at once.
constexpr int STAGED_ROWS = TILES == 1 && ROWS > 16 ? 32 : 16;

static_assert(PANEL == TILES * PRODUCT_ROWS && PLACES <= 256 && ROWS <= 256);
static_assert(STEP == 128 || (STEP == 64 && WEIGHT_ONLY));
static_assert(SPLIT >= 1 && SPLIT <= MOST_CLUSTER_BLOCKS && !(GROUPED && SPLIT > 1));

struct Stage {
    alignas(BOX_ALIGNMENT) u8 w[PLACES][W_ROW_BYTES];
    alignas(BOX_ALIGNMENT) u8 x[X_BOXES][ROWS][X_ROW_BYTES];
};

struct Shared {
    union {
        Stage stages[STAGES];
        StagedRow parts[CONSUMERS][SPLIT > 1 ? ROWS : 1];  // once the ring has ended
    };
    StagedRow staged[CONSUMERS][SPLIT > 1 ? 1 : STAGED_ROWS];
    float row_scales[STAGES][SCALE_X_CODE == NONE ? 2 : ROWS];
    u64 barriers[STAGES][2];
};
extern __shared__ Shared shared[];

typedef Ring<STAGES> StageRing;

DEVICE StageRing start_of_ring() { return {shared_address(shared->barriers)}; }
DEVICE u32 own_part() { return blockIdx.x % SPLIT; }

// This block's part of a job's steps. The planner leaves each part at least one.
struct Steps {
    int first, end;

    DEVICE Steps(const Job& job)
        : first(job.steps * own_part() / SPLIT), end(job.steps * (own_part() + 1) / SPLIT) {}
};

#include "_kernels/tiled/hopper_microscales.cuh"

static_assert(sizeof(Shared) + (MICROSCALED ? sizeof(MicroShared) : 0) == SHARED_BYTES);

#include "_kernels/tiled/hopper_feeding.cuh"
#include "_kernels/tiled/hopper_products.cuh"

// A warpgroup's panel goes through its own shared memory, a few rows at a time.
DEVICE void finish_panel(const Parameters& p, const Job& job, const Totals& totals, int panel) {
    constexpr int APART = WARPGROUP_THREADS / PANEL_RUNS;  // the rows of one thread
    constexpr int OWN_ROWS = (STAGED_ROWS + APART - 1) / APART;
    const int thread = threadIdx.x % WARPGROUP_THREADS, barrier = 1 + panel;
    const Finisher finisher(p, job, panel, thread);
    StagedRow* rows = shared->staged[panel];
    ROLLED
    for (int top = 0; top < job.rows(); top += STAGED_ROWS) {
        UNROLL
        for (int known_top = 0; known_top < ROWS; known_top += STAGED_ROWS) {
            if (known_top != top) continue;  // registers have no index at run time
            const int last = min(known_top + STAGED_ROWS, ROWS) / 2;
            stage_sums(rows, totals, known_top / 2, last, place_in_panel(), PRODUCT_ROWS);
        }
        sync_threads(barrier, WARPGROUP_THREADS);
        RunSums sums[OWN_ROWS];
        UNROLL
        for (int i = 0; i < OWN_ROWS; ++i) {
            const int row = (thread / PANEL_RUNS + i * APART) % STAGED_ROWS;
            sums[i] = finisher.sums_in(rows[row], [](int, const float4* at) { return *at; });
        }
        sync_threads(barrier, WARPGROUP_THREADS);
        UNROLL
        for (int i = 0; i < OWN_ROWS; ++i) {
            const int row = thread / PANEL_RUNS + i * APART;
            const bool exists = row < STAGED_ROWS && top + row < job.rows();
            if (exists && finisher.has_columns()) finisher.finish(top + row, sums[i]);
        }
    }
}

// Each block of the cluster stages all its sums, and finishes some rows from all blocks' sums.
DEVICE void finish_split_panel(const Parameters& p, const Job& job, const Totals& totals,
                               int panel) {
    constexpr int ALL_CONSUMERS = 1 + CONSUMERS;  // the barrier
    StagedRow* rows = shared->parts[panel];
    sync_threads(ALL_CONSUMERS, CONSUMER_THREADS);
    stage_sums(rows, totals, 0, SUMS, place_in_panel(), PRODUCT_ROWS);
    cluster_arrive();
    cluster_wait();
    const int thread = own_part() * WARPGROUP_THREADS + threadIdx.x % WARPGROUP_THREADS;
    finish_staged_panel<SPLIT * WARPGROUP_THREADS>(
        p, job, panel, rows, thread, [](int part, const float4* at) {
            return load_from_cluster(address_in_block(shared_address(at), part));
        });
    __syncwarp();
    cluster_arrive();  // shared memory must outlast its readers
    cluster_wait();
}

DEVICE void consume(const Parameters& p, int panel) {
    StageRing ring = start_of_ring();
    MicroRing micro_ring = start_of_micro_ring();
    Schedule<SPLIT> schedule(p);
    Job job;
    while (schedule.next(p, job)) {
        Totals totals;
        multiply_panel(p, job, ring, micro_ring, panel, totals);
        if constexpr (SPLIT > 1) {
            finish_split_panel(p, job, totals, panel);
        } else {
            finish_panel(p, job, totals, panel);
        }
    }
}

#if SPLIT > 1
#define CLUSTER __cluster_dims__(SPLIT, 1, 1)
#else
#define CLUSTER
#endif

extern "C" __global__ void CLUSTER __launch_bounds__(THREADS, RESIDENT)
    tiled_hopper(const __grid_constant__ Parameters p) {
    // The shuffle tells the compiler that a whole warp has this value.
    const int warpgroup = __shfl_sync(ALL_LANES, threadIdx.x / WARPGROUP_THREADS, 0);
    if (threadIdx.x < STAGES) {
        constexpr int FEEDERS = 1 + (THREADS_COPY ? WARPGROUP_THREADS : 0);
        start_of_ring().init_stage(threadIdx.x, FEEDERS, CONSUMER_THREADS);
    }
    if (MICROSCALED && threadIdx.x < MICRO_STAGES) {
        start_of_micro_ring().init_stage(threadIdx.x, WARPGROUP_THREADS, CONSUMER_THREADS);
    }
    if (own_warp() == THREADS / WARP_SIZE - 1) prefetch_first_job(p);
    __syncthreads();
    wait_for_earlier_kernels();
    if constexpr (LETS_NEXT_START) let_next_kernel_start();

    if (warpgroup == CONSUMERS) {
        if constexpr (SHIFTS_REGISTERS) {
            asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" : : "n"(FEEDER_REGISTERS));
        }
        feed(p);
    } else {
        if constexpr (SHIFTS_REGISTERS) {
            asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" : : "n"(CONSUMER_REGISTERS));
        }
        consume(p, warpgroup);
    }
}
