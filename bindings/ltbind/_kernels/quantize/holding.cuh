// How the kernels that quantise along one axis load x, and compare what their threads hold.
//
// X_CODE      the code of x's type
// VALUES_FIT  whether the values fit into half of the L2 cache
#include "_kernels/include/numbers.cuh"
#include "_kernels/include/quantize.cuh"

typedef FormatOf<X_CODE> XFormat;
typedef XFormat::Stored Stored;
typedef Held<XFormat> HeldRun;

// Where x is read for the last time, it leaves the cache to the values, which are read next. If
// they do not fit anyway, that only slows the loads.
template <bool IS_READ_AGAIN>
DEVICE HeldRun load_run(const Stored* first) {
    if (IS_READ_AGAIN || !VALUES_FIT) return *(const HeldRun*)first;
    HeldRun run;
    UNROLL
    for (int i = 0; i < sizeof(run) / 16; ++i) {
        u32* word = run.part[i].word;
        asm volatile("ld.global.cs.v4.u32 {%0,%1,%2,%3}, [%4];"
                     : "=r"(word[0]), "=r"(word[1]), "=r"(word[2]), "=r"(word[3])
                     : "l"((const uint4*)first + i));
    }
    return run;
}

// The largest of the team's values. Every thread of the block must call it.
DEVICE u32 team_max(u32 value, int team) {
    __shared__ u32 of_warp[WARP_SIZE];
    value = lanes_max(value, min(team, WARP_SIZE));
    if (team <= WARP_SIZE) return value;
    if (threadIdx.x % WARP_SIZE == 0) of_warp[threadIdx.x / WARP_SIZE] = value;
    __syncthreads();
    const bool has_warp = threadIdx.x % WARP_SIZE < team / WARP_SIZE;
    return lanes_max(has_warp ? of_warp[threadIdx.x % WARP_SIZE] : 0, WARP_SIZE);
}
