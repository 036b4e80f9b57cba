// How a warp multiplies one step of FP8 weights.
#pragma once

#include "experts/persistent/reading.cuh"
#include "fp8/core_sm80.cuh"

namespace kernelgate::experts::persistent {

template <class T>
class Fp8Reader : public InRows {
 public:
  using Element = T;
  static constexpr unsigned kStepColumns = kStepBytes, kScaleBytes = 16;
  static constexpr float kFactorOnSums = fp8::kExponentBias;

  // Four lanes copy the scales of two blocks of columns, for both halves. A last step may have only one.
  static __device__ void copy_scales(uint32_t to, const Projection& own, const Step& step) {
    const Stack& w = own.w;
    const unsigned row = step.half(lane() % 2) / (fp8::kScaleBlock / fp8::kGroupRows);
    const unsigned column = min(2 * step.index + lane() / 2, (w.k - 1) / fp8::kScaleBlock);
    const unsigned at = step.group.expert() * w.expert_scales + row * w.row_scales + column * w.column_scales;
    begin_copy<4>(to + lane() * 4, w.scales + at, lane() < 4);
  }

  // The member of the group whose inputs the lane holds.
  static __device__ unsigned member(Group) { return lane() / 4; }

  __device__ void start(const Projection& own, const Turn& first) {
#pragma unroll
    for (unsigned chunk = 0; chunk < kChunks; ++chunk) load_inputs(own, first, chunk);
  }

  __device__ void multiply(const Projection& own, const Turn& step, const Turn& next, Stage stage) {
    const Places at = places(own);
    Sums blocks[2] = {};
#pragma unroll
    for (unsigned chunk = 0; chunk < kChunks; ++chunk) {
      const uint4 halves[] = {codes(at, stage, 0, chunk), codes(at, stage, 1, chunk)};
#pragma unroll
      for (unsigned pair = 0; pair < 8; pair += 2) {
        uint32_t a[4];
#pragma unroll
        for (unsigned i = 0; i < 4; ++i) a[i] = fp8::decode_pair<T>(halves[i % 2], pair + i / 2);
        fp8::MmaCore<T, 2>::mma(blocks[chunk / 2], a, x_[chunk].pairs[pair], x_[chunk].pairs[pair + 1]);
      }
      load_inputs(own, next, chunk);
    }
    const float4 scales = own.w.per_row ? float4{1, 1, 1, 1} : shared_at<float4>(stage.scales);
#pragma unroll
    for (unsigned i = 0; i < 4; ++i) {
      sums_[i] = __fmaf_rn(blocks[0][i], i / 2 ? scales.y : scales.x, sums_[i]);
      sums_[i] = __fmaf_rn(blocks[1][i], i / 2 ? scales.w : scales.z, sums_[i]);
    }
  }

  __device__ void take_sums(Sums& sums, Group) {
#pragma unroll
    for (unsigned i = 0; i < 4; ++i) sums[i] = sums_[i], sums_[i] = 0;
  }

 private:
  __device__ void load_inputs(const Projection& own, const Turn& step, unsigned chunk) {
    x_[chunk].load(own, step.start, step.index * kStepBytes + (chunk * 4 + lane() % 4) * fp8::kVectorColumns);
  }

  Inputs<fp8::kVectorColumns> x_[kChunks];
  Sums sums_ = {};
};

}  // namespace kernelgate::experts::persistent
