// The few-row kernel's shared memory, and the copies that fill it.
#include "_kernels/few_rows/job.cuh"
#include "_kernels/include/copies.cuh"

// In one row.
constexpr int W_PIECES = SPAN / W_PACKING / PIECE, X_PIECES = SPAN * VALUE_BYTES / PIECE;

enum Operand : int { OF_W, OF_X, OPERANDS };

// A copy has at least 4 bytes, so a narrower scale comes with its neighbours.
struct alignas(8) StagedScale {
    u32 word;
    u32 start;  // the byte of the word at which the scale starts

    DEVICE float read(int code) const {
        const bool fills_word = code == F32 || code == NONE;
        return read_at((const u8*)&word + (fills_word ? 0 : start), code, 0);
    }
};

// A span in shared memory is built up of these parts. Rows that are read together have their pieces
// in different orders, to meet different banks.
struct StageOfW {
    uint4 w_pieces[PLACES][W_PIECES];

    DEVICE uint4& w(int place, int piece) {
        if constexpr (PACKED) return w_pieces[place ^ (place >> 1 & 1)][piece];  // of half a line
        return w_pieces[place][piece ^ ((place & 2) * 2)];
    }
};

struct StageOfBoth : StageOfW {
    uint4 x_pieces[ROWS][X_PIECES];

    DEVICE uint4& x(int row, int piece) {
        if constexpr (PACKED) return x_pieces[row][piece ^ (piece >> 3) ^ ((row & 1) * 2)];
        return x_pieces[row][piece ^ ((row & 1) * (VALUE_BYTES == 1 ? 4 : 1))];
    }
};

typedef Either<QUANTIZES, StageOfW, StageOfBoth> StageOfValues;

struct StageWithScales : StageOfValues {
    StagedScale scales[OPERANDS][WARP_SIZE];

    DEVICE StagedScale& scale(Operand operand) { return scales[operand][own_lane()]; }
};

typedef StagedMicroscales<SPAN> SpanMicroscales;

struct StageWithMicroscales : StageOfValues {
    SpanMicroscales microscales[PLACES];
};

// What names one of its optional parts is a template, so that `if constexpr` can leave that out.
typedef Either<MICROSCALED, StageWithMicroscales, Either<BLOCKED, StageWithScales, StageOfValues>>
    Stage;

struct Shared {
    Stage stages[WARPS][STAGES];
    u32 totals[WARPS][ROWS][PLACES + TOTALS_PADDING];
};
extern __shared__ Shared shared[];

static_assert(sizeof(uint4) == PIECE && sizeof(StageWithScales::scales) == STAGED_SCALE_BYTES);
static_assert(sizeof(Shared) == SHARED_BYTES, "the planner has another size of Shared");

// If the block quantises x, the launch has m * k more bytes for its values.
DEVICE uint4* quantized_x() { return (uint4*)(shared + 1); }

// Starts to copy `count` of a piece's bytes, and zeroes the rest. Unlike `start_copy_or_zero`, it
// passes by the L1 cache, and lets the compiler move other accesses across it.
DEVICE void start_copy(uint4* to, const void* from, int count) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)),
                 "l"(from), "r"(count));
}

// Copies a warp's spans, job after job. Neighbouring lanes take the pieces of one row.
class Fetcher {
    static constexpr int W_ROWS_AT_ONCE = WARP_SIZE / W_PIECES;
    static constexpr int W_COPIES = PLACES / W_ROWS_AT_ONCE;
    static constexpr int X_COPIES = (ROWS * X_PIECES + WARP_SIZE - 1) / WARP_SIZE;
    static constexpr int MICRO_COPIES = (PLACES + WARP_SIZE - 1) / WARP_SIZE;

