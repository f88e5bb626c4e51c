// What the two kernels share that quantise x[batch, rows, columns] along its columns. They cut it
// into tiles, each of which lies under one scale and is read once, into registers. holding.cuh has
// further macros.
//
// VALUE_CODE  the code of the values' type
// PHASE       where a tile's scale comes from
#include "_kernels/quantize/holding.cuh"

enum Phase : int {
    OWN,       // the tile measures it, and shares it with no other
    MEASURE,   // of two launches for tiles that share it: this one only raises `largest`
    MEASURED,  // and this one reads that
    WHOLE,     // each block measures all of a small x, which saves two launches
    GIVEN,
    // As GIVEN, for int8 tiles that share a scale. `scales` has a copy of it already, and a tile
    // writes there only to make it NaN.
    PRESET,
};
constexpr bool IS_GIVEN = PHASE == GIVEN || PHASE == PRESET;
constexpr bool MEASURES_TILE = PHASE == OWN || PHASE == MEASURE || (IS_GIVEN && SCALE_TAKES_NAN);
constexpr bool IS_READ_AGAIN = PHASE == MEASURE || PHASE == WHOLE;
static_assert(PHASE != PRESET || SCALE_TAKES_NAN);

EXPORTED struct Parameters {
    const void* x;
    u8* values;     // dense
    float* scales;  // null if they are not wanted
    const void* given;
    u32* largest;
    i64 x_stride[3], rows, columns;
    i64 scale_stride[3];   // by tile
    i64 source_stride[3];  // the same, of `given` or `largest`
    int given_code;
    int tile_rows, tile_columns;
    int tiles_down, tiles_across;  // in one batch
    int tiles;                     // in all
    int team;  // the threads of a tile: a power of two up to 32, or the whole block
    // The prologue of the product that follows.
    int lets_next_start;
    const void* narrow_scales;  // the weight's, to be widened
    float* wide_scales;
    int narrow_code, scale_count;
};

// A tile's place among the tiles.
struct Tile {
    u32 batch, down, across;

    DEVICE Tile(u32 batch, u32 down, u32 across) : batch(batch), down(down), across(across) {}

    DEVICE Tile(const Parameters& p, u32 number) {
        const u32 line = number / p.tiles_across;
        across = number - line * p.tiles_across;
        batch = line / p.tiles_down;
        down = line - batch * p.tiles_down;
    }

    DEVICE i64 index(const i64 (&stride)[3]) const {
        return batch * stride[0] + down * stride[1] + across * stride[2];
    }
};

// The scale of a tile, whose own `largest` is known if MEASURES_TILE. Of the threads that ask for
// it, one `writes` it to `scales`.
DEVICE float find_scale(const Parameters& p, Tile tile, u32 largest, bool writes) {
    const i64 source = tile.index(p.source_stride);
    if (PHASE == MEASURED) largest = p.largest[source];
    const float scale = IS_GIVEN ? read_at(p.given, p.given_code, source) : scale_for(largest);
    const bool earlier_tile_has_it = (tile.batch && !p.scale_stride[0]) ||
                                     (tile.down && !p.scale_stride[1]) ||
                                     (tile.across && !p.scale_stride[2]);
    if (writes && p.scales) {
        float& written = p.scales[tile.index(p.scale_stride)];
        if (IS_GIVEN && largest >= INFINITE) {
            written = not_a_number();
        } else if (PHASE != PRESET && !earlier_tile_has_it) {
            written = scale;
        }
    }
    return scale;
}

// All threads of the grid share it, once the earlier kernels have ended.
struct Prologue {
    const u32 thread = blockIdx.x * blockDim.x + threadIdx.x;
    const u32 threads = gridDim.x * blockDim.x;

    DEVICE void run(const Parameters& p) const {
        if (p.lets_next_start) let_next_kernel_start();
        ROLLED
        for (u32 i = thread; i < p.scale_count; i += threads) {
            p.wide_scales[i] = read_at(p.narrow_scales, p.narrow_code, i);
        }
    }
};
