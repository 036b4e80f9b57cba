// Down needs all that up gave for its group, from every block. Meeting between the two would leave memory idle. So the
// groups are taken in two *phases*: a warp reports that it is done with up's first, goes on with the second, and only
// then needs the others to have reported too.
#pragma once

#include <cooperative_groups.h>

#include "experts/persistent/groups.cuh"
#include "fp8/instructions_sm90.cuh"

namespace kernelgate::experts::persistent {

__device__ __forceinline__ unsigned load_acquiring(const unsigned& word) {
  unsigned value;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(&word) : "memory");
  return value;
}

// The phases' counters are in a workspace that may hold anything. So the first block clears them, and one warp of each
// block meets the others before the block's first report. That is the grid's own barrier, whose word changes its top
// bit once all have arrived. `grid_group::sync` would hold up every warp.
class Meeting {
 public:
  __device__ void arrive(unsigned* counters) {
    if (lane() > 0) return;
    if (blockIdx.x > 0) {
      asm volatile("atom.relaxed.gpu.global.add.u32 %0, [%1], 1;" : "=r"(before_) : "l"(word()) : "memory");
      return;
    }
    for (unsigned phase = 0; phase < kPhases; ++phase) counters[phase] = 0;
    asm volatile("atom.release.gpu.global.add.u32 %0, [%1], %2;"
                 : "=r"(before_)
                 : "l"(word()), "r"((1u << 31) - (gridDim.x - 1))
                 : "memory");
  }

  __device__ void wait() const {
    const unsigned before = uniform(before_);
    while (__any_sync(~0u, (load_acquiring(*word()) ^ before) >> 31 == 0)) {}
  }

 private:
  static __device__ unsigned* word() { return &cooperative_groups::details::get_grid_workspace()->barrier; }

  unsigned before_ = 0;
};

// In shared memory. `blocks` is the phase's counter in global memory, which starts at 0.
class Phase {
 public:
  // For one thread. The block must then meet at a barrier.
  __device__ void prepare() { reported_ = waiting_ = 0, is_reported().init(1), is_over().init(1); }

  // For each warp. The last one reports for the block.
  __device__ void report(unsigned& blocks) {
    __syncwarp();
    if (lane() == 0) {
      __threadfence_block();
      if (atomicAdd(&reported_, 1) == kWarps - 1) {
        asm volatile("fence.acq_rel.gpu; red.relaxed.gpu.global.add.u32 [%0], 1;" ::"l"(&blocks) : "memory");
        is_reported().arrive();
      }
    }
    __syncwarp();
  }

  // For any warp. The first one watches the counter for the block. All its lanes do, since after a loop of only one
  // the compiler would no longer count on a warp's lanes being together.
  __device__ void wait(const unsigned& blocks) {
    if (uniform(lane() == 0 ? atomicAdd(&waiting_, 1) : 0) == 0) {
      is_reported().wait(0);  // and so the counter has been cleared
      while (__any_sync(~0u, load_acquiring(blocks) < gridDim.x)) {}
      if (lane() == 0) is_over().arrive();
    }
    is_over().wait(0);
  }

 private:
  __device__ sm90::Barrier is_reported() { return {static_cast<uint32_t>(__cvta_generic_to_shared(barriers_))}; }
  __device__ sm90::Barrier is_over() { return {is_reported().address + 8}; }

  uint64_t barriers_[2];
  unsigned reported_, waiting_;
};

}  // namespace kernelgate::experts::persistent
