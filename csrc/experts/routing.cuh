// From the router's ids to groups of slots. A slot's result does not depend on which others share its group.
#pragma once

#include "experts/problem.h"
#include "fp8/decode.cuh"

namespace kernelgate::experts {

using fp8::let_next_kernel_start;
using fp8::uniform;
using fp8::wait_for_previous_kernel;

constexpr unsigned kNoExpert = ~0u;

// A block that runs ahead of the previous kernel must read `PastL1`, where an older kernel may have left stale lines.
template <bool PastL1, class T>
__device__ __forceinline__ T read(const void* values, unsigned index) {
  const T* from = static_cast<const T*>(values) + index;
  if constexpr (PastL1) return __ldcg(from);
  else return *from;
}

template <bool PastL1 = false>
__device__ __forceinline__ unsigned long long id_of(const Problem& p, unsigned slot) {
  return p.wide_ids ? read<PastL1, unsigned long long>(p.ids, slot) : read<PastL1, unsigned>(p.ids, slot);
}

__device__ __forceinline__ unsigned expert_named(const Problem& p, unsigned long long id) {
  return id < p.experts ? id : kNoExpert;
}

template <bool PastL1 = false>
__device__ __forceinline__ unsigned expert_of(const Problem& p, unsigned slot) {
  return expert_named(p, id_of<PastL1>(p, slot));
}

template <class T>
__device__ __forceinline__ float weight_of(const Problem& p, unsigned slot) {
  return p.wide_weights ? read<true, float>(p.weights, slot) : static_cast<float>(read<true, T>(p.weights, slot));
}

__device__ __forceinline__ void prefetch_choice(const Problem& p, unsigned slot) {
  fp8::prefetch(static_cast<const char*>(p.ids) + slot * (p.wide_ids ? 8 : 4));
  fp8::prefetch(static_cast<const char*>(p.weights) + slot * (p.wide_weights ? 4 : 2));
}

// Slots of one expert. Lane i of a warp holds the i-th, and the lanes past the last one hold the first.
struct Group {
  unsigned count, own_slot;

  __device__ unsigned slot(unsigned member) const { return __shfl_sync(~0u, own_slot, member); }
};

// Unsorted slots. A group belongs to its first slot, and each warp finds that out for itself.
class Choices {
 public:
  // For all of the block's threads, which must then meet at a barrier.
  template <bool PastL1>
  __device__ void load(const Problem& p) {
#pragma unroll 1
    for (unsigned slot = threadIdx.x; slot < p.slots(); slot += blockDim.x) experts_[slot] = expert_of<PastL1>(p, slot);
  }

  __device__ unsigned expert(unsigned slot) const { return experts_[slot]; }

  __device__ bool starts_group(const Problem& p, unsigned slot, unsigned expert) const {
    if (expert == kNoExpert) return false;
    unsigned earlier = 0;
#pragma unroll 1
    for (unsigned first = 0; first < slot; first += 32) earlier += __popc(matches(first, slot, expert));
    return earlier == 0 || (earlier >= p.group_size && earlier % p.group_size == 0);
  }

  __device__ Group group(const Problem& p, unsigned slot, unsigned expert) const {
    Group group{1, slot};
#pragma unroll 1
    for (unsigned first = slot + 1; first < p.slots(); first += 32) {
      for (unsigned found = matches(first, p.slots(), expert); found && group.count < p.group_size;
           found &= found - 1) {
        if (threadIdx.x % 32 == group.count++) group.own_slot = first + __ffs(found) - 1;
      }
    }
    return group;
  }

 private:
  // A bit for each of 32 slots.
  __device__ unsigned matches(unsigned first, unsigned end, unsigned expert) const {
    const unsigned slot = first + threadIdx.x % 32;
    return __ballot_sync(~0u, slot < end && experts_[slot] == expert);
  }

  unsigned experts_[kMostUnsortedSlots];
};

}  // namespace kernelgate::experts
