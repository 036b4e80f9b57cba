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

// Addresses in shared memory.
struct Stage {
  uint32_t codes, scales;
};

template <unsigned Bytes>
__device__ __forceinline__ void begin_copy(uint32_t to, const void* from, bool wanted) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %3, 0; @p cp.async.ca.shared.global [%0], [%1], %2; }" ::"r"(to),
               "l"(from), "n"(Bytes), "r"(uint32_t{wanted})
               : "memory");
}

// `Reader` is one of readers.cuh. A `turn` counts the warp's steps.
template <class Reader>
class Stages {
 public:
  static constexpr unsigned kBytes = kCodeBytes + kWarps * kStages * (Reader::kScaleBytes + sizeof(uint64_t));

  // For the whole block, which must then meet at a barrier.
  __device__ explicit Stages(uint32_t memory) : memory_(memory) {
    sm90::settle(memory_);
    if (!sm90::elect_one()) return;
    for (unsigned turn = 0; turn < kStages; ++turn) barrier(turn).init(1);
    sm90::publish_barriers();
  }

  // Once the turn before has been waited for.
  __device__ void begin(unsigned turn, const Schedule& s, const Step& step) const {
    if (!step.group.bits) return;
    if (step.is_down()) copy(turn, s.projections[1], step);
    else copy(turn, s.projections[0], step);
  }

  __device__ Stage wait(unsigned turn) const {
    barrier(turn).wait(turn / kStages % 2);
    asm volatile("cp.async.wait_all;" ::: "memory");
    __syncwarp();
    return stage(turn);
  }

 private:
  __device__ unsigned index(unsigned turn) const { return first_ + turn % kStages; }

  __device__ sm90::Barrier barrier(unsigned turn) const {
    return {memory_ + kCodeBytes + kWarps * kStages * Reader::kScaleBytes + index(turn) * 8};
  }

  __device__ Stage stage(unsigned turn) const {
    return {memory_ + index(turn) * 2 * kHalfBytes, memory_ + kCodeBytes + index(turn) * Reader::kScaleBytes};
  }

  __device__ void copy(unsigned turn, const Projection& own, const Step& step) const {
    Reader::copy_scales(stage(turn).scales, own, step);
    if (sm90::elect_one()) {
      barrier(turn).arrive_and_expect(2 * kHalfBytes);
#pragma unroll
      for (unsigned half = 0; half < 2; ++half) {
        const uint3 box = Reader::box(step.index(), step.half(half), step.group.expert());
        sm90::copy_box(stage(turn).codes + half * kHalfBytes, own.map, box, barrier(turn), fp8::kEvictFirst);
      }
    }
    if (own.w.per_row && step.ends_task() && threadIdx.x % 16 == 0) {
      const unsigned row = Reader::row(own, step, threadIdx.x / 16 % 2, 0);
      fp8::prefetch(own.w.scales + (step.group.expert() * own.w.expert_scales + row * own.w.row_scales));
    }
  }

  uint32_t memory_;
  const unsigned first_ = uniform(threadIdx.x / 32) * kStages;
};

}  // namespace kernelgate::experts::persistent
