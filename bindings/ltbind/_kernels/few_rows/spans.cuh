// Multiplies one span. The rows of w are the tensor cores' a, and those of x their b. They see k in
// whatever order makes all accesses 16 bytes wide.
#include "_kernels/few_rows/quantize_x.cuh"
#include "_kernels/include/widen.cuh"

// FP8 is multiplied as float16: Hopper's warps have no other way, and older GPUs no FP8 at all.
constexpr int MMA_CODE = VALUE_CODE == E4M3 || VALUE_CODE == E5M2 ? F16 : VALUE_CODE;

typedef SumOf<MMA_CODE> Sum;
typedef Either<BLOCKED, float, Sum> Total;  // of several spans
typedef Sum Sums[TILES][ROW_TILES][MMA_SUMS];
typedef Total Totals[TILES][ROW_TILES][MMA_SUMS];

constexpr int LANE_VALUES = SPAN / MMA_MEMBERS;  // that a lane has of one row in a span
constexpr int LANE_QUADS = LANE_VALUES / 4;
constexpr int PART_VALUES = 16;  // neighbours, which have one microscale
constexpr int PARTS = LANE_VALUES / PART_VALUES, PART_QUADS = LANE_QUADS / PARTS;

// What one lane has of a span: its values of each of its rows. If BLOCKED, the lanes also share out
// the scales of all the job's rows.
struct Span {
    alignas(PIECE) u32 w[TILES][2][LANE_QUADS / W_PACKING];
    alignas(PIECE) u32 x[ROW_TILES][LANE_QUADS * VALUE_BYTES];
    float scale_w, scale_x;
    u32 microscales[TILES][2][PARTS];
};

// A tile's upper rows come from the first half of w, and its lower rows from the second.
DEVICE int place_of(int tile, int group, int half) {
    return 2 * (tile * MMA_A_ROWS / 2 + group) + half;
}

// For each of a lane's rows of w, how many other bytes lead its staged microscales.
struct Leads {
    u32 of[TILES][2];

    DEVICE Leads(const Parameters& p, const Job& job) {
        if constexpr (!MICROSCALED) return;
        UNROLL
        for (int tile = 0; tile < TILES; ++tile) {
            UNROLL
            for (int half = 0; half < 2; ++half) {
                const u8* row = job.microscales(p, place_of(tile, mma_group(), half));
                of[tile][half] = SpanMicroscales::lead_of((u64)row);
            }
        }
    }
};

template <class OwnStage>
DEVICE Span read_span(const Parameters& p, OwnStage& stage, int number, const Leads& leads) {
    const int lane = own_lane(), group = lane / MMA_MEMBERS;
    Span span;
    UNROLL
    for (int part = 0; part < PARTS; ++part) {
        // Among the span's parts. A piece of a packed w has both of a lane's.
        const u32 member = mma_member();
        const u32 piece = PACKED ? PARTS * member + part : MMA_MEMBERS * part + member;
        UNROLL
        for (int tile = 0; tile < TILES; ++tile) {
            UNROLL
            for (int half = 0; half < 2; ++half) {
                const int place = place_of(tile, group, half);
                const uint4* of_first_tile = &stage.w(place_of(0, group, half), piece / W_PACKING);
                ((uint4*)span.w[tile][half])[part / W_PACKING] =
                    of_first_tile[tile * MMA_A_ROWS * W_PIECES];
                if constexpr (MICROSCALED) {
                    const u32 block = piece / (MICRO_WIDTH / PART_VALUES);
                    span.microscales[tile][half][part] =
                        stage.microscales[place].byte(leads.of[tile][half], block);
                }
            }
        }
        UNROLL
        for (int row_tile = 0; row_tile < ROW_TILES; ++row_tile) {
            const int row = row_tile * MMA_B_ROWS + group;
            UNROLL
            for (int i = 0; i < VALUE_BYTES; ++i) {
                uint4& to = ((uint4*)span.x[row_tile])[part * VALUE_BYTES + i];
                if constexpr (QUANTIZES) {
                    to = quantized_piece(p, row, number * SPAN + piece * PIECE);
                } else {
                    to = stage.x(min(row, ROWS - 1), piece * VALUE_BYTES + i);
                }
            }
        }
    }
    if constexpr (BLOCKED) {
        span.scale_w = stage.scale(OF_W).read(SCALE_W_CODE);
        span.scale_x =
            QUANTIZES ? own_scale(p, lane, number) : stage.scale(OF_X).read(SCALE_X_CODE);
    }
    return span;
}

// A lane's part of a row for one product, from the words that start with it.
template <int STORED_CODE>
DEVICE MmaRow mma_row(const u32* words) {
    if constexpr (STORED_CODE == MMA_CODE) {
        return {words[0], words[1]};
    } else {
        const Pairs wide = widened<STORED_CODE, MMA_CODE>(words[0]);
        return {wide.low, wide.high};
    }
}

