// Which warp multiplies what, and when.
//
// A *half* is 8 rows of an expert, and a *task* is two halves for one group. A *team* of warps takes a task at a time,
// and its warps take turns at *steps* of 256 bytes a row. The blocks have equal shares of up's tasks. For down a block
// owns a few halves of every expert, so that a token's sum needs no other block.
#pragma once

#include <cuda.h>

#include "experts/persistent/groups.cuh"

namespace kernelgate::experts::persistent {

constexpr unsigned kStepBytes = 256, kHalfBytes = fp8::kGroupRows * kStepBytes;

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
  unsigned scale_bytes;   // of all the groups' scales
  unsigned scale_stride;  // from one of a warp's steps to its next, as its reader counts
  unsigned steps, teams;
  Divisor splits;  // the warps of a team
  Divisor tasks;   // of a group: in the grid for up, and in a block for down
  unsigned block_halves, span;  // block b has `span` halves, from b * `block_halves` on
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

// A half past the block's last one repeats it.
struct Task {
  Group group;
  unsigned number;  // within the group
  unsigned halves[2];

  __device__ Task(const Projection& own, const GroupTable& table, unsigned task) {
    const unsigned index = own.tasks.into(task), last = own.end_of_halves() - 1;
    group = table.groups[index], number = task - index * own.tasks.value;
    const unsigned first = blockIdx.x * own.block_halves + number * own.task_halves;
    halves[0] = min(first, last), halves[1] = min(first + own.halves_apart, last);
  }
};

// A warp's tasks of one projection: `current`, and then every `teams`-th before `end`.
struct Tasks {
  unsigned current, end;

  __device__ Tasks(const Schedule& s, bool is_down, unsigned groups) {
    const Projection& own = s.projections[is_down];
    const unsigned all = groups * own.tasks.value, team = own.team();
    current = (is_down ? 0 : blockIdx.x * all / gridDim.x) + team;
    end = is_down ? all : (blockIdx.x + 1) * all / gridDim.x;
    if (team >= own.teams || blockIdx.x * own.block_halves >= own.end_of_halves()) end = 0;
  }

  __device__ bool are_left() const { return current < end; }
};

}  // namespace kernelgate::experts::persistent
