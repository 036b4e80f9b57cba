// Writes weights out in 16 bits, for a batch so large that cuBLAS makes up for the extra pass.
#pragma once

#include "cuda_launch.h"
#include "fp8/decode.cuh"

namespace kernelgate::fp8 {

constexpr int kDequantizingWarps = 8;
constexpr int kRowsPerThread = 4;

// A thread takes 8 columns of a few rows, so that a warp's stores are contiguous.
template <class T>
__global__ void __launch_bounds__(kDequantizingWarps * 32) dequantize(const Problem p) {
  const unsigned thread = blockIdx.x * kDequantizingWarps * 32 + threadIdx.x, vectors = p.k / 8;
  const unsigned first_row = thread / vectors * kRowsPerThread, column = thread % vectors * 8;
  if (first_row >= p.n) return;
  const unsigned block = first_row / kScaleBlock * ceil_div(p.k, kScaleBlock) + column / kScaleBlock;

  uint2 codes[kRowsPerThread];
  float scales[kRowsPerThread];
#pragma unroll
  for (int i = 0; i < kRowsPerThread; ++i) {
    const unsigned row = min(first_row + i, p.n - 1);
    codes[i] = __ldcs(reinterpret_cast<const uint2*>(code_at(p, p.in_place, row, column)));
    scales[i] = p.block_scales ? p.block_scales[block] : p.row_scales[row];
  }
#pragma unroll
  for (int i = 0; i < kRowsPerThread; ++i) {
    alignas(16) T values[8];
#pragma unroll
    for (int pair = 0; pair < 4; ++pair) {
      const float2 shifted = widen(decode_pair<__half>(codes[i].x, codes[i].y, pair));
      values[2 * pair] = static_cast<T>(shifted.x * kExponentBias * scales[i]);
      values[2 * pair + 1] = static_cast<T>(shifted.y * kExponentBias * scales[i]);
    }
    const size_t row = first_row + i;
    if (row < p.n) static_cast<uint4*>(p.y)[row * vectors + column / 8] = reinterpret_cast<uint4&>(values);
  }
}

template <class T>
void launch_dequantize(Problem p, Queue queue) {
  const dim3 grid(ceil_div(ceil_div(p.n, kRowsPerThread) * (p.k / 8), kDequantizingWarps * 32));
  void* arguments[] = {&p};
  launch(reinterpret_cast<const void*>(dequantize<T>), {grid, kDequantizingWarps, 0, false}, arguments, queue.device,
         queue.stream);
}

}  // namespace kernelgate::fp8
