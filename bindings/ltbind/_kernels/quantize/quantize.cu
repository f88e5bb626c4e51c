// Quantises an x with any strides, and is fast where its columns are contiguous. A team of threads
// takes one tile, whose runs its members hold in turn. tiles.cuh has further macros.
//
// HELD    the runs that a thread holds
// WIDE    whether all runs are whole, contiguous and aligned
// ACROSS  the runs in a row of a tile that has several rows; 0 says that it has one row
// FIXED   optional: parameters that are known, which makes finding a thread's place cheaper
#include "_kernels/quantize/tiles.cuh"

EXPORTED enum Size : int { MOST_THREADS = 1024 };

static_assert(HELD >= 1 && HELD * sizeof(HeldRun) <= 128,
              "a thread of the largest block has 64 registers, and x may take half of them");
static_assert(PHASE != WHOLE || ACROSS == 0, "only one scale for all of x is measured whole");

// Calls work(i, count, first element of x, first value) for each of a member's runs. `count` says
// how many elements its row of the tile has from there on, and is not positive outside the tile.
template <class Work>
DEVICE void for_runs(const Parameters& p, Tile tile, u32 member, Work work) {
    const i64 top = (i64)tile.down * p.tile_rows;
    const i64 left = (i64)tile.across * p.tile_columns;
    const int width = min((i64)p.tile_columns, p.columns - left);
    const int height = min((i64)p.tile_rows, p.rows - top);
    const Stored* x = (const Stored*)p.x + tile.batch * p.x_stride[0] + top * p.x_stride[1];
    u8* values = p.values + (tile.batch * p.rows + top) * p.columns + left;
    const i64 column_stride = WIDE ? 1 : p.x_stride[2];
    UNROLL
    for (int i = 0; i < HELD; ++i) {
        const u32 run = member + i * p.team;
        const int row = ACROSS ? run / max(ACROSS, 1) : 0;
        const int column = (run - row * ACROSS) * RUN;
        const int count = row < height ? width - column : 0;
        const Stored* first = x + row * p.x_stride[1] + (left + column) * column_stride;
        work(i, count, first, values + row * p.columns + column);
    }
}

// What lies outside the tile, or in a tile that does not exist, is held as zeros.
DEVICE void load(const Parameters& p, Tile tile, u32 member, bool exists, HeldRun (&held)[HELD]) {
    for_runs(p, tile, member, [&](int i, int count, const Stored* first, u8*) {
        held[i] = {};
        if (WIDE) {
            if (exists && count > 0) held[i] = load_run<IS_READ_AGAIN>(first);
        } else {
            UNROLL
            for (int j = 0; j < RUN; ++j) {
                if (exists && j < count) ((Stored*)&held[i])[j] = first[j * p.x_stride[2]];
            }
        }
    });
}

// Quantises what a member holds, and writes it to the values.
template <Quotients KNOWN>
DEVICE void store(const Parameters& p, Tile tile, u32 member, const HeldRun (&held)[HELD],
                  float scale, float inverse) {
    for_runs(p, tile, member, [&](int i, int count, const Stored*, u8* first) {
        float x[RUN];
        held[i].read(x);
        const Values<RUN> values = quantized<KNOWN>(x, scale, inverse);
        if (WIDE) {
            if (count > 0) *(Values<RUN>*)first = values;
        } else {
            UNROLL
            for (int j = 0; j < RUN; ++j) {
                if (j < count) first[j] = values.word[j / 4] >> (j % 4 * 8);
            }
        }
    });
}

extern "C" __global__ void __launch_bounds__(MOST_THREADS) quantize(const Parameters launched) {
    const Parameters p = with_fixed(launched);
    const bool team_is_block = p.team > WARP_SIZE;
    const u32 member = team_is_block ? threadIdx.x : threadIdx.x & (p.team - 1);
    const u32 number = team_is_block
                           ? blockIdx.x
                           : ((u64)blockIdx.x * blockDim.x + threadIdx.x) >> (__ffs(p.team) - 1);
    const bool exists = number < p.tiles;
    // The tiles that were measured last are still cached.
    const Tile tile(p, PHASE == MEASURED && exists ? p.tiles - 1 - number : number);
    const Prologue prologue;
    wait_for_earlier_kernels();
    prologue.run(p);

    HeldRun held[HELD];
    u32 largest = 0;
    if (PHASE == WHOLE) {
        for (u32 other = 0; other < p.tiles; ++other) {
            load(p, Tile(p, other), member, /*exists=*/true, held);
            largest = max(largest, measure(held));
        }
    }
    load(p, tile, member, exists, held);
    const bool quotients_are_finite = !IS_GIVEN && largest_of(held, HELD) < INFINITE;
    if (MEASURES_TILE) largest = measure(held);
    if (MEASURES_TILE || PHASE == WHOLE) largest = team_max(largest, p.team);
    if (!exists) return;
    if (PHASE == MEASURE) {
        if (member == 0) raise_to(p.largest + tile.index(p.source_stride), largest);
        return;
    }

    const float scale = find_scale(p, tile, largest, /*writes=*/member == 0);
    const float inverse = 1.0f / scale;
    forget(held);
    if (quotients_are_finite) {
        store<FINITE_QUOTIENTS>(p, tile, member, held, scale, inverse);
    } else {
        store<ANY_QUOTIENTS>(p, tile, member, held, scale, inverse);
    }
}
