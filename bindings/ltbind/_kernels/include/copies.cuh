// Copies between global and shared memory that run while a block computes: those that each thread
// starts for itself (capability 8.0), and those of the copy engine with their barriers (9.0).
//
// A place in shared memory is a 32-bit address, as `shared_address` gives it.
#include "_runtime/jit/basics.cuh"

DEVICE u32 shared_address(const void* pointer) { return (u32)__cvta_generic_to_shared(pointer); }

DEVICE u32 load_two_shared_bytes(u32 address) {
    u32 word;
    asm volatile("ld.shared.u16 %0, [%1];" : "=r"(word) : "r"(address));
    return word;
}

DEVICE uint4 load_shared_piece(u32 address) {
    uint4 piece;
    asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(piece.x), "=r"(piece.y), "=r"(piece.z), "=r"(piece.w)
                 : "r"(address));
    return piece;
}

// ---- A thread's own copies. Before capability 8.0 they end at once.

// Starts to copy a Piece of 4, 8 or 16 bytes. If it is not `valid`, nothing is read and it is zero.
template <class Piece>
DEVICE void start_copy_or_zero(Piece* to, const Piece* from, bool valid) {
    constexpr int SIZE = sizeof(Piece);
    static_assert(SIZE == 4 || SIZE == 8 || SIZE == 16);
#if ARCH >= 800
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;"
                 :
                 : "r"(shared_address(to)), "l"(from), "n"(SIZE), "r"(valid ? SIZE : 0)
                 : "memory");
#else
    *to = valid ? *from : Piece{};
#endif
}

// The same for 16 bytes that are read once, and so pass by the first cache.
DEVICE void stream_piece_or_zero(u32 to, const void* from, bool valid) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;"
                 :
                 : "r"(to), "l"(from), "r"(valid ? 16 : 0)
                 : "memory");
}

// Starts to copy the first `count` of SIZE aligned bytes, and zeroes the rest. The remainder of
// their line comes into the L2 cache.
template <int SIZE>
DEVICE void start_partial_copy(void* to, const void* from, int count) {
    static_assert(SIZE == 4 || SIZE == 8 || SIZE == 16);
    if constexpr (SIZE == 16) {  // the only size that can pass by the first cache
        asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;"
                     :
                     : "r"(shared_address(to)), "l"(from), "r"(count));
    } else {
        asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], %2, %3;"
                     :
                     : "r"(shared_address(to)), "l"(from), "n"(SIZE), "r"(count));
    }
}

// Asks for the bytes around one to be brought into the L2 cache.
DEVICE void prefetch_byte(const void* at) { asm volatile("prefetch.global.L2 [%0];" : : "l"(at)); }

// Makes one group of the copies that this thread has started since the last.
DEVICE void commit_copies() {
#if ARCH >= 800
    asm volatile("cp.async.commit_group;");
#endif
}

// Returns once all but the latest PENDING of this thread's groups have ended.
template <int PENDING>
DEVICE void wait_for_copies() {
#if ARCH >= 800
    asm volatile("cp.async.wait_group %0;" : : "n"(PENDING) : "memory");
#endif
}

// ---- Barriers in shared memory. A phase ends when all have arrived, and all expected bytes too.

constexpr int BARRIER_BYTES = 8;

DEVICE void barrier_init(u32 barrier, int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" : : "r"(barrier), "r"(arrivals));
}

DEVICE void barrier_arrive(u32 barrier) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" : : "r"(barrier) : "memory");
}

// Arrives once the copies that this thread has started have ended.
DEVICE void barrier_arrive_after_copies(u32 barrier) {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];"
                 :
                 : "r"(barrier)
                 : "memory");
}

// Arrives, and announces bytes that the copy engine will bring.
DEVICE void barrier_expect(u32 barrier, int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                 :
                 : "r"(barrier), "r"(bytes)
                 : "memory");
}

// Returns once the phase of this parity has ended. For a new barrier and parity 1, that is at once.
DEVICE void barrier_wait(u32 barrier, u32 parity) {
    u32 done;
    do {
        asm volatile(
            "{.reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2;"
            " selp.u32 %0, 1, 0, p;}"
            : "=r"(done)
            : "r"(barrier), "r"(parity)
            : "memory");
    } while (!done);
}

