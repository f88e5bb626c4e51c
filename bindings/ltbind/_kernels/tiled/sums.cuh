// A lane's sums, which lie alike in both forms: how they are scaled, and widening for them.
//
// A lane has two places of each of its TILES, 8 apart, and two neighbouring rows of every 8.
#include "_kernels/include/tensor_cores.cuh"
#include "_kernels/include/widen.cuh"
#include "_kernels/tiled/tile.cuh"

typedef SumOf<X_CODE> Sum;

// Of the sum i of a tile: whether it has the lane's first or second place, and its row.
constexpr int half_of(int i) { return i / 2 % 2; }
DEVICE int row_of(int i) { return i / 4 * 8 + 2 * mma_member() + i % 2; }

// Widens the words of one row of w to the type in which they are multiplied.
template <int WIDE_CODE>
class Widener {
    // The type in which 8-bit values first arrive.
    static constexpr int FIRST_CODE = Microscale<WIDE_CODE>::CODE;
    static constexpr bool LOSES_NAN = W_CODE == E4M3 && FIRST_CODE == BF16;
    static constexpr u32 NAN_CARRIES = 0x08000800;
    u32 carries = 0;

    // The bits go to the bottom of bfloat16's exponent, where subnormal values stay right, and one
    // multiplication restores their size. Only a NaN's bits are all set, and so carry if 1 is
    // added.
    DEVICE u32 bfloat16_of_e4m3(u32 word, int half) {
        constexpr u32 FACTORS = 0x7b807b80;  // 2^120
        constexpr u32 UNITS = 0x00100010;
        const u32 byte_and_sign_twice = half ? 0xb3a2 : 0x9180;
        const u32 bits = permuted(word, 0, byte_and_sign_twice) << 4 & 0x87f087f0;
        carries |= bits + UNITS;
        return product_of_pairs<BF16>(bits, FACTORS);
    }

    // 128 plus the low seven bits, less 128 or, for a negative value, 256.
    static DEVICE u32 bfloat16_of_int8(u32 bytes) {
        constexpr u32 ONES = 0x3f803f80;
        const u32 low_bits = and_or(bytes, 0x007f007f, 0x43004300);
        return fused(low_bits, ONES, and_or(bytes, 0x00800080, 0xc300c300));
    }

    // In one instruction. With two constants, the compiler would make two.
    static DEVICE u32 and_or(u32 a, u32 b, u32 c) {
        u32 result;
        asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
        return result;
    }

public:
    // The two 8-bit values in the low (0) or high (1) half of a word, before any microscale.
    DEVICE u32 pair(u32 word, int half) {
        if constexpr (LOSES_NAN) {
            return bfloat16_of_e4m3(word, half);
        } else if constexpr (W_CODE == I8 && WIDE_CODE == BF16) {
            const Pairs bytes = as_low_bytes(word, 0);
            return bfloat16_of_int8(half ? bytes.high : bytes.low);
        } else {
            const Pairs pairs = widened<W_CODE, FIRST_CODE>(word);
            return half ? pairs.high : pairs.low;
        }
    }

    // The pair i of a word, which has two of 8 bits or four of 4, times any microscale.
    DEVICE u32 pair(u32 word, int i, const Microscale<WIDE_CODE>& scale) {
        if constexpr (PACKED) {
            return scale.applied_to_byte(word, i);
        } else if constexpr (MICROSCALED) {
            return scale.applied(pair(word, i));
        } else {
            return pair(word, i);
        }
    }

    // Whether the row had a NaN, which was read as 480. The whole warp must call it.
    DEVICE bool lost_nan() const {
        if constexpr (!LOSES_NAN) return false;
        const u32 lanes = __ballot_sync(ALL_LANES, carries & NAN_CARRIES);
        return lanes >> (mma_group() * MMA_MEMBERS) & ((1 << MMA_MEMBERS) - 1);
    }
};

