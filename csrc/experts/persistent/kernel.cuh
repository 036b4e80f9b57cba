// The whole routed block in one launch, with one block on each SM. Memory stays busy from up to down, where separate
// launches would each fill and drain. The blocks wait for each other, so the launch is cooperative.
#pragma once

#include <cooperative_groups.h>

#include "experts/activation.cuh"
#include "experts/persistent/phases.cuh"
#include "experts/persistent/readers.cuh"

namespace kernelgate::experts::persistent {

constexpr unsigned kUpSumsBytes = 2 * kWarps * 32 * sizeof(float4);  // each warp's, of two tasks

// Shared memory beside the stages: first for the masks, and then for up's sums and all the block's sums of down.
inline size_t scratch_bytes(const Problem& p, const Projection& down) {
  const size_t of_down = size_t{p.slots()} * down.splits.value * down.tasks.value * fp8::kGroupRows * sizeof(float2);
  return std::max(ceil_div(GroupTable::mask_words(p), 4) * sizeof(uint4), kUpSumsBytes + of_down);
}

template <class Reader>
class Warp {
  using T = typename Reader::Element;
  using Inputs = typename Reader::Inputs;

  // Of a lane's row in each half.
  struct Factors {
    float scales[2] = {1.0f, 1.0f};
    uint32_t biases[2] = {0x8000, 0x8000};  // as the bits of a T, which start as -0

    __device__ float applied_to(float sum, unsigned half, const Stack& w, bool adds_bias = true) const {
      const uint16_t bias = adds_bias ? biases[half] : 0x8000;
      return __fmaf_rn(__fmul_rn(sum, __fmul_rn(scales[half], w.tiles.global_factor)), Reader::kFactorOnSums,
                       reinterpret_cast<const T&>(bias));
    }
  };

 public:
  __device__ Warp(const Problem& p, const Schedule& s, const GroupTable& table, unsigned groups,
                  const Stages<Reader>& stages, uint4* scratch)
      : p_(p), s_(s), table_(table), stages_(stages), steps_(s, table, groups),
        up_sums_(reinterpret_cast<float4*>(scratch)),
        down_sums_(reinterpret_cast<float2*>(scratch + kUpSumsBytes / sizeof(uint4))) {}

  __device__ void start() { stages_.begin(0, s_, step_ = steps_.number(0)); }

  // To the end of the first so many groups. `before` is called first, unless the warp has nothing to do there.
  template <bool Down, class Callback>
  __device__ void run(unsigned groups, Callback before) {
    const Projection& own = s_.projections[Down];
    const unsigned end = steps_.through(Down, groups), split = own.split();
    if (turn_ == end) return;
    before();
    Inputs x{static_cast<const uint16_t*>(Down ? p_.hidden : p_.x)};
    Columns columns = columns_of<Down>(step_, true);
    x.load_all(columns);
    Sums sums = {};
#pragma unroll 1
    do {
      const Step next = steps_.number(turn_ + 1);
      const Columns next_columns = columns_of<Down>(next, turn_ + 1 < end);
      Factors factors;
      if (step_.ends_task() && (own.w.per_row || own.w.bias)) load_factors(factors, own);
      const Stage stage = stages_.wait(turn_);
      stages_.begin(++turn_, s_, next);
      Reader::template multiply<Down>(sums, own, Reader::places(own, step_), stage, step_.index(), x, columns,
                                      next_columns);
      if (step_.ends_task()) {
        Reader::order_rows(sums);
        if constexpr (Down) keep(sums, factors, split);
        else activate_and_store(sums, factors, split);
        sums[0] = sums[1] = sums[2] = sums[3] = 0;
      }
      step_ = next, columns = next_columns;
    } while (turn_ < end);
  }

  // After the block's last task: each token's slots are weighted, and added in a fixed order.
  __device__ void store_outputs() const {
    const Projection& down = s_.projections[1];
    const unsigned terms = p_.top_k * down.splits.value, width = down.tasks.value * fp8::kGroupRows, r = lane() % 8;
#pragma unroll 1
    for (unsigned index = uniform(threadIdx.x / 32); index < p_.tokens * down.tasks.value; index += kWarps) {
      const unsigned token = down.tasks.into(index), number = index - token * down.tasks.value;
      const unsigned first_half = blockIdx.x * down.block_halves + 2 * number;
      if (first_half >= down.end_of_halves()) continue;
      float2 total{};
#pragma unroll 2
      for (unsigned term = token * terms + lane() / 8; term < (token + 1) * terms; term += 4) {
        const unsigned slot = down.splits.into(term);
        if (!table_.has_expert[slot]) continue;
        const float2 sums = down_sums_[term * width + number * fp8::kGroupRows + r];
        total.x += sums.x * table_.weights[slot], total.y += sums.y * table_.weights[slot];
      }
#pragma unroll
      for (unsigned apart = 8; apart < 32; apart *= 2) {
        total.x += __shfl_xor_sync(~0u, total.x, apart), total.y += __shfl_xor_sync(~0u, total.y, apart);
      }
      if (const unsigned half = lane() / 8; half < 2 && first_half + half < down.end_of_halves()) {
        const unsigned row = Reader::row(down, Step::of(s_, true, {}, number, 0), half, r);
        static_cast<T*>(p_.y)[token * down.w.n + row] = static_cast<T>(half ? total.y : total.x);
      }
    }
  }

