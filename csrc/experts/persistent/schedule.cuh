// Which warp multiplies what, and when.
//
// A *half* is 8 rows of an expert, and a *task* is two halves for one group. A *team* of warps takes a task at a time,
// and its warps take turns at *steps* of 256 bytes a row. Up's tasks are dealt out among the blocks, so all of them go
// through the groups in order. For down a block owns a few halves of every expert, so that a token's sum needs no other
// block.
#pragma once

#include <cuda.h>

#include "experts/persistent/groups.cuh"

namespace kernelgate::experts::persistent {

constexpr unsigned kStepBytes = 256, kHalfBytes = fp8::kGroupRows * kStepBytes;
constexpr unsigned kMostHalves = 1 << 16, kMostSteps = 1 << 14;  // of an expert, and of a row

// Divides by multiplying. That is exact while the dividend times the divisor is under 2^31.
struct Divisor {
  unsigned value, inverse;

  Divisor() = default;
  Divisor(unsigned divisor) : value(divisor), inverse(ceil_div(1u << 31, divisor)) {}
  __device__ unsigned into(unsigned dividend) const { return __umulhi(2 * dividend, inverse); }
};

struct Projection {
  CUtensorMap map;  // of the codes
  Stack w;
  unsigned scale_bytes;  // of all the groups' scales
  unsigned steps, teams;
  Divisor splits;       // the warps of a team
  Divisor tasks;        // of a group: in the grid for up, and in a block for down
  Divisor tasks_apart;  // from one of a team's tasks to its next
  unsigned block_halves, span;         // block b has `span` halves, from b * `block_halves` on
  unsigned task_halves, halves_apart;  // from a task's first half to the next task's, and to its own second
  unsigned rows_apart, second_row;  // among a task's 16, the step between a half's rows and the second half's first

  __device__ unsigned team() const { return splits.into(uniform(threadIdx.x / 32)); }
  __device__ unsigned split() const { return uniform(threadIdx.x / 32) - team() * splits.value; }
  __device__ unsigned end_of_halves() const { return min(blockIdx.x * block_halves + span, w.n / fp8::kGroupRows); }
};

struct Schedule {
  Projection projections[2];  // up and down
  Divisor top_k;
};

// In three words, which one lane works out and passes to the others.
struct Step {
  Group group;  // an empty one after the warp's last step
  unsigned halves, place;

  // A half past the block's last one repeats it.
  static __device__ Step of(const Schedule& s, bool is_down, Group group, unsigned task, unsigned index) {
    const Projection& own = s.projections[is_down];
    const unsigned first = blockIdx.x * own.block_halves + task * own.task_halves, last = own.end_of_halves() - 1;
    const bool ends_task = index + own.splits.value >= own.steps;
    return {group, min(first, last) + min(first + own.halves_apart, last) * kMostHalves,
            index | ends_task << 14 | is_down << 15 | task << 16};
  }

  __device__ unsigned half(bool second) const { return __byte_perm(halves, 0, second ? 0x4432 : 0x4410); }
  __device__ unsigned index() const { return place % kMostSteps; }  // within the row
  __device__ bool ends_task() const { return place & 1 << 14; }
  __device__ bool is_down() const { return place & 1 << 15; }
  __device__ unsigned task() const { return place >> 16; }  // within the group
};

// A warp's share of one projection. The teams that have one task more of up have one less of down.
struct Share {
  unsigned first_task, split, steps_of_task;

  __device__ Share(const Projection& own, bool is_down) : split(own.split()) {
    const unsigned team = own.team();
    const bool idles = team >= own.teams || blockIdx.x * own.block_halves >= own.end_of_halves();
    first_task = is_down ? own.teams - 1 - team : blockIdx.x + team * gridDim.x;
    steps_of_task = idles ? 0 : own.splits.into(own.steps + own.splits.value - 1 - split);
  }

  // In the first so many groups.
  __device__ unsigned steps(const Projection& own, unsigned groups) const {
    return own.tasks_apart.into(groups * own.tasks.value + own.tasks_apart.value - 1 - first_task) * steps_of_task;
  }
};

// A warp's steps, through up and on into down. Its lanes work out 32 at a time, since decoding leaves few instructions
// to spare.
class Steps {
 public:
  __device__ Steps(const Schedule& s, const GroupTable& table, unsigned groups)
      : s_(s), table_(table), groups_(groups) {}

  // They must be asked for in order.
  __device__ Step number(unsigned turn) {
    if (turn % 32 == 0) own_ = work_out(turn + lane());
    const auto pass = [&](unsigned word) { return __shfl_sync(~0u, word, turn); };
    return {{pass(own_.group.bits)}, pass(own_.halves), pass(own_.place)};
  }

  // How many there are, to the end of a projection's first so many groups.
  __device__ unsigned through(bool is_down, unsigned groups) const {
    const Projection &up = s_.projections[0], &down = s_.projections[1];
    if (!is_down) return Share(up, false).steps(up, groups);
    return Share(up, false).steps(up, groups_) + Share(down, true).steps(down, groups);
  }

 private:
  __device__ Step work_out(unsigned turn) const {
    const Share of_up(s_.projections[0], false), of_down(s_.projections[1], true);
    const unsigned up_steps = of_up.steps(s_.projections[0], groups_);
    const bool is_down = turn >= up_steps;
    const Projection& own = s_.projections[is_down];
    const Share share = is_down ? of_down : of_up;
    const unsigned steps = is_down ? turn - up_steps : turn, tasks = steps / max(share.steps_of_task, 1);
    const unsigned task = share.first_task + tasks * own.tasks_apart.value, group = own.tasks.into(task);
    const bool exists = share.steps_of_task && group < groups_;
    return Step::of(s_, is_down, exists ? table_.groups[group] : Group{}, task - group * own.tasks.value,
                    share.split + (steps - tasks * share.steps_of_task) * own.splits.value);
  }

  const Schedule& s_;
  const GroupTable& table_;
  const unsigned groups_;
  Step own_;
};

}  // namespace kernelgate::experts::persistent
