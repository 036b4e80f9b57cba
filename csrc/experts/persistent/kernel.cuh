// The whole routed block in one launch, with one block on each SM. Memory stays busy from up to down, where separate
// launches would each fill and drain. The blocks wait for each other, so the launch is cooperative.
#pragma once

#include "experts/persistent/phases.cuh"
#include "experts/persistent/warp.cuh"

namespace kernelgate::experts::persistent {

// What a block reads first, for it to ask into L2 while it waits.
__device__ __forceinline__ void prefetch_inputs(const Problem& p, const Schedule& s) {
  if (threadIdx.x < p.slots() && threadIdx.x % 16 == 0) prefetch_choice(p, threadIdx.x);
  const unsigned at = (threadIdx.x * gridDim.x + blockIdx.x) * (Lookahead::kLineBytes / sizeof(uint16_t));
  if (at < p.tokens * p.up.k) fp8::prefetch(static_cast<const uint16_t*>(p.x) + at);
  if (threadIdx.x >= kWarps * 32 - 2) sm90::prefetch_map(s.projections[threadIdx.x % 2].map);
}

template <class Reader>
__global__ void __launch_bounds__(kWarps * 32, 1)
    routed_block(const __grid_constant__ Problem p, const __grid_constant__ Schedule s) {
  using T = typename Reader::Element;
  extern __shared__ __align__(1024) uint4 shared[];
  __shared__ GroupTable table;
  __shared__ Phase phases[kPhases];
  __shared__ unsigned taken;  // of down's splits
  uint4* scratch = shared + Stages<Reader>::kBytes / sizeof(uint4);
  unsigned* counters = reinterpret_cast<unsigned*>(static_cast<T*>(p.hidden) + p.slots() * p.down.k);

  prefetch_inputs(p, s);
  if (threadIdx.x < kPhases) phases[threadIdx.x].prepare();
  if (threadIdx.x == kPhases) taken = 0;
  const unsigned number = uniform(threadIdx.x / 32);
  const Stages<Reader> stages(__cvta_generic_to_shared(shared), number);
  let_next_kernel_start();
  wait_for_previous_kernel();
  const Choice choice = Choice::of_thread(p);
  const bool meets = number == kWarps - 1;
  Meeting meeting;
  if (meets) meeting.arrive(counters);

  // The first weights are asked for before the table is filled, where their expert can be told without it.
  Splits splits(s, number, taken);
  const Step early = splits.early(p);
  if (early.phase == 0) stages.touch_inputs(s.projections[0], early);
  stages.begin(0, s, early);
  splits.expect(uniform(table.fill<T>(p, choice, scratch)));

  Warp<Reader> warp(p, s, table, splits, stages, __cvta_generic_to_shared(scratch));
  warp.start(early.phase == 0);
  if (meets) meeting.wait();
#pragma unroll 1
  for (unsigned phase = 0; phase < kPhases; ++phase) {
    warp.template run<false>(phase, [] {});
    phases[phase].report(counters[phase]);
  }
#pragma unroll 1
  for (unsigned phase = 0; phase < kPhases; ++phase) {
    warp.template run<true>(kPhases + phase, [&] { phases[phase].wait(counters[phase]); });
  }
  __syncthreads();
  warp.store_outputs(number);
}

}  // namespace kernelgate::experts::persistent
