// Which warp multiplies what, and when.
//
// A *half* is 8 rows of an expert, and a *task* is two halves for one group. A task is done in *steps* of 256 bytes a
// row, at which a few warps take turns. Each one's share is a *split*.
//
// Up's tasks are dealt out among the blocks, and there among fixed *teams* of warps, so all of them go through the
// groups in order. For down a block owns a few halves of every expert, so that a token's sum needs no other block. Its
// warps take down's splits as they fall free, which evens out those that up has left behind. A split's sums have a
// place of their own, so the result does not depend on which warp took it.
#pragma once

#include <cuda.h>

#include "experts/persistent/groups.cuh"

namespace kernelgate::experts::persistent {

constexpr unsigned kStepBytes = 256, kHalfBytes = fp8::kGroupRows * kStepBytes, kChunks = 4;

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
  uint64_t l2_policy;
  const uint16_t* inputs;
  Divisor slots_of_input;  // that share one row of `inputs`
  bool has_factors;        // for its rows: scales, or biases
  unsigned scale_bytes;    // of all the groups' scales
  unsigned row_groups;     // that have a scale each
  unsigned steps, chunks;  // of a row
  Divisor splits;
  Divisor tasks;                       // of a group: in the grid for up, and in a block for down
  unsigned block_halves, span;         // block b has `span` halves, from b * `block_halves` on
  unsigned task_halves, halves_apart;  // from a task's first half to the next task's, and to its own second
  unsigned rows_apart, second_row;  // among a task's 16, the step between a half's rows and the second half's first

  __device__ unsigned end_of_halves() const { return min(blockIdx.x * block_halves + span, w.n / fp8::kGroupRows); }
};

struct Schedule {
  Projection projections[2];  // up and down
  Divisor round;              // so many of up's tasks are done at a time: one by each team of the grid
};

struct Step {
  static constexpr unsigned kAfterLast = 2 * kPhases;

  Group group;
  unsigned phase;        // up's, and then down's
  unsigned task, split;  // within the group
  unsigned index;        // within the row
  unsigned halves[2];

  // The first of a split. A half past the block's last one repeats it.
  static __device__ Step of(const Projection& own, Group group, unsigned phase, unsigned task, unsigned split) {
    const unsigned first = blockIdx.x * own.block_halves + task * own.task_halves, last = own.end_of_halves() - 1;
    return {group, phase, task, split, split, {min(first, last), min(first + own.halves_apart, last)}};
  }

  __device__ unsigned half(bool second) const { return second ? halves[1] : halves[0]; }
  __device__ bool is_down() const { return phase >= kPhases; }
  __device__ bool ends_task(const Projection& own) const { return index + own.splits.value >= own.steps; }
  __device__ unsigned last_chunk(const Projection& own) const { return min(own.chunks - index * kChunks, kChunks) - 1; }
};

// The splits that a warp takes, through up and on into down.
class Splits {
 public:
  // `taken` counts the block's splits of down, from 0.
  __device__ Splits(const Schedule& s, unsigned warp, unsigned& taken)
      : s_(s), taken_(__cvta_generic_to_shared(&taken)), team_(s.projections[0].splits.into(warp)),
        split_(warp - team_ * s.projections[0].splits.value),
        task_(team_ * gridDim.x < s.round.value ? blockIdx.x + team_ * gridDim.x : kNoTask) {}

  __device__ unsigned team() const { return team_; }

  // The warp's first step, if it can be told before the table is filled. It is good only for starting the copy.
  __device__ Step early(const Problem& p) const {
    const Projection& up = s_.projections[0];
    const unsigned number = up.tasks.into(task_);
    const Group group = early_group(p, number);
    const unsigned phase = task_ != kNoTask && group.count() ? 0 : Step::kAfterLast;
    return Step::of(up, group, phase, task_ - number * up.tasks.value, split_);
  }

  // The first phase has about two thirds of the groups, but none that must wait for up's last round of tasks.
  __device__ void expect(unsigned groups) {
    const Divisor& tasks = s_.projections[0].tasks;
    const unsigned before_last_round = s_.round.into(max(groups * tasks.value, 1) - 1) * s_.round.value;
    groups_ = groups, first_groups_ = min(tasks.into(before_last_round), groups * 11 / 16);
  }

  // The first step of the next one.
  __device__ Step next(const GroupTable& table) {
    const Projection &up = s_.projections[0], &down = s_.projections[1];
    const auto step = [&](const Projection& own, unsigned first_phase, unsigned task, unsigned split) {
      const unsigned group = own.tasks.into(task), phase = first_phase + (group >= first_groups_);
      return Step::of(own, table.groups[group], phase, task - group * own.tasks.value, split);
    };
    if (const unsigned task = task_; task < groups_ * up.tasks.value) {
      task_ += s_.round.value;
      return step(up, 0, task, split_);
    }
    const unsigned number = take(), task = down.splits.into(number);
    const bool has_rows = blockIdx.x * down.span * fp8::kGroupRows < down.w.n;
    if (!has_rows || task >= groups_ * down.tasks.value) return {{}, Step::kAfterLast};
    return step(down, kPhases, task, number - task * down.splits.value);
  }

 private:
  static constexpr unsigned kNoTask = ~0u;  // of a warp that is left over from the teams

  __device__ unsigned take() const {
    unsigned number = 0;
    asm volatile("{ .reg .pred p; elect.sync _|p, -1; @p atom.shared.inc.u32 %0, [%1], -1; }"
                 : "+r"(number)
                 : "r"(taken_));
    return __reduce_or_sync(~0u, number);
  }

  const Schedule& s_;
  const uint32_t taken_;
  const unsigned team_, split_;  // in up
  unsigned task_, groups_ = 0, first_groups_ = 0;
};

}  // namespace kernelgate::experts::persistent
