// A warp's steps on their way into shared memory. A copy runs one step ahead of the products: into the next task, and
// from up into down, whose weights do not depend on up. More would not keep memory busier, and every other load would
// wait behind them.
#pragma once

#include "experts/persistent/schedule.cuh"
#include "fp8/instructions_sm90.cuh"

namespace kernelgate::experts::persistent {

using sm90::shared_at;

constexpr unsigned kStages = 2;  // of each warp
constexpr unsigned kCodeBytes = kWarps * kStages * 2 * kHalfBytes;
constexpr unsigned kFactorBytes = 32 * 4;  // for each of 16 rows its scale, and then the word that holds its bias

// Addresses in shared memory.
struct Stage {
  uint32_t codes, scales, factors;
};

// What does not exist arrives as zeros.
template <unsigned Bytes>
__device__ __forceinline__ void begin_copy(uint32_t to, const void* from, bool wanted, bool exists = true) {
  asm volatile("{ .reg .pred p, q; setp.ne.u32 p, %3, 0; setp.eq.u32 q, %4, 0;"
               "@p cp.async.ca.shared.global [%0], [%1], %2, q; }" ::"r"(to),
               "l"(from), "n"(Bytes), "r"(uint32_t{wanted}), "r"(uint32_t{exists})
               : "memory");
}

// A `turn` counts the warp's steps.
template <class Reader>
class Stages {
 public:
  // Of a stage, beside its codes: its barrier, factors and scales.
  static constexpr unsigned kSmallBytes = 16 + kFactorBytes + Reader::kScaleBytes;
  static constexpr unsigned kBytes = kCodeBytes + kWarps * kStages * kSmallBytes;

  __device__ Stages(uint32_t memory, unsigned warp)
      : codes_(memory + warp * kStages * 2 * kHalfBytes), small_(memory + kCodeBytes + warp * kStages * kSmallBytes) {
    sm90::settle(codes_), sm90::settle(small_);
    if (sm90::elect_one()) {
      for (unsigned turn = 0; turn < kStages; ++turn) barrier(turn).init(1);
      sm90::publish_barriers();
    }
    __syncwarp();
  }

  // Once the turn before has been waited for.
  __device__ void begin(unsigned turn, const Schedule& s, const Step& step) const {
    if (!step.is_down()) copy(turn, s.projections[0], step);
    else if (step.phase < Step::kAfterLast) copy(turn, s.projections[1], step);
  }

  // Before the first turn's copy. The inputs are loaded only later, and would otherwise wait behind all the weights.
  // This brings them into L1, by copying a word of each 32 bytes to a place that is still unused.
  __device__ void touch_inputs(const Projection& own, const Step& step) const {
    const unsigned column = step.index * Reader::kStepColumns + lane() * 16;
    const uint16_t* from = own.inputs + (own.slots_of_input.into(step.group.first_slot()) * own.w.k + column);
    begin_copy<4>(stage(1).factors + lane() * 4, from, lane() * 16 < Reader::kStepColumns && column < own.w.k);
  }

  __device__ Stage wait(unsigned turn) const {
    barrier(turn).wait(turn / kStages % 2);
    asm volatile("cp.async.wait_all;" ::: "memory");
    __syncwarp();
    return stage(turn);
  }

 private:
  __device__ sm90::Barrier barrier(unsigned turn) const { return {small_ + turn % kStages * kSmallBytes}; }

  __device__ Stage stage(unsigned turn) const {
    const uint32_t factors = barrier(turn).address + 16;
    return {codes_ + turn % kStages * 2 * kHalfBytes, factors + kFactorBytes, factors};
  }

  __device__ void copy(unsigned turn, const Projection& own, const Step& step) const {
    Reader::copy_scales(stage(turn).scales, own, step);
    if (sm90::elect_one()) {
      const unsigned halves = step.half(0) == step.half(1) ? 1 : 2;  // the sums of a repeated half are dropped
      barrier(turn).arrive_and_expect(halves * kHalfBytes);
#pragma unroll
      for (unsigned half = 0; half < 2 && half < halves; ++half) {
        const uint3 box = Reader::box(step.index, step.half(half), step.group.expert());
        sm90::copy_box(stage(turn).codes + half * kHalfBytes, own.map, box, barrier(turn), own.l2_policy);
      }
    }
    if (own.has_factors && step.ends_task(own)) copy_factors(stage(turn).factors, own, step);
  }

  static __device__ void copy_factors(uint32_t to, const Projection& own, const Step& step) {
    const Stack& w = own.w;
    const unsigned expert = step.group.expert(), row = Reader::row(own, step, lane() / 8 % 2, lane() % 8);
    const bool of_bias = lane() >= 16;
    const unsigned word = of_bias ? (expert * w.n + row) / 2 : expert * w.expert_scales + row * w.row_scales;
    const void* words = of_bias ? w.bias : w.scales;
    begin_copy<4>(to + lane() * 4, static_cast<const uint32_t*>(words) + word, of_bias ? w.bias != nullptr : w.per_row);
  }

  uint32_t codes_, small_;
};

}  // namespace kernelgate::experts::persistent
