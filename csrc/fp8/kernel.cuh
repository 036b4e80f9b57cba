// The FP8 kernel. A block owns Core::kGroups groups of rows, and its warps split the columns. Each warp
// takes one scale's 128 at a time, straight into registers. The warps' sums are added in a fixed order.
#pragma once

#include "fp8/decode.cuh"

namespace kernelgate::fp8 {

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

constexpr int kDepth = kScaleBlock / kChunkColumns;

template <class Core, int Warps, bool Prescaled>
__global__ void __launch_bounds__(Warps * 32, Core::kWarpsPerSm / Warps) linear(const Problem p) {
  using T = typename Core::Element;
  constexpr unsigned kGroups = Core::kGroups, kRows = kGroups * kGroupRows;
  __shared__ float warp_sums[Warps][kMaxBatch][kRows];

  const unsigned lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const unsigned k = p.k, chunks = k / kChunkColumns, first_row = blockIdx.x * kRows;
  const bool has_token = Core::token(lane) < p.m;

  // The pointers move with `first`, so that each load's offset is a constant.
  unsigned first = warp * kDepth;
  const uint4* weight = reinterpret_cast<const uint4*>(p.weight + static_cast<size_t>(first_row) * k) +
                        (first * 32 + Core::row(lane) * 4 + Core::quarter(lane));
  const float* scale = p.scales + (first_row / kScaleBlock * ((chunks + 1) / 2) + warp);
  const uint4* x = static_cast<const uint4*>(p.x) + (Core::token(lane) * (k / 8) + first * 8 + Core::quarter(lane) * 2);

  uint4 codes[kDepth][kGroups];
  float block_scale;
  const auto fetch = [&] {
#pragma unroll
    for (int slot = 0; slot < kDepth; ++slot) {
      const bool inside = first + slot < chunks;
#pragma unroll
      for (unsigned group = 0; group < kGroups; ++group) {
        codes[slot][group] = inside ? load_codes(weight + group * chunks * 32 + slot * 32) : uint4{};
      }
    }
    block_scale = first < chunks ? __ldg(scale) : 0.0f;
  };

  // Weights and scales are private, and finished before their first use, so they can be read early.
  fetch();
  let_next_kernel_start();
  wait_for_previous_kernel();

  Core core;
  while (true) {
#pragma unroll
    for (int slot = 0; slot < kDepth; ++slot) {
      const Inputs inputs = has_token && first + slot < chunks ? load_inputs(x + slot * 8) : Inputs{};
      core.template accumulate<Prescaled>(codes[slot], inputs, block_scale);
    }
    constexpr unsigned kStride = Warps * kDepth;
    if ((first += kStride) >= chunks) break;
    weight += kStride * 32, scale += Warps, x += kStride * 8;
    fetch();
  }

  core.finish(lane, [&](int token, int row, float sum) {
    if (token < p.m) warp_sums[warp][token][row] = sum;
  });
  __syncthreads();
#pragma unroll
  for (unsigned base = 0; base < kMaxBatch * kRows; base += Warps * 32) {
    const unsigned token = (base + threadIdx.x) / kRows, row = threadIdx.x % kRows;
    if (token >= p.m || first_row + row >= p.n) return;
    float total = warp_sums[0][token][row];
#pragma unroll
    for (int other = 1; other < Warps; ++other) total += warp_sums[other][token][row];
    if (p.bias) total += static_cast<float>(static_cast<const T*>(p.bias)[first_row + row]);
    static_cast<T*>(p.y)[static_cast<size_t>(token) * p.n + first_row + row] = static_cast<T>(total);
  }
}

}  // namespace kernelgate::fp8