// Lets the copy engine see what this thread has written to shared memory, new barriers included.
DEVICE void show_to_copy_engine() { asm volatile("fence.proxy.async.shared::cta;" : : : "memory"); }

// A position in a ring of buffers, which a producer fills and consumers empty. Each of them has a
// position of its own, and each stage has two barriers.
template <int STAGE_COUNT>
struct Ring {
    static constexpr int PITCH = 2 * BARRIER_BYTES;
    static constexpr int BARRIERS_BYTES = STAGE_COUNT * PITCH;

    u32 barriers;
    u32 stage = 0;
    u32 parity = 0;  // of the number of times that it has gone round

    DEVICE u32 filled() const { return barriers + stage * PITCH; }
    DEVICE u32 emptied() const { return filled() + BARRIER_BYTES; }

    // One thread does this for each stage, and then the block must synchronise.
    DEVICE void init_stage(u32 which, int producers, int consumers) const {
        barrier_init(barriers + PITCH * which, producers);
        barrier_init(barriers + BARRIER_BYTES + PITCH * which, consumers);
        show_to_copy_engine();
    }

    DEVICE void wait_until_filled() const { barrier_wait(filled(), parity); }
    DEVICE void wait_until_emptied() const { barrier_wait(emptied(), parity ^ 1); }

    DEVICE void advance() {
        if (++stage == STAGE_COUNT) {
            stage = 0;
            parity ^= 1;
        }
    }
};

// ---- The copy engine. It moves boxes of an array, whose coordinates run from the fastest axis.

// An array and the shape of its boxes, from _kernels/tensor_maps.py. A kernel has its maps first in
// its parameters, which are a __grid_constant__.
EXPORTED struct alignas(64) TensorMap {
    char opaque[128];
};

// A box in shared memory is aligned to this, over which the widest swizzle repeats.
constexpr int BOX_ALIGNMENT = 1024;

// True in one lane of the warp. The compiler then knows that one thread issues the copies.
DEVICE bool elected() {
    u32 chosen;
    asm volatile("{.reg .pred p; elect.sync _|p, ~0; selp.u32 %0, 1, 0, p;}" : "=r"(chosen));
    return chosen;
}

DEVICE void prefetch(const TensorMap& map) {
    asm volatile("prefetch.tensormap [%0];" : : "l"(&map) : "memory");
}

// What lies outside the array arrives as zeros. The barrier counts the whole box.
DEVICE void load_box(u32 to, u32 barrier, const TensorMap& map, int i, int j, int k) {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
        " [%0], [%2, {%3, %4, %5}], [%1];"
        :
        : "r"(to), "r"(barrier), "l"(&map), "r"(i), "r"(j), "r"(k)
        : "memory");
}

// Asks for a box to be brought into the L2 cache, in which nothing can go stale.
DEVICE void prefetch_box(const TensorMap& map, int i, int j, int k) {
    asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];"
                 :
                 : "l"(&map), "r"(i), "r"(j), "r"(k)
                 : "memory");
}

// Where a convolution's window starts in its input. It may start in the padding.
struct Window {
    int image, top, left;
};

// The im2col mode: one element (down, across) of each of a run of windows, from `channel` on.
DEVICE void load_windows(u32 to, u32 barrier, const TensorMap& map, int channel, Window first,
                         u16 down, u16 across) {
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.im2col"
        ".mbarrier::complete_tx::bytes [%0], [%2, {%3, %4, %5, %6}], [%1], {%7, %8};"
        :
        : "r"(to), "r"(barrier), "l"(&map), "r"(channel), "r"(first.left), "r"(first.top),
          "r"(first.image), "h"(across), "h"(down)
        : "memory");
}

// What lies outside the array is dropped.
DEVICE void store_box(u32 from, const TensorMap& map, int i, int j) {
    asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%1, {%2, %3}], [%0];"
                 :
                 : "r"(from), "l"(&map), "r"(i), "r"(j)
                 : "memory");
    asm volatile("cp.async.bulk.commit_group;");
}

// Returns once this thread's stores have read their source.
DEVICE void wait_for_stores() { asm volatile("cp.async.bulk.wait_group.read 0;" : : : "memory"); }
