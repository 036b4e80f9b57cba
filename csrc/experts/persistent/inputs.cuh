// A warp's inputs. A load waits behind the weights that are on their way, so registers are loaded again as soon as they
// have been used.
#pragma once

#include "experts/persistent/schedule.cuh"

namespace kernelgate::experts::persistent {

// Where the inputs of a lane's token start. A lane that has none keeps what it holds, and its sums are dropped.
constexpr unsigned kNoToken = ~0u;

template <unsigned Columns>
struct Inputs {
  uint32_t pairs[Columns / 2] = {};

  // Columns past the token's last repeat it, and meet codes of zero. The loads are volatile so that they stay where
  // they are.
  __device__ void load(const Projection& own, unsigned start, unsigned column) {
    const uint16_t* from = own.inputs + (start + min(column, own.w.k - Columns));
    if (start == kNoToken) return;
#pragma unroll
    for (unsigned i = 0; i < Columns / 2; i += 4) {
      asm volatile("ld.global.v4.u32 {%0, %1, %2, %3}, [%4];"
                   : "=r"(pairs[i]), "=r"(pairs[i + 1]), "=r"(pairs[i + 2]), "=r"(pairs[i + 3])
                   : "l"(from + 2 * i));
    }
  }
};

struct Turn : Step {
  unsigned start;  // of the inputs of the lane's token
};

}  // namespace kernelgate::experts::persistent
