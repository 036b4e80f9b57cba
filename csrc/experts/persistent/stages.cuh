// A warp's steps on their way into shared memory. Copies run ahead of the products: into the next task, and from up
// into down, whose weights do not depend on up.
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

// A lane's, as offsets. A row's last step may reach past its last scale.
struct ScalesToCopy {
  unsigned next, last;
};

template <unsigned Bytes>
__device__ __forceinline__ void begin_copy(uint32_t to, const void* from, bool wanted) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %3, 0; @p cp.async.ca.shared.global [%0], [%1], %2; }" ::"r"(to),
               "l"(from), "n"(Bytes), "r"(uint32_t{wanted})
               : "memory");
}

// `Reader` is one of readers.cuh.
template <class Reader>
class Stages {
 public:
  static constexpr unsigned kBytes = kCodeBytes + kWarps * kStages * (Reader::kScaleBytes + sizeof(uint64_t));

  // For the whole block, which must then meet at a barrier.
  static __device__ void prepare(uint32_t memory) {
    const unsigned first = uniform(threadIdx.x / 32) * kStages;
    if (!sm90::elect_one()) return;
    for (unsigned stage = 0; stage < kStages; ++stage) barrier(memory, first + stage).init(1);
    sm90::publish_barriers();
  }

  __device__ Stages(uint32_t memory, const Schedule& s, const GroupTable& table, unsigned groups)
      : memory_(memory),
        groups_(groups),
        map_(&s.projections[0].map),
        tasks_(s, false, groups),
        split_(s.projections[0].split()) {
#pragma unroll 1
    for (unsigned stage = 0; stage < kStages; ++stage) refill(s, table);
    turn_ = 0;
  }

  __device__ Stage wait() const {
    barrier(memory_, index()).wait(turn_ / kStages % 2);
    asm volatile("cp.async.wait_group %0;" ::"n"(kStages - 1) : "memory");
    __syncwarp();
    return stage();
  }

  // Once the warp is done with what `wait` gave.
  __device__ void refill(const Schedule& s, const GroupTable& table) {
    __syncwarp();
    if (step_ < steps_ || begin_task(s, table)) {
      const Projection& own = s.projections[is_down_];
      if (sm90::elect_one()) {
        const sm90::Barrier done = barrier(memory_, index());
        done.arrive_and_expect(2 * kHalfBytes);
#pragma unroll
        for (unsigned half = 0; half < 2; ++half) {
          const uint3 box = Reader::box(step_, halves_[half], expert_);
          sm90::copy_box(stage().codes + half * kHalfBytes, *map_, box, done, fp8::kEvictFirst);
        }
      }
      Reader::copy_scales(stage().scales, own, scales_);
      step_ += own.splits.value, scales_.next += own.scale_stride;
    }
    asm volatile("cp.async.commit_group;" ::: "memory");
    ++turn_;
  }

 private:
  static __device__ sm90::Barrier barrier(uint32_t memory, unsigned index) {
    return {memory + kCodeBytes + kWarps * kStages * Reader::kScaleBytes + index * 8};
  }

  __device__ unsigned index() const { return first_ + turn_ % kStages; }

  __device__ Stage stage() const {
    return {memory_ + index() * 2 * kHalfBytes, memory_ + kCodeBytes + index() * Reader::kScaleBytes};
  }

  __device__ bool begin_task(const Schedule& s, const GroupTable& table) {
    if (!tasks_.are_left() && !is_down_) {
      is_down_ = 1, tasks_ = Tasks(s, true, groups_), map_ = &s.projections[1].map, split_ = s.projections[1].split();
    }
    if (!tasks_.are_left()) return false;
    const Projection& own = s.projections[is_down_];
    const Task task(own, table, tasks_.current);
    tasks_.current += own.teams;
    expert_ = task.group.expert(), halves_[0] = task.halves[0], halves_[1] = task.halves[1];
    step_ = split_, steps_ = own.steps, scales_ = Reader::scales_to_copy(own, task, split_);
    if (own.w.per_row && threadIdx.x % 16 == 0) {
      const unsigned row = Reader::row(own, task, threadIdx.x / 16 % 2, 0);
      fp8::prefetch(own.w.scales + (expert_ * own.w.expert_scales + row * own.w.row_scales));
    }
    return true;
  }

  const uint32_t memory_;
  const unsigned groups_, first_ = uniform(threadIdx.x / 32) * kStages;
  const CUtensorMap* map_;
  Tasks tasks_;
  unsigned split_, is_down_ = 0, turn_ = 0;
  unsigned expert_, halves_[2], step_ = 0, steps_ = 0;
  ScalesToCopy scales_;
};

}  // namespace kernelgate::experts::persistent
