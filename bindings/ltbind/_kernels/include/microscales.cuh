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

// In shared memory, the microscales that one row has for a step of VALUES along k. A copy moves an
// aligned word, so some other bytes may lead them.
template <int VALUES>
struct StagedMicroscales {
    static constexpr int WORD = sizeof(u32), BLOCKS = VALUES / MICRO_WIDTH;
    static constexpr int WORDS = (BLOCKS + WORD - 1) / WORD + 1;

    u32 words[WORDS];

    // Of the row's address, only the lowest two bits count.
    static DEVICE u32 lead_of(u32 row_address, int step) {
        return (row_address + step * BLOCKS) % WORD;
    }

    // Scales past the row's end become 0, so that none turns the padding into NaN.
    DEVICE void start_copy(const u8* row, int blocks, int step) {
        const int lead = lead_of((u64)row, step);
        const u8* from = row + step * BLOCKS - lead;
        const int bytes_left = lead + blocks - step * BLOCKS;
        UNROLL
        for (int i = 0; i < WORDS; ++i) {
            if (i * WORD >= lead + BLOCKS) break;
            const int count = max(min(bytes_left - i * WORD, WORD), 0);
            start_copy_of_word(&words[i], from + (count ? i * WORD : 0), count);
        }
    }

    DEVICE u32 byte(u32 lead, int block) const { return ((const u8*)words)[lead + block]; }
};

// One block's scale, ready for values that become WIDE_CODE.
template <int WIDE_CODE>
class Microscale {
    u32 factors;  // the same, twice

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
            return pair_of<CODE>(Float8E8M0::read(first), Float8E8M0::read(second));
        }
    }

    // The first (0) or the second (1) of such a word.
    DEVICE Microscale(u32 both, int half) : factors(doubled(both, half)) {}

    // For two values of FP8 that have been widened to CODE.
    DEVICE u32 applied(u32 pair) const {
        const u32 scaled = product_of_pairs<CODE>(pair, factors);
        if constexpr (CODE == WIDE_CODE) return scaled;
        return pair_of<WIDE_CODE>(BFloat16::read(scaled), BFloat16::read(scaled >> 16));
    }

    // For the two values of E2M1 in byte i of a word.
    DEVICE u32 applied_to_byte(u32 word, int i) const {
        u32 pair = too_small_pair(word, i);
        if constexpr (MICRO_CODE == E8M0) {  // whose largest scales cannot make up for it too
            pair = product_of_pairs<CODE>(pair, pair_of<CODE>(E2M1_SHORTFALL, E2M1_SHORTFALL));
        }
        return applied(pair);
    }

private:
    static constexpr float E2M1_SHORTFALL = CODE == BF16 ? 0x1p126f : 0x1p14f;

    // The bits go to the bottom of the exponent, where the subnormal 0.5 stays right. That gives
    // the values divided by E2M1_SHORTFALL.
    static DEVICE u32 too_small_pair(u32 word, int i) {
        constexpr u32 NIBBLES = 0x0f0f0f0f;
        // Byte i of each operand, and after each its sign bit eight times, which is a zero.
        const u32 selector = 0xc480 + 0x1111 * i;
        const u32 codes = permuted(word & NIBBLES, word >> 4 & NIBBLES, selector);
        constexpr int TO_SIGN = 12;
        if constexpr (CODE == BF16) {  // the two shifted copies do not meet, so they can be added
            constexpr int TO_EXPONENT = 6;
            return codes * (1 << TO_SIGN | 1 << TO_EXPONENT) & 0x81c081c0;
        } else {
            constexpr int TO_EXPONENT = 9;
            return (codes << TO_SIGN | codes << TO_EXPONENT) & 0x8e008e00;
        }
    }
};
