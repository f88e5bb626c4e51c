// Copies one-byte scales [batch, rows, blocks] into the tiles that cuBLASLt reads on Blackwell.
//
// A tile has 4 blocks of 128 rows, and zeros where the scales end. The tiles follow each other
// along the blocks, then along the rows, and then through the batch. A warp writes one tile. Its
// lane r writes 16 bytes: a word of blocks for each of the rows r, r + 32, r + 64 and r + 96.
//
// It must not start early, nor let the next kernel do so: cuBLASLt can read an alpha on the device
// before it has waited, and this launch stands between it and the kernel that writes alpha.
#include "_runtime/jit/basics.cuh"

EXPORTED enum Size : int { THREADS = 256, TILE_ROWS = 128, TILE_BLOCKS = 4 };

EXPORTED struct Parameters {
    uint4* tiles;
    const u8* scales;
    const u32* seal;  // or null. While it is not 0, the tiles are up to date and are left alone
    i64 batch_stride, row_stride, block_stride;
    u32 rows, blocks;
    u32 tiles_down, tiles_across;  // of one matrix
    u32 tile_count;                // of all
    int has_words;                 // the blocks of a row are contiguous, and aligned to 4 bytes
};

static_assert(TILE_BLOCKS == sizeof(u32) && TILE_ROWS * TILE_BLOCKS == WARP_SIZE * sizeof(uint4));

// The scales of one row in one tile, with the first in the lowest byte.
DEVICE u32 word_of(const Parameters& p, u32 matrix, u32 row, u32 first_block) {
    if (row >= p.rows) return 0;
    const u8* first =
        p.scales + matrix * p.batch_stride + row * p.row_stride + first_block * p.block_stride;
    if (p.has_words && first_block + TILE_BLOCKS <= p.blocks) return *(const u32*)first;
    u32 word = 0;
    UNROLL
    for (int i = 0; i < TILE_BLOCKS; ++i) {
        if (first_block + i < p.blocks) word |= (u32)first[i * p.block_stride] << (8 * i);
    }
    return word;
}

extern "C" __global__ void __launch_bounds__(THREADS) tile_scales(const Parameters p) {
    const u32 tile = blockIdx.x * (THREADS / WARP_SIZE) + own_warp();
    if (tile >= p.tile_count || (p.seal && *p.seal)) return;
    const u32 band = tile / p.tiles_across;  // the tiles of 128 rows
    const u32 matrix = band / p.tiles_down;
    const u32 row = band % p.tiles_down * TILE_ROWS + own_lane();
    const u32 first_block = tile % p.tiles_across * TILE_BLOCKS;
    uint4 words;
    words.x = word_of(p, matrix, row, first_block);
    words.y = word_of(p, matrix, row + WARP_SIZE, first_block);
    words.z = word_of(p, matrix, row + 2 * WARP_SIZE, first_block);
    words.w = word_of(p, matrix, row + 3 * WARP_SIZE, first_block);
    p.tiles[(u64)tile * WARP_SIZE + own_lane()] = words;
}
