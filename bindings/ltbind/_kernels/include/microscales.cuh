// A weight in MXFP8, MXFP4 or NVFP4. Its blocks' scales are bytes, and go into the values as these
// are widened, which in bfloat16 is exact. So the tensor cores add up all of k undisturbed.
//
// W_CODE      the type of the values. Two of E2M1 share a byte, and the even one is low
// MICRO_CODE  that of the blocks' scales: E8M0 for 32 values, E4M3 for 16, or NONE
#include "_kernels/include/copies.cuh"
#include "_kernels/include/pairs.cuh"
#include "_kernels/include/widen.cuh"

constexpr bool MICROSCALED = MICRO_CODE != NONE;
constexpr int MICRO_WIDTH = MICRO_CODE == E4M3 ? 16 : 32;
constexpr bool PACKED = W_CODE == E2M1;
constexpr int W_PACKING = PACKED ? 2 : 1;  // values to a byte

// NVFP4's values come out this much too small, which spares each pair a multiplication.
constexpr float MICRO_GAIN = MICRO_CODE == E4M3 ? 128 : 1;

static_assert(MICRO_CODE == NONE ? is_8_bit_value(W_CODE)
                                 : PACKED || (MICRO_CODE == E8M0 && W_CODE != I8));
static_assert(MICRO_CODE == NONE || MICRO_CODE == E8M0 || MICRO_CODE == E4M3);

// How microscales [batch, rows, blocks] lie in memory. _kernels/microscales.py fills it. A row's
// are contiguous, at any alignment.
EXPORTED struct MicroLayout {
    i64 batch_stride;
    u32 row_stride;
    int blocks;
};

DEVICE const u8* microscales_of(const u8* all, const MicroLayout& layout, u32 batch, u32 row) {
    return all + batch * layout.batch_stride + row * layout.row_stride;
}

// Asks for those of a row's first `values` to be brought into the L2 cache.
DEVICE void prefetch_microscales(const u8* row, int values) {
    constexpr int ALIGNMENT = 16;
    const int bytes = values / MICRO_WIDTH / ALIGNMENT * ALIGNMENT;
    if (bytes) prefetch(row - (u64)row % ALIGNMENT, bytes);
}

// In shared memory, the microscales that one row has for a stretch of VALUES along k. A copy moves
// an aligned unit, so some other bytes may lead them. Each row costs the first cache a turn for
// each copy, whatever its size, so units are as large as they can be.
template <int VALUES>
struct StagedMicroscales {
    static constexpr int BLOCKS = VALUES / MICRO_WIDTH;
    static constexpr int UNIT = BLOCKS < 16 ? BLOCKS : 16;

    alignas(UNIT) u8 bytes[BLOCKS + UNIT];

    // It is the same for all stretches. Of the row's address, only the lowest bits count.
    static DEVICE u32 lead_of(u32 row_address) { return row_address % UNIT; }

    // Scales past the row's end become 0, so that none turns the padding into NaN.
    DEVICE void start_copy(const u8* row, int blocks, int stretch) {
        const int lead = lead_of((u64)row);
        const u8* from = row + stretch * BLOCKS - lead;
        const int bytes_left = lead + blocks - stretch * BLOCKS;
        UNROLL
        for (int at = 0; at < BLOCKS + UNIT; at += UNIT) {
            if (at == BLOCKS && lead == 0) break;
            const int count = max(min(bytes_left - at, UNIT), 0);
            start_partial_copy<UNIT>(bytes + at, from + (count ? at : 0), count);
        }
    }

    DEVICE u32 byte(u32 lead, int block) const { return bytes[lead + block]; }
};

// One block's scale, ready for values that become WIDE_CODE.
template <int WIDE_CODE>
class Microscale {
    u32 factors;  // the same, twice
    bool makes_up_shortfall;

public:
    // The type in which values are scaled. float16 has too few exponents for E8M0.
    static constexpr int CODE = MICRO_CODE == E8M0 ? BF16 : WIDE_CODE;

    // Two scales, given as bytes, in one word. A lane's two rows are converted at once.
    static DEVICE u32 converted(u32 first, u32 second) {
        if constexpr (MICRO_CODE == E4M3) {
            constexpr float FACTOR = E2M1_SHORTFALL / MICRO_GAIN;
            const float2 scales = from_halves(widened<E4M3>(first | second << 8).low);
            return pair_of<CODE>(fabsf(scales.x) * FACTOR, fabsf(scales.y) * FACTOR);
        } else {
            // Each is bfloat16's exponent. But 0 stands for 2^-127, and 255 for NaN, not infinity.
            constexpr u32 LEAST = 0x00400040;
            const u32 powers = larger_bfloat16_pair(first << 7 | second << 23, LEAST);
            return fused(powers, 0, powers);
        }
    }

    // The first (0) or the second (1) of such a word. For `is_small`, see `MicroscaleSizes`.
    DEVICE Microscale(u32 both, int half, bool is_small = false)
        : factors(doubled(is_small ? times_shortfall(both) : both, half)),
          makes_up_shortfall(is_small || MICRO_CODE != E8M0) {}

    // For two values of FP8 that have been widened to CODE.
    DEVICE u32 applied(u32 pair) const {
        const u32 scaled = product_of_pairs<CODE>(pair, factors);
        if constexpr (CODE == WIDE_CODE) return scaled;
        return pair_of<WIDE_CODE>(BFloat16::read(scaled), BFloat16::read(scaled >> 16));
    }

    // For the two values of E2M1 in byte i of a word.
    DEVICE u32 applied_to_byte(u32 word, int i) const {
        const u32 pair = too_small_pair(word, i);
        return applied(makes_up_shortfall ? pair : times_shortfall(pair));
    }

private:
    static constexpr float E2M1_SHORTFALL = CODE == BF16 ? 0x1p126f : 0x1p14f;

    static DEVICE u32 times_shortfall(u32 bfloat16_pair) {
        constexpr u32 SHORTFALLS = 0x7e807e80;  // 2^126, twice
        return product_of_pairs<BF16>(bfloat16_pair, SHORTFALLS);
    }

    // The bits go to the bottom of the exponent, where the subnormal 0.5 stays right. That gives
    // the values divided by E2M1_SHORTFALL.
    static DEVICE u32 too_small_pair(u32 word, int i) {
        // Each half gets a byte that starts with its value, and above it that value's sign bit
        // eight times.
        const u32 halves = permuted(word << 4, word, 0xc480 + 0x1111 * i);
        return CODE == BF16 ? halves << 2 & 0x81c081c0 : halves << 5 & 0x8e008e00;
    }
};

// Whether a warp's scales of MXFP4 are all small, as those of weights up to 12 are. Times the
// shortfall of the values they are then still finite, which spares each pair a multiplication.
class MicroscaleSizes {
    static constexpr bool MATTER = PACKED && MICRO_CODE == E8M0;

    u32 carries = 0;

public:
    // For a word that `Microscale::converted` gave. A half's top bit gets set if it is above 2.
    DEVICE void note(u32 both) { carries |= both + 0x3fff3fff; }

    // The whole warp must call it.
    DEVICE bool are_small() const {
        return MATTER && __all_sync(ALL_LANES, (carries & 0x80008000) == 0);
    }
};

// `work(condition)`, which is compiled apart for each value.
template <class Work>
DEVICE void for_known(bool condition, Work work) {
    if (condition) {
        work(true);
    } else {
        work(false);
    }
}
