// How a warp reads and multiplies MXFP4 and NVFP4 weights. fp8_rows.cuh explains the members.
#pragma once

#include "experts/problem.h"
#include "fp4/decode.cuh"

namespace kernelgate::experts {

// A lane loads 32 codes at a time, a *vector*, and with them one scale of MXFP4 or two of NVFP4. The weights are
// contiguous, so one number finds both.
template <Format F, class Core, unsigned RowTiles>
class Fp4Rows {
  using T = typename Core::Element;
  using Scales = std::conditional_t<F == Format::kMxfp4, uint8_t, uint16_t>;
  static constexpr unsigned kChunks = 2, kChunkColumns = 4 * kVectorCodes;

 public:
  static constexpr unsigned kLaneColumns = kVectorCodes, kStepColumns = kChunks * kChunkColumns, kParts = 2 * kChunks;

  static __device__ unsigned part_column(unsigned part) { return part / 2 * kChunkColumns + part % 2 * 16; }

  struct Step {
    uint4 codes[RowTiles * kChunks * 2];
    uint32_t scales[RowTiles * kChunks * 2];  // and once the step is prepared, their factors
  };

  // Rows past the last one repeat it.
  __device__ Fp4Rows(const Stack& w, unsigned expert, const RowNumbers& rows) {
    const unsigned lane = threadIdx.x % 32;
#pragma unroll
    for (unsigned tile = 0; tile < RowTiles; ++tile) {
#pragma unroll
      for (unsigned half = 0; half < 2; ++half) {
        const unsigned row = min(rows.at(half, tile * fp8::kGroupRows + Core::row(lane)), w.n - 1);
        vectors_[tile][half] = (expert * w.n + row) * (w.k / kVectorCodes) + Core::quarter(lane);
      }
    }
  }

  // A step takes only a part of a sector of scales, so L1 keeps the rest for the other steps.
  template <bool Ragged, bool PastL1>
  __device__ void load(Step& step, const Stack& w, unsigned column) const {
    const unsigned lane_column = column + Core::quarter(threadIdx.x % 32) * kLaneColumns;
#pragma unroll
    for (unsigned tile = 0; tile < RowTiles; ++tile) {
#pragma unroll
      for (unsigned half = 0; half < 2; ++half) {
        const size_t first = vectors_[tile][half] + column / kVectorCodes;
#pragma unroll
        for (unsigned chunk = 0; chunk < kChunks; ++chunk) {
          const size_t vector = first + chunk * kChunkColumns / kVectorCodes;
          const uint8_t* codes = w.codes + vector * sizeof(uint4);
          const Scales* scales = reinterpret_cast<const Scales*>(w.groups.scales) + vector;
          const bool exists = !Ragged || lane_column + chunk * kChunkColumns < w.k;
          const unsigned at = place(tile, chunk, half);
          step.codes[at] = exists ? fp8::load_codes_once(codes) : uint4{};
          step.scales[at] = !exists ? kAnyScales : PastL1 ? __ldcg(scales) : __ldca(scales);
        }
      }
    }
  }

  __device__ void prepare(Step& step) {
    if constexpr (F == Format::kMxfp4) {
      windows_.to_factors(step.scales);
    } else {
#pragma unroll
      for (uint32_t& scales : step.scales) scales = fp4::e4m3_factors<T>({scales}, 0, 1);
    }
  }

  __device__ void accumulate(Core (&cores)[RowTiles], const Step& step, unsigned part, const fp8::Inputs& x) const {
    const fp8::Inputs ordered = fp4::in_order_of_codes(x);
    const float rest_of_scale = F == Format::kMxfp4 ? windows_.rest_of_scale() : fp4::kRestOfE4m3Scale;
#pragma unroll
    for (unsigned tile = 0; tile < RowTiles; ++tile) {
      fp4::Codes codes[2];
#pragma unroll
      for (unsigned half = 0; half < 2; ++half) {
        const unsigned at = place(tile, part / 2, half);
        const uint4& words = step.codes[at];
        uint32_t factors = step.scales[at];
        if (F == Format::kNvfp4) factors = __byte_perm(factors, 0, part % 2 ? 0x3232 : 0x1010);
        codes[half] = part % 2 ? fp4::Codes{{words.z, words.w}, factors} : fp4::Codes{{words.x, words.y}, factors};
      }
      cores[tile].template accumulate<true>(codes, ordered, rest_of_scale);
    }
  }

  __device__ bool needs_another_pass() { return F == Format::kMxfp4 && windows_.next(); }

  static constexpr float kFactorOnSums = 1.0f;

 private:
  // For columns past the last, whose codes are zero.
  static constexpr uint32_t kAnyScales = F == Format::kMxfp4 ? fp4::Windows<T>::kFirstTop : 0;

  static __device__ unsigned place(unsigned tile, unsigned chunk, unsigned half) {
    return (tile * kChunks + chunk) * 2 + half;
  }

  unsigned vectors_[RowTiles][2];  // the lane's first, in each of its rows
  fp4::Windows<T> windows_;
};

}  // namespace kernelgate::experts
