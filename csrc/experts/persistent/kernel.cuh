// The whole routed block in one launch, with one block on each SM. Memory stays busy from up to down, where separate
// launches would each fill and drain. The blocks wait for each other, so the launch is cooperative.
#pragma once

#include <cooperative_groups.h>

#include "experts/activation.cuh"
#include "experts/persistent/readers.cuh"

namespace kernelgate::experts::persistent {

// Shared memory beside the stages: for the masks, then for each warp's sums of two tasks of up, and then for all the
// block's sums of down.
inline size_t scratch_bytes(const Problem& p, const Projection& down) {
  const size_t of_down = size_t{p.slots()} * down.splits.value * down.tasks.value * fp8::kGroupRows * sizeof(float2);
  return std::max({ceil_div(GroupTable::mask_words(p), 4) * sizeof(uint4), 2 * kWarps * 32 * sizeof(float4), of_down});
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
  __device__ Warp(const Problem& p, const Schedule& s, const GroupTable& table, unsigned groups, uint32_t memory)
      : p_(p), s_(s), table_(table), stages_(memory, s, table, groups),
        sums_(__cvta_shared_to_generic(memory + Stages<Reader>::kBytes)) {}

  template <bool Down>
  __device__ void run(unsigned groups) {
    const Projection& own = s_.projections[Down];
    const unsigned split = own.split();
    Tasks tasks(s_, Down, groups);
    if (!tasks.are_left()) return;
    Inputs x{static_cast<const uint16_t*>(Down ? p_.hidden : p_.x)};
    Columns columns = first_columns<Down>(tasks.current, split);
    x.load_all(columns);
#pragma unroll 1
    while (tasks.are_left()) {
      const Task task(own, table_, tasks.current);
      Factors factors;
      if (own.w.per_row || own.w.bias) load_factors(factors, own, task);
      tasks.current += own.teams;
      const Columns of_next_task = first_columns<Down>(min(tasks.current, tasks.end - 1), split);
      const auto places = Reader::places(own, task);
      Sums sums = {};
      unsigned step = split;
#pragma unroll 1
      do {
        const bool is_last = step + own.splits.value >= own.steps;
        const Columns next = is_last ? of_next_task : columns.moved_by(own.splits.value * Inputs::kStepColumns);
        Reader::template multiply<Down>(sums, own, places, stages_.wait(), step, x, columns, next);
        stages_.refill(s_, table_);
        columns = next, step += own.splits.value;
      } while (step < own.steps);
      Reader::order_rows(sums);
      if constexpr (Down) keep(sums, factors, task, split);
      else activate_and_store(sums, factors, task, split);
    }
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
        const float2 sums = static_cast<const float2*>(sums_)[term * width + number * fp8::kGroupRows + r];
        total.x += sums.x * table_.weights[slot], total.y += sums.y * table_.weights[slot];
      }
#pragma unroll
      for (unsigned apart = 8; apart < 32; apart *= 2) {
        total.x += __shfl_xor_sync(~0u, total.x, apart), total.y += __shfl_xor_sync(~0u, total.y, apart);
      }
      if (const unsigned half = lane() / 8; half < 2 && first_half + half < down.end_of_halves()) {
        const unsigned row = Reader::row(down, Task(down, table_, number), half, r);
        static_cast<T*>(p_.y)[token * down.w.n + row] = static_cast<T>(half ? total.y : total.x);
      }
    }
  }

 private:
  // Lanes without a token all read the same few inputs, and their sums are dropped.
  template <bool Down>
  __device__ Columns first_columns(unsigned task, unsigned step) const {
    const Projection& own = s_.projections[Down];
    const Group group = table_.groups[own.tasks.into(task)];
    const bool has_token = lane() / 4 < group.count();
    const unsigned slot = table_.members[group.first_slot()][has_token ? lane() / 4 : 0];
    const unsigned start = (Down ? slot : s_.top_k.into(slot)) * own.w.k;
    return {start + step * Inputs::kStepColumns + lane() % 4 * Inputs::kLaneColumns,
            start + (has_token ? own.w.k - Inputs::kLaneColumns : 0)};
  }

  __device__ void load_factors(Factors& factors, const Projection& own, const Task& task) const {
    const Stack& w = own.w;
#pragma unroll
    for (unsigned half = 0; half < 2; ++half) {
      const unsigned expert = task.group.expert(), row = Reader::row(own, task, half, lane() / 4);
      if (w.per_row) factors.scales[half] = w.scales[expert * w.expert_scales + row * w.row_scales];
      if (w.bias) factors.biases[half] = static_cast<const uint16_t*>(w.bias)[expert * w.n + row];
    }
  }

  // A team's warps take turns to add their sums up, while the others go on.
  __device__ void activate_and_store(Sums& sums, const Factors& factors, const Task& task, unsigned split) {
    const Projection& up = s_.projections[0];
    const unsigned splits = up.splits.value, member = lane() % 4 * 2, count = task.group.count();
    float4* own = static_cast<float4*>(sums_) + turn_ % 2 * kWarps * 32 + threadIdx.x;
    const bool adds = turn_ - up.splits.into(turn_) * splits == split;
    ++turn_;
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
            Reader::place_in_hidden(Reader::row(up, task, 0, lane() / 4) >> (up.rows_apart - 1));
#pragma unroll 1
    for (unsigned token = 0; token < min(2, count - member); ++token, sums[0] = sums[1], sums[2] = sums[3]) {
      const float gate = factors.applied_to(sums[0], 0, up.w), other = factors.applied_to(sums[2], 1, up.w);
      to[table_.members[task.group.first_slot()][member + token] * p_.down.k] =
          static_cast<T>(activate(p_, gate, other));
    }
  }

  __device__ void keep(const Sums& sums, const Factors& factors, const Task& task, unsigned split) const {
    const Projection& down = s_.projections[1];
#pragma unroll
    for (unsigned token = 0; token < 2; ++token) {
      const unsigned member = lane() % 4 * 2 + token;
      if (member >= task.group.count()) continue;
      const unsigned term = table_.members[task.group.first_slot()][member] * down.splits.value + split;
      static_cast<float2*>(sums_)[(term * down.tasks.value + task.number) * fp8::kGroupRows + lane() / 4] = {
          factors.applied_to(sums[token], 0, down.w, split == 0),
          factors.applied_to(sums[token + 2], 1, down.w, split == 0)};
    }
  }

  const Problem& p_;
  const Schedule& s_;
  const GroupTable& table_;
  Stages<Reader> stages_;
  void* const sums_;
  unsigned turn_ = 0;
};

template <class Reader>
__global__ void __launch_bounds__(kWarps * 32, 1)
    routed_block(const __grid_constant__ Problem p, const __grid_constant__ Schedule s) {
  using T = typename Reader::Element;
  extern __shared__ __align__(1024) uint4 shared[];
  __shared__ GroupTable table;
  const uint32_t memory = __cvta_generic_to_shared(shared);
  uint4* scratch = shared + Stages<Reader>::kBytes / sizeof(uint4);

  Stages<Reader>::prepare(memory);
  let_next_kernel_start();
  wait_for_previous_kernel();
  const Choice choice = Choice::of_thread(p);
  if (threadIdx.x == kWarps * 32 - 1)
    sm90::prefetch_map(s.projections[0].map), sm90::prefetch_map(s.projections[1].map);
  const unsigned groups = table.fill<T>(p, choice, scratch);
  Warp<Reader> warp(p, s, table, groups, memory);
  warp.template run<false>(groups);
  cooperative_groups::this_grid().sync();
  warp.template run<true>(groups);
  __syncthreads();
  warp.store_outputs();
}

}  // namespace kernelgate::experts::persistent
