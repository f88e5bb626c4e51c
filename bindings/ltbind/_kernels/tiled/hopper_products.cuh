// How a warpgroup of hopper.cu multiplies its panel.

typedef float Totals[TILES][SUMS];
constexpr int WIDE_CODE = WEIGHT_ONLY ? X_CODE : F16;
typedef Widener<WIDE_CODE> RowWidener;

constexpr int WIDE_PRODUCT_K = 16, PRODUCTS_OF_HALF = STEP / 2 / WIDE_PRODUCT_K;  // of a step

// The first place of the warp's first tile.
DEVICE int place_in_panel() { return own_warp() % 4 * MMA_A_ROWS; }

// The operands that follow the sums. `keeps` says whether the product adds to them.
#define INT8_TILES(w, x, keeps, ...) "%" #w ", %" #x ", %" #keeps
#define FP8_TILES(w, x, keeps, ...) "%" #w ", %" #x ", %" #keeps ", 1, 1"
#define REGISTERS_AND_TILE(w0, w1, w2, w3, x, keeps, ...) \
    "{%" #w0 ", %" #w1 ", %" #w2 ", %" #w3 "}, %" #x ", %" #keeps ", 1, 1, 0"

// For 32 values of k, with both operands in shared memory.
template <int KEEPS, class Value>
DEVICE void start_product(Value (&sums)[SUMS], u64 w, u64 x) {
#define START(types, constraint, form) \
    WARPGROUP_PRODUCT(ROWS, types, constraint, form, "l"(w), "l"(x), "n"(KEEPS))
    if constexpr (W_CODE == I8) {
        START("k32.s32.s8.s8", "+r", INT8_TILES);
    } else if constexpr (W_CODE == E4M3 && X_CODE == E4M3) {
        START("k32.f32.e4m3.e4m3", "+f", FP8_TILES);
    } else if constexpr (W_CODE == E4M3) {
        START("k32.f32.e4m3.e5m2", "+f", FP8_TILES);
    } else if constexpr (X_CODE == E4M3) {
        START("k32.f32.e5m2.e4m3", "+f", FP8_TILES);
    } else {
        START("k32.f32.e5m2.e5m2", "+f", FP8_TILES);
    }
#undef START
}

// For 16 values of k, with the lane's two rows of w in registers.
template <int KEEPS, class Value>
DEVICE void start_product(Value (&sums)[SUMS], const MmaRow (&w)[2], u64 x) {
#define START(types)                                                                           \
    WARPGROUP_PRODUCT(ROWS, types, "+f", REGISTERS_AND_TILE, "r"(w[0].first), "r"(w[1].first), \
                      "r"(w[0].second), "r"(w[1].second), "l"(x), "n"(KEEPS))
    if constexpr (X_CODE == BF16) {
        START("k16.f32.bf16.bf16");
    } else {
        START("k16.f32.f16.f16");
    }
#undef START
}

// The descriptor of the stage's x from this value of k on.
DEVICE u64 describe_x(u32 stage, int k) {
    const int byte = k * X_BYTES, box = byte / X_ROW_BYTES;
    const u64 first = describe_tile<X_ROW_BYTES>(stage + sizeof(Stage::w), 0);
    return first + (box * sizeof(Stage::x[0]) + byte % X_ROW_BYTES) / 16;
}

// Starts a step's products of 64 places, from `place` on. Unless ADDS_STEPS, they add to the sums.
template <class Value>
DEVICE void start_8_bit_tile(Value (&sums)[SUMS], u32 stage, int place) {
    const u64 w = describe_tile<STEP>(stage + place * STEP, 0);
    begin_products();
    start_product<!ADDS_STEPS>(sums, w, describe_x(stage, 0));
    UNROLL
    for (int k = PRODUCT_K_BYTES; k < STEP; k += PRODUCT_K_BYTES) {
        start_product<true>(sums, w + k / 16, describe_x(stage, k));
    }
    commit_products();
}

// Half a step of one of a lane's rows of w, on its way from shared memory to the tensor cores.
//
// wgmma fixes the order of k: of every 16 values, a lane supplies the two from 2 * member on, and
// the two that come 8 later.
class HalfRow {
    MmaRow stored[PRODUCTS_OF_HALF];

