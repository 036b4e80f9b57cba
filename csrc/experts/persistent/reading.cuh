// What the *readers* share. Each multiplies one step of a weight format. A step is four *chunks* of columns, and a lane
// has a quarter of each.
#pragma once

#include "experts/persistent/inputs.cuh"
#include "experts/persistent/stages.cuh"

namespace kernelgate::experts::persistent {

// Lane 4 * r + i has row r for tokens 2 * i and 2 * i + 1: of the first half, and then of the second.
using Sums = float[4];

// Where a lane's codes and scales are in a stage, for each half.
struct Places {
  uint32_t codes[2], scales[2];
};

// Weights in rows, as checkpoints have them.
struct InRows {
  static __device__ uint3 box(unsigned step, unsigned half, unsigned expert) {
    return {step * kStepBytes, half * fp8::kGroupRows, expert};
  }

  // The row whose sums the lanes from 4 * r on hold.
  static __device__ unsigned row(const Projection& own, const Step& step, unsigned half, unsigned r) {
    const bool alternates = own.rows_apart > 1;
    return step.half(half && !alternates) * fp8::kGroupRows + r * own.rows_apart + (half && alternates);
  }

  // Among the 16 of a stage.
  static __device__ unsigned staged_row(const Projection& own, unsigned half) {
    return lane() / 4 * own.rows_apart + half * own.second_row;
  }

  static __device__ Places places(const Projection& own) {
    Places places{};
    for (unsigned half = 0; half < 2; ++half) places.codes[half] = staged_row(own, half) * kStepBytes + lane() % 4 * 16;
    return places;
  }

  static __device__ uint4 codes(const Places& places, Stage stage, unsigned half, unsigned chunk) {
    return shared_at<uint4>(stage.codes + places.codes[half] + chunk * 64);
  }
};

}  // namespace kernelgate::experts::persistent
