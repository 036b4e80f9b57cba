// Sorts many slots into groups, in a launch of its own.
#pragma once

#include "experts/routing.cuh"

namespace kernelgate::experts {

constexpr int kSortingWarps = 32;

// One block fills `groups` and `order`. The groups that are left over are empty.
__global__ void __launch_bounds__(kSortingWarps * 32) sort(const Problem p) {
  constexpr unsigned kThreads = kSortingWarps * 32;
  extern __shared__ unsigned counters[];  // for each expert: first its slots, and then its next place in `order`
  __shared__ unsigned places_taken, groups_taken;

  for (unsigned expert = threadIdx.x; expert < p.experts; expert += kThreads) counters[expert] = 0;
  if (threadIdx.x == 0) places_taken = groups_taken = 0;
  let_next_kernel_start();
  wait_for_previous_kernel();
  __syncthreads();
  for (unsigned slot = threadIdx.x; slot < p.slots(); slot += kThreads) {
    if (const unsigned expert = expert_of(p, slot); expert != kNoExpert) atomicAdd(&counters[expert], 1);
  }
  __syncthreads();
  for (unsigned expert = threadIdx.x; expert < p.experts; expert += kThreads) {
    const unsigned count = counters[expert];
    if (count == 0) continue;
    const unsigned first = counters[expert] = atomicAdd(&places_taken, count);
    SortedGroup* group = p.groups + atomicAdd(&groups_taken, ceil_div(count, p.group_size));
    for (unsigned done = 0; done < count; done += p.group_size) {
      *group++ = {expert, first + done, min(p.group_size, count - done), 0};
    }
  }
  __syncthreads();
  for (unsigned group = groups_taken + threadIdx.x; group < p.most_groups; group += kThreads) p.groups[group] = {};
  for (unsigned slot = threadIdx.x; slot < p.slots(); slot += kThreads) {
    const unsigned expert = expert_of(p, slot);
    if (expert != kNoExpert) p.order[atomicAdd(&counters[expert], 1)] = slot;
  }
}

}  // namespace kernelgate::experts