typedef Microscale<MMA_CODE> SpanScale;

// Those of the lane's two rows of a tile, converted.
DEVICE u32 microscales_of_part(const Span& span, int tile, int part) {
    return SpanScale::converted(span.microscales[tile][0][part], span.microscales[tile][1][part]);
}

DEVICE bool has_small_microscales(const Span& span) {
    MicroscaleSizes sizes;
    UNROLL
    for (int i = 0; i < TILES * PARTS && MICROSCALED; ++i) {
        sizes.note(microscales_of_part(span, i / PARTS, i % PARTS));
    }
    return sizes.are_small();
}

// `mma_row` for one of its rows of w, from this quad on. A template, so that only one branch
// counts.
template <int CODE = W_CODE, bool HAS_MICROSCALES = MICROSCALED>
DEVICE MmaRow row_of_w(const Span& span, int tile, int half, int quad, bool is_small) {
    const u32* words = span.w[tile][half];
    if constexpr (HAS_MICROSCALES) {
        const SpanScale scale(microscales_of_part(span, tile, quad / PART_QUADS), half, is_small);
        if constexpr (CODE == E2M1) {
            const u32 word = words[quad / 2];
            const int byte = quad % 2 * 2;
            return {scale.applied_to_byte(word, byte), scale.applied_to_byte(word, byte + 1)};
        } else {
            const Pairs wide = widened<CODE, SpanScale::CODE>(words[quad]);
            return {scale.applied(wide.low), scale.applied(wide.high)};
        }
    } else {
        return mma_row<CODE>(words + quad);
    }
}

template <class Accumulators>
DEVICE void add_products(Accumulators& sums, const Span& span, bool is_small = false) {
    constexpr int QUADS_AT_ONCE = MMA_CODE == I8 ? 2 : 1;
    UNROLL
    for (int quad = 0; quad < LANE_QUADS; quad += QUADS_AT_ONCE) {
        MmaRow x[ROW_TILES];
        UNROLL
        for (int row_tile = 0; row_tile < ROW_TILES; ++row_tile) {
            x[row_tile] = mma_row<VALUE_CODE>(span.x[row_tile] + VALUE_BYTES * quad);
        }
        UNROLL
        for (int tile = 0; tile < TILES; ++tile) {
            const MmaRow upper = row_of_w(span, tile, 0, quad, is_small);
            const MmaRow lower = row_of_w(span, tile, 1, quad, is_small);
            UNROLL
            for (int row_tile = 0; row_tile < ROW_TILES; ++row_tile) {
                add_mma<MMA_CODE>(sums[tile][row_tile], upper, lower, x[row_tile]);
            }
        }
    }
}

// One of a lane's sums: sums[tile][row_tile][i], for this place of w and this row of the job's x.
struct SumPlace {
    int tile, row_tile, i;
    int place, row;
};

template <class Work>
DEVICE void for_each_sum(Work work) {
    const int group = mma_group(), member = mma_member();
    UNROLL
    for (int tile = 0; tile < TILES; ++tile) {
        UNROLL
        for (int row_tile = 0; row_tile < ROW_TILES; ++row_tile) {
            UNROLL
            for (int i = 0; i < MMA_SUMS; ++i) {
                const int row = row_tile * MMA_B_ROWS + 2 * member + i % 2;
                work(SumPlace{tile, row_tile, i, place_of(tile, group, i / 2), row});
            }
        }
    }
}

DEVICE void add_scaled_products(Totals& totals, const Span& span) {
    Sums sums = {};
    add_products(sums, span);
    // Each scale comes from the lane that has it, when the first sum needs it.
    float scales_w[TILES][2], scales_x[ROW_TILES][2];
    for_each_sum([&](SumPlace at) {
        float& scale_w = scales_w[at.tile][at.i / 2];
        float& scale_x = scales_x[at.row_tile][at.i % 2];
        if (at.row_tile == 0 && at.i % 2 == 0) {
            scale_w = __shfl_sync(ALL_LANES, span.scale_w, at.place);
        }
        if (at.tile == 0 && at.i / 2 == 0) scale_x = __shfl_sync(ALL_LANES, span.scale_x, at.row);
        const Sum sum = sums[at.tile][at.row_tile][at.i];
        totals[at.tile][at.row_tile][at.i] += sum * (scale_w * scale_x);
    });
}

// A template, since only the branch that is taken has the right type of totals.
template <class Accumulators>
DEVICE void add_span(Accumulators& totals, const Span& span) {
    if constexpr (BLOCKED) {
        add_scaled_products(totals, span);
    } else {
        for_known(has_small_microscales(span),
                  [&](bool is_small) { add_products(totals, span, is_small); });
    }
}