// A NaN in a row of w makes all of that row's sums NaN.
template <int LENGTH, class RowWidener>
DEVICE void restore_nans(float (&totals)[TILES][LENGTH], const RowWidener (&wideners)[TILES][2]) {
    UNROLL
    for (int tile = 0; tile < TILES; ++tile) {
        const bool lost[] = {wideners[tile][0].lost_nan(), wideners[tile][1].lost_nan()};
        if (!lost[0] && !lost[1]) continue;
        UNROLL
        for (int i = 0; i < LENGTH; ++i) {
            if (lost[half_of(i)]) totals[tile][i] = __uint_as_float(0x7fffffff);
        }
    }
}

// The scales of a lane's places. They are loaded well before they are converted and used.
class PlaceScales {
    typedef FormatOf<SCALE_W_CODE == NONE ? F32 : SCALE_W_CODE> Format;
    static constexpr int DISTINCT = W_SCALE_ROWS == 1 ? 2 : 1;

    const Format::Stored* of_batch;
    int offsets[TILES][DISTINCT];
    Format::Stored loaded[TILES][DISTINCT];
    u32 micro_addresses[TILES][DISTINCT];  // their lowest bits

public:
    // The lane's tiles start at the place `first`, and are `pitch` apart.
    DEVICE PlaceScales(const Parameters& p, const Job& job, int first, int pitch) {
        const ScaleLayout& layout = p.scale_w_layout;
        of_batch = (const Format::Stored*)p.scale_w + first_scale(layout, job.batch, 0);
        UNROLL
        for (int tile = 0; tile < TILES; ++tile) {
            UNROLL
            for (int half = 0; half < DISTINCT; ++half) {
                const int place = first + tile * pitch + 8 * half + mma_group();
                offsets[tile][half] = first_scale(layout, 0, min(job.row_of_w(p, place), p.n - 1));
                if (MICROSCALED) micro_addresses[tile][half] = (u64)job.microscales(p, place);
            }
        }
    }

    DEVICE void load(const Parameters& p, int block) {
        if constexpr (SCALE_W_CODE == NONE) return;
        const Format::Stored* of_block = of_batch + later_scale(p.scale_w_layout, 0, block);
        UNROLL
        for (int tile = 0; tile < TILES; ++tile) {
            UNROLL
            for (int half = 0; half < DISTINCT; ++half) {
                loaded[tile][half] = of_block[offsets[tile][half]];
            }
        }
    }

    DEVICE float at(int tile, int half) const {
        return (SCALE_W_CODE == NONE ? 1 : Format::read(loaded[tile][half % DISTINCT])) *
               MICRO_GAIN;
    }

    // The microscales of a tile's two places, converted, for one of the staged blocks. `staged` has
    // those of the first place.
    template <int WIDE_CODE, class Staged>
    DEVICE u32 microscales(const Staged* staged, int tile, int block) const {
        static_assert(!MICROSCALED || DISTINCT == 2);
        if constexpr (!MICROSCALED) return 0;
        const auto byte = [&](int half) {
            return staged[8 * half].byte(Staged::lead_of(micro_addresses[tile][half]), block);
        };
        return Microscale<WIDE_CODE>::converted(byte(0), byte(DISTINCT - 1));
    }
};

// Calls `use(i, scale)` for each of a tile's sums. `of_rows` has the scales of the warp's rows.
template <int LENGTH, class Use>
DEVICE void for_each_scale(const PlaceScales& of_places, int tile, const float* of_rows, Use use) {
    UNROLL
    for (int first = 0; first < LENGTH; first += MMA_SUMS) {
        float2 pair = {1, 1};
        if constexpr (SCALE_X_CODE != NONE) pair = *(const float2*)(of_rows + row_of(first));
        UNROLL
        for (int i = first; i < first + MMA_SUMS; ++i) {
            use(i, of_places.at(tile, half_of(i)) * (i % 2 ? pair.y : pair.x));
        }
    }
}

// Starts to copy the scale that a row of x has in one block of k.
DEVICE void copy_row_scale(const Parameters& p, const Job& job, int row_of_x, int block,
                           float* to) {
    const ScaleLayout& layout = p.scale_x_layout;
    const i64 index = later_scale(layout, first_scale(layout, job.target_batch(), row_of_x), block);
    start_copy_or_zero(to, (const float*)p.scale_x + index, true);
}
