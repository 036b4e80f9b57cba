// The product of one tile. `Weights` is the class of in_rows.cuh or of repacked.cuh.
#pragma once

#include "fp4/strips/layout.cuh"

namespace kernelgate::fp4::strips {

// A warp can only wait for all its loads together. So the next ones start in `once_loaded`, and not before.
template <class Weights, class Callback>
__device__ __forceinline__ void multiply_tile(typename Weights::Sums& sums, Weights& weights, const Layout& l,
                                              const typename Weights::Inputs& x, Callback once_loaded) {
  using T = typename Weights::Element;
  if constexpr (Weights::kFormat == Format::kNvfp4) {
    uint32_t factors[Weights::kFactors];
#pragma unroll
    for (unsigned i = 0; i < Weights::kFactors; ++i) {
      factors[i] = weights.e4m3_factors(l, i);
      asm volatile("" : "+r"(factors[i]));
    }
    once_loaded();
    weights.accumulate(sums, x, [&](unsigned i) { return factors[i]; });
  } else {
    Windows<T> windows;
    const bool has_one_window = __all_sync(~0u, weights.lie_in(windows));  // as nearly always
    once_loaded();
    if (has_one_window) {
      return weights.accumulate(sums, x, [&](unsigned i) { return windows.factor_within(weights.scales(l, i)); });
    }
    do {
      weights.settle();  // or the decoded codes would be kept for all the passes
      typename Weights::Sums parts = {};
      weights.accumulate(parts, x, [&](unsigned i) { return windows.factor(weights.scales(l, i)); });
#pragma unroll
      for (unsigned i = 0; i < sizeof(parts) / sizeof(float); ++i) {
        sums[i / 4][i % 4] = __fmaf_rn(parts[i / 4][i % 4], windows.rest_of_scale(), sums[i / 4][i % 4]);
      }
    } while (windows.next());
  }
}

}  // namespace kernelgate::fp4::strips