    // Of two words with eight values each, the lane's byte of each, as the lowest two.
    static DEVICE u32 own_bytes(MmaRow words) {
        return permuted(words.first, words.second, 0x40 + 0x11 * mma_member());
    }

public:
    // For the product i of this half. The row lies `offset` bytes after `row`, which is an address
    // with the swizzle of the first piece.
    DEVICE void load(int i, u32 row, int offset, int first_k) {
        const int byte = (first_k + i * WIDE_PRODUCT_K) / W_PACKING;
        if constexpr (!PACKED) {
            const u32 at = ((row + 2 * mma_member()) ^ byte) + offset;
            stored[i] = {load_two_shared_bytes(at), load_two_shared_bytes(at + 8)};
        } else if (i % 2 == 0) {  // a piece serves two
            const uint4 piece = load_shared_piece((row ^ byte) + offset);
            stored[i] = {piece.x, piece.y};
            stored[i + 1] = {piece.z, piece.w};
        }
    }

    // For the product i of this half.
    DEVICE MmaRow widened(int i, RowWidener& widener, const Microscale<WIDE_CODE>& scale) const {
        if constexpr (PACKED) {
            const u32 word = own_bytes(stored[i]);
            return {widener.pair(word, 0, scale), widener.pair(word, 1, scale)};
        }
        return {widener.pair(stored[i].first, 0, scale), widener.pair(stored[i].second, 0, scale)};
    }
};

// `start_8_bit_tile`, for a 16-bit x. One half of the step is widened while the half before is
// multiplied. `microscales_at` gives those of a value of the step's k.
template <class Value, class MicroscalesAt>
DEVICE void start_widened_tile(Value (&sums)[SUMS], u32 stage, int place, RowWidener (&wideners)[2],
                               MicroscalesAt microscales_at, bool are_small) {
    constexpr int SWIZZLED_LINE = 128;  // the rows that share so many bytes are swizzled alike
    const u32 swizzle = mma_group() / (SWIZZLED_LINE / W_ROW_BYTES);
    const u32 in_stage = (place + place_in_panel() + mma_group()) * W_ROW_BYTES;
    const u32 own = stage + in_stage + swizzle * PIECE_BYTES;
    // Among groups, the compiler must be told that the whole warp has this value. That spares a
    // step up to a tenth of its instructions.
    const u32 common_stage = GROUPED ? __shfl_sync(ALL_LANES, stage, 0) : stage;
    UNROLL
    for (int first_k = 0; first_k < STEP; first_k += STEP / 2) {
        HalfRow rows[2];
        UNROLL
        for (int i = 0; i < PRODUCTS_OF_HALF; ++i) {
            rows[0].load(i, own, 0, first_k);
            rows[1].load(i, own, 8 * W_ROW_BYTES, first_k);
        }
        u32 scales[PRODUCTS_OF_HALF];
        UNROLL
        for (int i = 0; i < PRODUCTS_OF_HALF; ++i) {
            const int k = i * WIDE_PRODUCT_K;
            scales[i] = k % MICRO_WIDTH == 0 ? microscales_at(first_k + k) : scales[i - 1];
        }
        MmaRow w[PRODUCTS_OF_HALF][2];
        for_known(are_small, [&](bool is_small) {
            UNROLL
            for (int i = 0; i < PRODUCTS_OF_HALF; ++i) {
                UNROLL
                for (int half = 0; half < 2; ++half) {
                    MmaRow& row = w[i][half];
                    row = rows[half].widened(i, wideners[half], {scales[i], half, is_small});
                    // Or else the compiler widens between the products, and they wait for each
                    // other.
                    asm volatile("" : "+r"(row.first), "+r"(row.second));
                }
            }
        });
        begin_products();
        UNROLL
        for (int i = 0; i < PRODUCTS_OF_HALF; ++i) {
            const int k = first_k + i * WIDE_PRODUCT_K;
            if (k == 0) {
                start_product<!ADDS_STEPS>(sums, w[i], describe_x(common_stage, k));
            } else {
                start_product<true>(sums, w[i], describe_x(common_stage, k));
            }
        }
        commit_products();
        wait_for_products<1>();
    }
}

// A warpgroup's work on one job.
class Panel {
    const Parameters& p;
    StageRing& ring;
    MicroRing& micro_ring;
    const int first_place;
    const Steps steps;
    PlaceScales place_scales;
    HeldLeg<WIDE_CODE> leg;
    RowWidener wideners[TILES][2];

    DEVICE const float* row_scales(u32 stage) const { return shared->row_scales[stage]; }

    template <class Value>
    DEVICE void start_tile(Value (&sums)[SUMS], int tile, int step) {
        const u32 stage = shared_address(shared->stages) + ring.stage * sizeof(Stage);
        const int place = first_place + tile * PRODUCT_ROWS;
        if constexpr (WEIGHT_ONLY) {
            const auto microscales_at = [&](int k) { return leg.at(tile, step, k); };
            start_widened_tile(sums, stage, place, wideners[tile], microscales_at, leg.is_small);
        } else {
            start_8_bit_tile(sums, stage, place);
        }
    }

