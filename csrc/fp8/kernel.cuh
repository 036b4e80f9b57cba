// The FP8 kernel. A block owns Core::kGroups groups of rows, and its warps take the chunks in turn. Each warp
// keeps Depth chunks in flight, straight into registers. The warps' sums are added in a fixed order.
#pragma once

#include "fp8/decode.cuh"

namespace kernelgate::fp8 {

constexpr int kMaxWarps = 16;

// Programmatic dependent launch: from sm_90 on, a kernel may start while the one before it still runs.
__device__ __forceinline__ void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

__device__ __forceinline__ void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

template <class Core, int Depth, bool Prescaled>
__global__ void __launch_bounds__(kMaxWarps * 32, Core::kGroups * Depth <= 4 ? 2 : 1) linear(const Problem p) {
  using T = typename Core::Element;
  constexpr int kGroups = Core::kGroups, kRows = kGroups * kGroupRows;
  extern __shared__ float warp_sums[];  // [warp][token][row]

  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, warps = blockDim.x / 32;
  const int chunks = p.k / kChunkColumns, first_row = blockIdx.x * kRows;
  const uint4* weight = reinterpret_cast<const uint4*>(p.weight + static_cast<size_t>(first_row) * p.k) +
                        Core::row(lane) * 4 + Core::quarter(lane);
  const float* scale_row = p.scales + first_row / kScaleBlock * ((chunks + 1) / 2);
  const uint4* x = static_cast<const uint4*>(p.x) + Core::token(lane) * (p.k / 8) + Core::quarter(lane) * 2;
  const bool has_token = Core::token(lane) < p.m;

  uint4 codes[Depth][kGroups];
  float scales[Depth / 2];
  const auto fetch = [&](int first) {
#pragma unroll
    for (int slot = 0; slot < Depth; ++slot) {
      const bool inside = first + slot < chunks;
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        codes[slot][group] = inside ? load_codes(weight + (group * chunks + first) * 32 + slot * 32) : uint4{};
      }
      if (slot % 2 == 0) scales[slot / 2] = inside ? __ldg(scale_row + first / 2 + slot / 2) : 0.0f;
    }
  };

  // Weights and scales are private, and finished before their first use, so they can be read early.
  int first = warp * Depth;
  fetch(first);
  let_next_kernel_start();
  wait_for_previous_kernel();

  Core core;
  while (true) {
#pragma unroll
    for (int slot = 0; slot < Depth; ++slot) {
      const Inputs inputs = has_token && first + slot < chunks ? load_inputs(x + first * 8 + slot * 8) : Inputs{};
      core.template accumulate<Prescaled>(codes[slot], inputs, scales[slot / 2]);
    }
    if ((first += warps * Depth) >= chunks) break;
    fetch(first);
  }

  core.finish(lane, [&](int token, int row, float sum) {
    if (token < p.m) warp_sums[(warp * p.m + token) * kRows + row] = sum;
  });
  __syncthreads();
  for (int output = threadIdx.x; output < p.m * kRows; output += blockDim.x) {
    const int token = output / kRows, row = first_row + output % kRows;
    if (row >= p.n) continue;
    float total = 0.0f;
#pragma unroll
    for (int w = 0; w < kMaxWarps; ++w) total += w < warps ? warp_sums[w * p.m * kRows + output] : 0.0f;
    if (p.bias) total += static_cast<float>(static_cast<const T*>(p.bias)[row]);
    static_cast<T*>(p.y)[static_cast<size_t>(token) * p.n + row] = static_cast<T>(total);
  }
}

}  // namespace kernelgate::fp8