 private:
  template <bool Down>
  __device__ Columns columns_of(const Step& step, bool wanted) const {
    const unsigned k = s_.projections[Down].w.k, slot = table_.members[step.group.first_slot()][lane() / 4];
    const unsigned start = (Down ? slot : s_.top_k.into(slot)) * k;
    return {start + step.index() * Inputs::kStepColumns + lane() % 4 * Inputs::kLaneColumns,
            start + k - Inputs::kLaneColumns, wanted && lane() / 4 < step.group.count()};
  }

  __device__ void load_factors(Factors& factors, const Projection& own) const {
    const Stack& w = own.w;
#pragma unroll
    for (unsigned half = 0; half < 2; ++half) {
      const unsigned expert = step_.group.expert(), row = Reader::row(own, step_, half, lane() / 4);
      if (w.per_row) factors.scales[half] = w.scales[expert * w.expert_scales + row * w.row_scales];
      if (w.bias) factors.biases[half] = static_cast<const uint16_t*>(w.bias)[expert * w.n + row];
    }
  }

  // A team's warps take turns to add their sums up, while the others go on.
  __device__ void activate_and_store(Sums& sums, const Factors& factors, unsigned split) {
    const Projection& up = s_.projections[0];
    const unsigned splits = up.splits.value, member = lane() % 4 * 2, count = step_.group.count();
    float4* own = up_sums_ + up_tasks_ % 2 * kWarps * 32 + threadIdx.x;
    const bool adds = up_tasks_ - up.splits.into(up_tasks_) * splits == split;
    ++up_tasks_;
    if (splits > 1) {
      if (member < count) *own = {sums[0], sums[1], sums[2], sums[3]};
      asm volatile("bar.sync %0, %1;" ::"r"(1 + up.splits.into(threadIdx.x / 32)), "r"(splits * 32) : "memory");
    }
    if (!adds || member >= count) return;
    if (splits > 1) {
      sums[0] = sums[1] = sums[2] = sums[3] = 0;
#pragma unroll 1
      for (const float4 *from = own - split * 32, *end = from + splits * 32; from < end; from += 32) {
        sums[0] += from->x, sums[1] += from->y, sums[2] += from->z, sums[3] += from->w;
      }
    }
    T* to = static_cast<T*>(p_.hidden) +
            Reader::place_in_hidden(Reader::row(up, step_, 0, lane() / 4) >> (up.rows_apart - 1));
#pragma unroll 1
    for (unsigned token = 0; token < min(2, count - member); ++token, sums[0] = sums[1], sums[2] = sums[3]) {
      const float gate = factors.applied_to(sums[0], 0, up.w), other = factors.applied_to(sums[2], 1, up.w);
      to[table_.members[step_.group.first_slot()][member + token] * p_.down.k] =
          static_cast<T>(activate(p_, gate, other));
    }
  }

  __device__ void keep(const Sums& sums, const Factors& factors, unsigned split) const {
    const Projection& down = s_.projections[1];
#pragma unroll
    for (unsigned token = 0; token < 2; ++token) {
      const unsigned member = lane() % 4 * 2 + token;
      if (member >= step_.group.count()) continue;
      const unsigned term = table_.members[step_.group.first_slot()][member] * down.splits.value + split;
      down_sums_[(term * down.tasks.value + step_.task()) * fp8::kGroupRows + lane() / 4] = {
          factors.applied_to(sums[token], 0, down.w, split == 0),
          factors.applied_to(sums[token + 2], 1, down.w, split == 0)};
    }
  }

  const Problem& p_;
  const Schedule& s_;
  const GroupTable& table_;
  const Stages<Reader>& stages_;
  Steps steps_;
  float4* const up_sums_;
  float2* const down_sums_;
  Step step_;
  unsigned turn_ = 0, up_tasks_ = 0;
};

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
  uint4* scratch = shared + Stages<Reader>::kBytes / sizeof(uint4);
  unsigned* counters = reinterpret_cast<unsigned*>(static_cast<T*>(p.hidden) + p.slots() * p.down.k);

  prefetch_inputs(p, s);
  if (threadIdx.x < kPhases) phases[threadIdx.x].prepare();
  const Stages<Reader> stages(__cvta_generic_to_shared(shared));
  let_next_kernel_start();
  wait_for_previous_kernel();
  const Choice choice = Choice::of_thread(p);
  if (blockIdx.x == 0 && threadIdx.x < kPhases) counters[threadIdx.x] = 0;
  const unsigned groups = table.fill<T>(p, choice, scratch);

  // The blocks meet once, for the counters' sake, while their first weights load. The first warp speaks for the block,
  // so it must not wait behind copies of its own.
  const auto grid = cooperative_groups::this_grid();
  auto arrival = grid.barrier_arrive();
  Warp<Reader> warp(p, s, table, groups, stages, scratch);
  const bool is_first = uniform(threadIdx.x / 32) == 0;
  if (!is_first) warp.start();
  grid.barrier_wait(std::move(arrival));
  if (is_first) warp.start();

#pragma unroll 1
  for (unsigned phase = 0; phase < kPhases; ++phase) {
    warp.template run<false>(groups * (phase + 1) / kPhases, [] {});
    phases[phase].report(counters[phase]);
  }
#pragma unroll 1
  for (unsigned phase = 0; phase < kPhases; ++phase) {
    warp.template run<true>(groups * (phase + 1) / kPhases, [&] { phases[phase].wait(counters[phase]); });
  }
  __syncthreads();
  warp.store_outputs();
}

}  // namespace kernelgate::experts::persistent
