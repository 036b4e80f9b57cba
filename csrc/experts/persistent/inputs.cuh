// A warp's inputs. A load waits behind the weights that are on their way, so each chunk's registers are loaded again as
// soon as they have been used.
#pragma once

#include "experts/persistent/groups.cuh"

namespace kernelgate::experts::persistent {

// Where a lane's inputs for a step start. Those past its token's last repeat it, and meet codes of zero.
struct Columns {
  unsigned first, last;
  bool exist;  // or else the lane has no token, keeps what it holds, and its sums are dropped

  __device__ Columns moved_by(unsigned columns) const { return {first + columns, last, exist}; }
};

template <unsigned LaneColumns, unsigned Chunks>
struct InputsAhead {
  static constexpr unsigned kLaneColumns = LaneColumns, kStepColumns = 16 * LaneColumns;

  const uint16_t* inputs;
  uint32_t pairs[Chunks][LaneColumns / 2] = {};

  // They are volatile so that they stay where they are.
  __device__ void load(unsigned chunk, const Columns& columns) {
    const uint16_t* from = inputs + min(columns.first + chunk * 4 * LaneColumns, columns.last);
#pragma unroll
    for (unsigned i = 0; i < LaneColumns / 2; i += 4) {
      uint32_t* to = pairs[chunk] + i;
      asm volatile("{ .reg .pred p; setp.ne.u32 p, %5, 0; @p ld.global.v4.u32 {%0, %1, %2, %3}, [%4]; }"
                   : "+r"(to[0]), "+r"(to[1]), "+r"(to[2]), "+r"(to[3])
                   : "l"(from + 2 * i), "r"(uint32_t{columns.exist}));
    }
  }

  __device__ void load_all(const Columns& columns) {
#pragma unroll
    for (unsigned chunk = 0; chunk < Chunks; ++chunk) load(chunk, columns);
  }
};

}  // namespace kernelgate::experts::persistent
