// Down needs all that up gave for its group, from every block. Meeting between the two would leave memory idle. So the
// groups are taken in two *phases*: a warp reports that it is done with up's first, goes on with the second, and only
// then needs the others to have reported too.
#pragma once

#include "experts/persistent/groups.cuh"
#include "fp8/instructions_sm90.cuh"

namespace kernelgate::experts::persistent {

// In shared memory. `blocks` is the phase's counter in global memory, which starts at 0.
class Phase {
 public:
  // For one thread. The block must then meet at a barrier.
  __device__ void prepare() { reported_ = waiting_ = 0, is_over().init(1); }

  // For each warp. The last one reports for the block.
  __device__ void report(unsigned& blocks) {
    __syncwarp();
    if (lane() == 0) {
      __threadfence_block();
      if (atomicAdd(&reported_, 1) == kWarps - 1) {
        asm volatile("fence.acq_rel.gpu; red.relaxed.gpu.global.add.u32 [%0], 1;" ::"l"(&blocks) : "memory");
      }
    }
    __syncwarp();
  }

  // For any warp. The first one watches the counter for the block.
  __device__ void wait(const unsigned& blocks) {
    if (lane() == 0 && atomicAdd(&waiting_, 1) == 0) {
      for (unsigned count = 0; count < gridDim.x;) {
        asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(count) : "l"(&blocks) : "memory");
      }
      is_over().arrive();
    }
    __syncwarp();
    is_over().wait(0);
  }

 private:
  __device__ sm90::Barrier is_over() { return {static_cast<uint32_t>(__cvta_generic_to_shared(&barrier_))}; }

  uint64_t barrier_;
  unsigned reported_, waiting_;
};

}  // namespace kernelgate::experts::persistent