    // For scales that hold for all of k. Those of the rows are in this stage.
    template <class Value>
    DEVICE void apply_scales(Totals& totals, const Value (&sums)[TILES][SUMS], u32 stage) const {
        UNROLL
        for (int tile = 0; tile < TILES; ++tile) {
            for_each_scale<SUMS>(place_scales, tile, row_scales(stage), [&](int i, float scale) {
                totals[tile][i] = sums[tile][i] * scale;
            });
        }
    }

    // The scales that there are registers for are made ready while the products still run.
    DEVICE void add_scaled_step(float (&totals)[SUMS], Sum (&sums)[SUMS], int tile) const {
        constexpr int OTHER_REGISTERS = WEIGHT_ONLY ? 72 : 32;
        constexpr int SPARE = CONSUMER_REGISTERS - OTHER_REGISTERS - (TILES + 1) * SUMS;
        constexpr int EARLY = SPARE * (W_SCALE_ROWS > 1 ? 2 : 1);
        const float* of_rows = row_scales(ring.stage);
        float early[SUMS];
        for_each_scale<SUMS>(place_scales, tile, of_rows, [&](int i, float scale) {
            if (i < EARLY) early[i] = scale;
        });
        wait_for_products<0>();
        pin(sums);
        for_each_scale<SUMS>(place_scales, tile, of_rows, [&](int i, float scale) {
            totals[i] += sums[i] * (i < EARLY ? early[i] : scale);
        });
    }

public:
    DEVICE Panel(const Parameters& p, const Job& job, StageRing& ring, MicroRing& micro_ring,
                 int panel)
        : p(p),
          ring(ring),
          micro_ring(micro_ring),
          first_place(panel * PANEL),
          steps(job),
          place_scales(p, job, first_place + place_in_panel(), PRODUCT_ROWS) {}

    // Each step's sums are added to the totals. Meanwhile another warpgroup has the tensor cores.
    DEVICE void add_steps(Totals& totals) {
        if constexpr (!BLOCKED) place_scales.load(p, 0);
        Sum sums[SUMS];
        ROLLED
        for (int step = steps.first; step < steps.end; ++step, ring.advance()) {
            if constexpr (BLOCKED) place_scales.load(p, step);
            ring.wait_until_filled();
            UNROLL
            for (int tile = 0; tile < TILES; ++tile) {
                pin(sums);
                start_tile(sums, tile, step);
                if constexpr (BLOCKED) {
                    add_scaled_step(totals[tile], sums, tile);
                } else {
                    wait_for_products<0>();
                    pin(sums);
                    UNROLL
                    for (int i = 0; i < SUMS; ++i)
                        totals[tile][i] += sums[i];
                }
            }
            if (!BLOCKED && step + 1 == steps.end) apply_scales(totals, totals, ring.stage);
            barrier_arrive(ring.emptied());
        }
    }

    // The tensor cores add up all of k. A stage is released once the next one's products run.
    DEVICE void add_whole(Totals& totals) {
        place_scales.load(p, 0);
        Sum sums[TILES][SUMS] = {};
        StageRing previous = ring;
        UNROLL
        for (int tile = 0; tile < TILES; ++tile)
            pin(sums[tile]);
        ROLLED
        for (int step = steps.first; step < steps.end; ++step, ring.advance()) {
            if (starts_leg(steps, step)) {
                leg.take(micro_ring, place_scales, first_place + place_in_panel() + mma_group());
            }
            ring.wait_until_filled();
            UNROLL
            for (int tile = 0; tile < TILES; ++tile) {
                start_tile(sums[tile], tile, step);
                if (tile > 0) continue;
                wait_for_products<1>();
                if (step > steps.first) barrier_arrive(previous.emptied());
            }
            previous = ring;
        }
        wait_for_products<0>();
        UNROLL
        for (int tile = 0; tile < TILES; ++tile)
            pin(sums[tile]);
        apply_scales(totals, sums, previous.stage);
        barrier_arrive(previous.emptied());
    }

    DEVICE void restore_nans(Totals& totals) const { ::restore_nans(totals, wideners); }
};

// Gives the scaled sums of this block's part of k.
DEVICE void multiply_panel(const Parameters& p, const Job& job, StageRing& ring,
                           MicroRing& micro_ring, int number, Totals& totals) {
    UNROLL
    for (int tile = 0; tile < TILES; ++tile) {
        UNROLL
        for (int i = 0; i < SUMS; ++i)
            totals[tile][i] = 0;
    }
    if (GROUPED && job.steps == 0) return;
    Panel panel(p, job, ring, micro_ring, number);
    if constexpr (ADDS_STEPS) {
        panel.add_steps(totals);
    } else {
        panel.add_whole(totals);
    }
    panel.restore_nans(totals);
}
