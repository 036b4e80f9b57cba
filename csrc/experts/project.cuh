// One projection for every group. A block takes a few rows of one group's expert, and its warps split the columns.
// Their sums are added in a fixed order. A `Gated` one applies the activation, and writes `hidden`. The other is down,
// for sorted slots, and writes `products`.
#pragma once

#include "experts/activation.cuh"
#include "experts/product.cuh"
#include "experts/routing.cuh"

namespace kernelgate::experts {

// What the blocks read first, for one warp to ask into L2 while it waits. The first slots each take one token of x.
template <class T>
__device__ __forceinline__ void prefetch_slot(const Problem& p, unsigned slot) {
  constexpr unsigned kLineValues = Lookahead::kLineBytes / sizeof(T);
  const unsigned lane = threadIdx.x % 32;
  if (lane == 0) prefetch_choice(p, slot);
#pragma unroll 1
  for (unsigned column = lane * kLineValues; slot < p.tokens && column < p.up.k; column += 32 * kLineValues) {
    fp8::prefetch(static_cast<const T*>(p.x) + (slot * p.up.k + column));
  }
}

template <class Work, bool Gated, unsigned Warps>
__global__ void __launch_bounds__(Warps * 32, 1) project(const Problem p, const Plan plan) {
  using T = typename Work::T;
  constexpr unsigned kHalfRows = Work::kHalfRows, kFloats = Work::kFloats;
  extern __shared__ float warp_sums[];  // [warps][group_size][kFloats]
  __shared__ Choices choices;

  const Stack& w = Gated ? p.up : p.down;
  const unsigned lane = threadIdx.x % 32, warp = uniform(threadIdx.x / 32), split = warp % plan.splits;
  const unsigned tile = (blockIdx.x * plan.warps + warp) / plan.splits;
  const RowNumbers rows = Gated ? RowNumbers{tile * kHalfRows * p.gate_to_gate, p.gate_to_up, p.gate_to_gate}
                                : RowNumbers{2 * tile * kHalfRows, kHalfRows};

  // The gate's kernel lets the next one start only once everything before it has ended. So down can find its group
  // and load its first weights while that kernel still runs.
  if (Gated) {
    if (fp8::kStartsEarly && !p.groups && blockIdx.x == 0 && warp == 0) prefetch_slot<T>(p, blockIdx.y);
    wait_for_previous_kernel();
  }
  let_next_kernel_start();

  SortedGroup sorted;
  const bool is_sorted = !Gated || p.groups;
  if (is_sorted) {
    const uint4 words = read<!Gated, uint4>(p.groups, blockIdx.y);
    sorted = {words.x, words.y, words.z, 0};
  } else {
    choices.load<false>(p);
    __syncthreads();
    sorted.expert = choices.expert(blockIdx.y);
    sorted.count = choices.starts_group(p, blockIdx.y, sorted.expert);
  }
  if (sorted.count == 0) return wait_for_previous_kernel();
  const unsigned expert = uniform(sorted.expert);
  Work work(w, expert, rows, split, std::bool_constant<!Gated>{});
  const Group group =
      is_sorted ? Group{sorted.count, read<!Gated, unsigned>(p.order, sorted.first + (lane < sorted.count ? lane : 0))}
                : choices.group(p, blockIdx.y, expert);
  if (!Gated) wait_for_previous_kernel();
  work.run(w, plan.splits, Gated ? p.x : p.hidden, Gated ? group.own_slot / p.top_k : group.own_slot);

#if __CUDA_ARCH__ >= 900
  if (Gated && plan.prefetch_bytes && threadIdx.x == 0) {
    const size_t share = p.down.bytes_of_codes() / gridDim.x / 16 * 16;
    fp8::prefetch(p.down.codes + expert * p.down.expert_bytes + blockIdx.x * share, plan.prefetch_bytes);
  }
#endif

  work.finish(group.count, [&](unsigned member, unsigned half, unsigned row, float sum) {
    warp_sums[(warp * p.group_size + member) * kFloats + half * kHalfRows + row] = sum;
  });
  __syncthreads();
  for (unsigned first = split * 32; first < group.count * kHalfRows; first += plan.splits * 32) {
    const unsigned member = (first + lane) / kHalfRows, row = lane % kHalfRows, slot = group.slot(member);
    if (member >= group.count) continue;
    const float* sums = warp_sums + ((warp - split) * p.group_size + member) * kFloats + row;
    float halves[2] = {};
#pragma unroll 4
    for (unsigned other = 0; other < plan.splits; ++other, sums += p.group_size * kFloats) {
      halves[0] += sums[0], halves[1] += sums[kHalfRows];
    }
#pragma unroll
    for (unsigned half = 0; half < 2; ++half) {
      const unsigned own = rows.at(half, row);
      halves[half] = Work::scaled(halves[half], w, expert, own) + Work::bias(w, expert, own);
      if (!Gated) p.products[slot * w.n + own] = halves[half];
    }
    if (Gated) {
      const float activation = activate(p, halves[0], halves[1]);
      static_cast<T*>(p.hidden)[slot * p.down.k + tile * kHalfRows + row] = static_cast<T>(activation);
    }
  }
}

}  // namespace kernelgate::experts
