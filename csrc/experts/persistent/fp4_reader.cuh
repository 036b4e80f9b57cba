// How a warp multiplies one step of 4-bit weights, in either layout.
#pragma once

#include "experts/persistent/fp4_layouts.cuh"
#include "fp8/core_sm80.cuh"

namespace kernelgate::experts::persistent {

// Most groups have a token or two, which would leave most of an MMA's 8 columns idle. So there the columns hold both
// tokens' inputs for all four chunks, which are then loaded and put in order once a step. Each chunk has sums of its
// own, of which only its two columns count. A *crowded* group has a token in each column, and loads for each chunk.
// Either way a token's sums are added in the same order.
template <Format F, class T, class Layout>
class Fp4Reader : public Layout {
 public:
  using Element = T;
  static constexpr unsigned kStepColumns = 2 * kStepBytes;
  static constexpr float kFactorOnSums = F == Format::kNvfp4 ? fp4::kRestOfE4m3Scale : 1.0f;

  static __device__ unsigned member(Group group) { return lane() / 4 & (is_crowded(group) ? 7 : 1); }

  __device__ void start(const Projection& own, const Turn& first) {
    ahead_.load(own, first.start, first_column(first));
    places_ = Layout::places(own);
#pragma unroll
    for (unsigned i = 0; i < 2; ++i) sm90::settle(places_.codes[i]), sm90::settle(places_.scales[i]);
  }

  __device__ void multiply(const Projection& own, const Turn& step, const Turn& next, Stage stage) {
    uint32_t factors[kChunks * 2];  // of each chunk's two rows
#pragma unroll
    for (unsigned i = 0; i < kChunks * 2; ++i) {
      const uint32_t address = Layout::scale_at(places_, stage, i / 2, i % 2);
      if constexpr (F == Format::kNvfp4) factors[i] = Layout::template e4m3_factors<T>(own, address);
      else factors[i] = shared_at<uint8_t>(address);
    }
    if constexpr (F == Format::kMxfp4) {
      const fp4::Windows<T> first;
      if (!__all_sync(~0u, first.holds(factors))) return multiply_in_windows(own, step, next, stage);
#pragma unroll
      for (uint32_t& scale : factors) scale = first.factor_within(scale);
    }

    uint32_t words[2][8];
    Inputs<kVectorCodes> x;
    Layout::load_codes(words[0], places_, stage, 0);
#pragma unroll
    for (unsigned chunk = 0; chunk < kChunks; ++chunk) {
      if (chunk == 0 || is_crowded(step.group)) take_inputs(x, own, step, next, chunk);
      if (chunk + 1 < kChunks) Layout::load_codes(words[(chunk + 1) % 2], places_, stage, chunk + 1);
      accumulate(sums_[chunk], words[chunk % 2], {factors[2 * chunk], factors[2 * chunk + 1]}, x);
      if (chunk == step.last_chunk(own)) break;
    }
  }

  __device__ void take_sums(Sums& sums, Group group) {
    const bool crowded = is_crowded(group);
#pragma unroll
    for (unsigned i = 0; i < 4; ++i) {
      const float pairs[] = {lane() % 2 ? sums_[1][i] : sums_[0][i], lane() % 2 ? sums_[3][i] : sums_[2][i]};
      sums[i] = lane() & 2 ? pairs[1] : pairs[0];
      sums[i] += __shfl_xor_sync(~0u, sums[i], 1), sums[i] += __shfl_xor_sync(~0u, sums[i], 2);
    }
#pragma unroll
    for (unsigned i = 0; i < 4; ++i) {
      if (crowded) sums[i] = (sums_[0][i] + sums_[1][i]) + (sums_[2][i] + sums_[3][i]);
      sums_[0][i] = sums_[1][i] = sums_[2][i] = sums_[3][i] = 0;
    }
    Layout::order_rows(sums);
  }

 private:
  static constexpr unsigned kChunkColumns = 4 * kVectorCodes;

  static __device__ bool is_crowded(Group group) { return group.count() > 2; }

  static __device__ unsigned column(const Step& step, unsigned chunk) {
    return (step.index * kChunks + chunk) * kChunkColumns + lane() % 4 * kVectorCodes;
  }

  static __device__ unsigned first_column(const Step& step) {
    return column(step, is_crowded(step.group) ? 0 : lane() / 8);
  }

  __device__ void take_inputs(Inputs<kVectorCodes>& x, const Projection& own, const Turn& step, const Turn& next,
                              unsigned chunk) {
#pragma unroll
    for (unsigned i = 0; i < kVectorCodes / 2; ++i) x.pairs[i] = Layout::input(ahead_.pairs, i);
    const bool goes_on = is_crowded(step.group) && chunk < step.last_chunk(own);
    ahead_.load(own, goes_on ? step.start : next.start, goes_on ? column(step, chunk + 1) : first_column(next));
  }

  static __device__ void accumulate(Sums& sums, const uint32_t (&words)[8], const uint32_t (&factors)[2],
                                    const Inputs<kVectorCodes>& x) {
#pragma unroll
    for (unsigned turn = 0; turn < 8; ++turn) {
      uint32_t a[4];
#pragma unroll
      for (unsigned i = 0; i < 4; ++i) {
        uint32_t factor = factors[i % 2];
        if (F == Format::kNvfp4) factor = __byte_perm(factor, 0, turn / 4 ? 0x3232 : 0x1010);
        a[i] = fp4::multiply_pairs<T>(Layout::template pair<T>(words, turn, i % 2, i / 2), factor);
      }
      fp8::MmaCore<T, 2>::mma(sums, a, x.pairs[2 * turn], x.pairs[2 * turn + 1]);
    }
  }

  // The rare step whose scales lie far apart. Its loops are kept short.
  __device__ void multiply_in_windows(const Projection& own, const Turn& step, const Turn& next, Stage stage) {
    Inputs<kVectorCodes> x;
#pragma unroll 1
    for (unsigned chunk = 0; chunk <= step.last_chunk(own); ++chunk) {
      if (chunk == 0 || is_crowded(step.group)) take_inputs(x, own, step, next, chunk);
      fp4::Windows<T> windows;
      do {
        uint32_t words[8], factors[2];
        Layout::load_codes(words, places_, stage, chunk);
#pragma unroll
        for (unsigned row = 0; row < 2; ++row) {
          factors[row] = windows.factor(shared_at<uint8_t>(Layout::scale_at(places_, stage, chunk, row)));
        }
        Sums parts = {};
        accumulate(parts, words, factors, x);
#pragma unroll
        for (unsigned i = 0; i < 4 * kChunks; ++i) {
          float& sum = sums_[i / 4][i % 4];
          if (i / 4 == chunk) sum = __fmaf_rn(parts[i % 4], windows.rest_of_scale(), sum);
        }
      } while (windows.next());
    }
  }

  Places places_;
  Inputs<kVectorCodes> ahead_;
  Sums sums_[kChunks] = {};
};

}  // namespace kernelgate::experts::persistent
