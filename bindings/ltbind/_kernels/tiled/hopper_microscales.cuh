// How a weight's microscales reach the consumers of hopper.cu.
//
// They go through a ring of their own, a leg of four steps at a time. Copying each step's few bytes
// for each place would cost a product up to a seventh of its time.

constexpr int LEG_STEPS = MMA_MEMBERS, MICRO_STAGES = 2;
constexpr int STEP_BLOCKS = STEP / MICRO_WIDTH;

typedef StagedMicroscales<LEG_STEPS * STEP> StagedLeg;
typedef Ring<MICRO_STAGES> MicroRing;

// It follows `Shared`, if there are microscales.
struct MicroShared {
    StagedLeg stages[MICRO_STAGES][PLACES];
    u64 barriers[MICRO_STAGES][2];
};

DEVICE MicroShared& micro_shared() { return *(MicroShared*)(shared + 1); }
DEVICE MicroRing start_of_micro_ring() { return {shared_address(micro_shared().barriers)}; }

// A block's part of k may start within a leg.
DEVICE bool starts_leg(const Steps& steps, int step) {
    return MICROSCALED && (step % LEG_STEPS == 0 || step == steps.first);
}

// A feeding thread's share: those of one place in every 128.
DEVICE void feed_leg(const Parameters& p, const Job& job, int step, MicroRing& ring) {
    ring.wait_until_emptied();
    UNROLL
    for (int first = 0; first < PLACES; first += WARPGROUP_THREADS) {
        const int place = first + threadIdx.x % WARPGROUP_THREADS;
        if (place >= PLACES) break;
        StagedLeg& staged = micro_shared().stages[ring.stage][place];
        staged.start_copy(job.microscales(p, place), p.micro_layout.blocks, step / LEG_STEPS);
    }
    barrier_arrive_after_copies(ring.filled());
    ring.advance();
}

// A leg's microscales for a lane's places, converted. The four lanes that have these places each
// hold those of one step.
template <int WIDE_CODE>
class HeldLeg {
    u32 own[TILES][STEP_BLOCKS];

public:
    bool is_small = false;

    // Takes the next from the ring. The lane's first place is `place`.
    DEVICE void take(MicroRing& ring, const PlaceScales& scales, int place) {
        MicroscaleSizes sizes;
        ring.wait_until_filled();
        UNROLL
        for (int tile = 0; tile < TILES; ++tile) {
            const StagedLeg* staged = micro_shared().stages[ring.stage] + place;
            UNROLL
            for (int i = 0; i < STEP_BLOCKS; ++i) {
                own[tile][i] = scales.microscales<WIDE_CODE>(staged + tile * PRODUCT_ROWS, tile,
                                                             mma_member() * STEP_BLOCKS + i);
                sizes.note(own[tile][i]);
            }
        }
        is_small = sizes.are_small();
        barrier_arrive(ring.emptied());
        ring.advance();
    }

    // Those of the block with this value of a step's k. The whole warp must call it.
    DEVICE u32 at(int tile, int step, int k) const {
        if constexpr (!MICROSCALED) return 0;
        return __shfl_sync(ALL_LANES, own[tile][k / MICRO_WIDTH], (u32)step % LEG_STEPS, LEG_STEPS);
    }
};