    u32 job_number;
    int span;
    const u8 *w[W_COPIES], *x[X_COPIES];  // the rows from which this lane copies
    i64 first_scales[OPERANDS];           // of the rows that have this lane's number
    const u8* microscales[MICRO_COPIES];  // likewise, and of each 32nd after it

public:
    DEVICE void begin(const Parameters& p, u32 number) {
        const Job job(p, number);
        const int lane = own_lane();
        job_number = number;
        span = own_warp();
        if (number >= count_jobs(p)) return;
        UNROLL
        for (int i = 0; i < W_COPIES; ++i) {
            w[i] = job.start_of_w(p, W_ROWS_AT_ONCE * i + lane / W_PIECES);
        }
        UNROLL
        for (int i = 0; i < X_COPIES; ++i) {
            x[i] = job.start_of_x(p, (WARP_SIZE * i + lane) / X_PIECES);
        }
        first_scales[OF_W] = job.first_scale_of_w(p, lane);
        first_scales[OF_X] = job.first_scale_of_x(p, lane);
        UNROLL
        for (int i = 0; i < MICRO_COPIES && MICROSCALED; ++i) {
            microscales[i] = job.microscales(p, WARP_SIZE * i + lane);
        }
    }

    // Starts the copies of the next span. They are one group, which after the last span is empty.
    DEVICE void fetch(const Parameters& p, Stage& stage) {
        if (job_number < count_jobs(p) && span * SPAN < p.k) {
            copy_span(p, stage);
            span += WARPS;
            if (span * SPAN >= p.k) begin(p, job_number + gridDim.x);
        }
        commit_copies();
    }

    // Returns once the oldest of the STAGES groups has arrived, for all lanes.
    DEVICE void wait_for_oldest() const {
        wait_for_copies<STAGES - 1>();
        __syncwarp();
    }

private:
    template <class OwnStage>
    DEVICE void copy_span(const Parameters& p, OwnStage& stage) const {
        // The order of the pieces repeats with each copy, which the compiler does not see.
        const u32 lane = own_lane();
        uint4* first_of_w = &stage.w(lane / W_PIECES, lane % W_PIECES);
        UNROLL
        for (int i = 0; i < W_COPIES; ++i) {
            copy_piece(p, first_of_w[WARP_SIZE * i], w[i], lane % W_PIECES,
                       /*element_bits=*/8 / W_PACKING);
        }
        if constexpr (!QUANTIZES) {
            uint4* first_of_x = &stage.x(lane / X_PIECES, lane % X_PIECES);
            UNROLL
            for (int i = 0; i < X_COPIES; ++i) {
                if ((WARP_SIZE * i + lane) / X_PIECES >= ROWS) break;
                copy_piece(p, first_of_x[WARP_SIZE * i], x[i], lane % X_PIECES, 8 * VALUE_BYTES);
            }
        }
        if constexpr (MICROSCALED) {
            UNROLL
            for (int i = 0; i < MICRO_COPIES; ++i) {
                const int place = WARP_SIZE * i + lane;
                if (place >= PLACES) break;
                stage.microscales[place].start_copy(microscales[i], p.micro_layout.blocks, span);
            }
        }
        if constexpr (BLOCKED) {
            copy_scale(stage.scale(OF_W), first_scales[OF_W], p.scale_w, SCALE_W_CODE,
                       p.scale_w_layout);
        }
        if constexpr (BLOCKED && !QUANTIZES) {
            copy_scale(stage.scale(OF_X), first_scales[OF_X], p.scale_x, SCALE_X_CODE,
                       p.scale_x_layout);
        }
    }

    // A piece past the end of k becomes zeros.
    DEVICE void copy_piece(const Parameters& p, uint4& to, const u8* row, u32 piece,
                           int element_bits) const {
        const u32 column = span * SPAN + piece * (PIECE * 8 / element_bits);
        const u32 byte = element_bits < 8 ? column / W_PACKING : column * (element_bits / 8);
        const bool exists = column < p.k;
        start_copy(&to, row + (exists ? byte : 0), exists ? PIECE : 0);
    }

    DEVICE void copy_scale(StagedScale& to, i64 first, const void* scales, int code,
                           const ScaleLayout& layout) const {
        constexpr int WORD = sizeof(u32);
        if (code == NONE) return;
        const u8* from = address_of(scales, code, later_scale(layout, first, span));
        const int start = code == F32 ? 0 : (u64)from % WORD;
        to.start = start;
        if (code == F32 || from - start + WORD <= (const u8*)scales + layout.bytes) {
            start_partial_copy<WORD>(&to.word, from - start, WORD);
        } else {  // the word would reach past the array
            to.word = code == E8M0 ? *from : *(const u16*)from;
            to.start = 0;
        }
    }
};
