// The FP8 kernel for up to 8 tokens in a server's graph on Hopper. It divides the work as the streaming kernel does.
//
// The weights are *settled*: they are in place, but no kernel that may still be running writes to them. So a block
// loads its first step as soon as it finds room on an SM, which keeps memory busy while the small kernels before it
// run. It takes only whole tiles, which leaves it the registers to load whole cache lines.
#pragma once

#include "cuda_launch.h"
#include "fp8/core_sm80.cuh"
#include "fp8/warp_sums.cuh"

namespace kernelgate::fp8 {

constexpr int kSettledRows = 2 * kGroupRows;

// Volatile, as the loads of weights are, so that the compiler keeps them together.
__device__ __forceinline__ uint4 load_inputs(const uint4* address) {
  uint4 v;
  asm volatile("ld.global.v4.u32 {%0, %1, %2, %3}, [%4];" : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "l"(address));
  return v;
}

// A lane's codes of one step, by group and by load. A row's four lanes span only half a line. So those of two rows load
// the even row's line together, and then the odd row's. Each gets its own row's first chunk, and the other's second.
using StepOfCodes = uint4[2][2];

// The byte permutation that decodes a code also picks the load that holds it, at no extra cost.
template <class T>
__device__ __forceinline__ void add_chunk(float (&sums)[4], const StepOfCodes& codes, int chunk, unsigned odd,
                                          const Inputs& x, float scale) {
  float partial[4] = {};
#pragma unroll
  for (int word = 0; word < 4; ++word) {
    uint32_t a[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const auto word_of = [&](int load) { return reinterpret_cast<const uint32_t(&)[4]>(codes[i % 2][load])[word]; };
      a[i] = decode_pair<T>(word_of(chunk), word_of(1 - chunk), i / 2 + 2 * odd);
    }
    MmaCore<T, 2>::mma(partial, a, x.pairs[2 * word], x.pairs[2 * word + 1]);
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) sums[i] = add_scaled<true>(sums[i], partial[i], scale);
}

template <class T, int Warps>
__global__ void __launch_bounds__(Warps * 32, 32 / Warps) settled_linear(const Problem p) {
  constexpr unsigned kTurn = Warps * kScaleBlock;
  __shared__ WarpSums<T, kSettledRows, kTileTokens, Warps> warp_sums;

  const unsigned lane = threadIdx.x % 32, warp = uniform(threadIdx.x / 32), quad = lane / 4, odd = quad % 2;
  const unsigned k = p.k, first_row = blockIdx.x * kSettledRows, lane_column = lane % 4 * kVectorColumns;
  unsigned first = warp * kScaleBlock;
  const uint8_t* even_row = code_at(p, true, first_row + quad - odd, first + odd * kChunkColumns + lane_column);
  const uint8_t* odd_row = even_row + (p.stride + (odd ? -kChunkColumns : kChunkColumns));
  const float* scales = p.block_scales + (first_row / kScaleBlock * (k / kScaleBlock) + warp);
  // Tokens past the last one repeat it, and their sums are dropped.
  const uint4* x = static_cast<const uint4*>(p.x) + (min(quad, p.m - 1) * k + first + lane_column) / 8;

  StepOfCodes codes;
  float scale;
  const auto fetch_weights = [&] {
#pragma unroll
    for (unsigned group = 0; group < 2; ++group) {
      const size_t down = static_cast<size_t>(group * kGroupRows) * static_cast<unsigned>(p.stride);
      codes[group][0] = load_codes(even_row + down, p.l2_policy);
      codes[group][1] = load_codes(odd_row + down, p.l2_policy);
    }
    scale = p.block_scales ? load_scale(scales) : 1.0f;
    even_row += kTurn, odd_row += kTurn, scales += Warps;
  };
  Inputs inputs[kChunksPerBlock];
  const auto fetch_inputs = [&] {
#pragma unroll
    for (int chunk = 0; chunk < kChunksPerBlock; ++chunk) {
      const uint4* from = x + chunk * kChunkColumns / 8;
      inputs[chunk] = as_inputs(load_inputs(from), load_inputs(from + 1));
    }
    x += kTurn / 8;
  };

  if (first < k) fetch_weights();
  let_next_kernel_start();
  prefetch_factors<T>(p, first_row);
  wait_for_previous_kernel();

  float sums[kChunksPerBlock][4] = {};
  if (first < k) fetch_inputs();
  while (first < k) {
#pragma unroll
    for (int chunk = 0; chunk < kChunksPerBlock; ++chunk) {
      add_chunk<T>(sums[chunk], codes, chunk, odd, inputs[chunk], scale);
    }
    if ((first += kTurn) < k) fetch_inputs(), fetch_weights();
    // Without this, the compiler saves registers by loading some of x only once the weights are in.
    __syncwarp();
  }

#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float sum = sums[0][i] + __shfl_xor_sync(~0u, sums[1][i], 4);
    warp_sums.at(warp, lane % 4 * 2 + i % 2, i / 2 * kGroupRows + quad) = sum;
  }
  warp_sums.add_and_write(p, 0, first_row);
  p.lookahead.prefetch();
}

// False if the problem is not one that it takes.
template <class T, int Warps>
bool launch_settled(Problem p, Queue queue) {
  if (!p.in_place || !p.early_stages || p.prescaled) return false;
  if (p.m > kTileTokens || p.n % kSettledRows || p.k % kScaleBlock) return false;
  const dim3 grid(p.n / kSettledRows);
  p.fit_to_grid(grid.x, true);
  void* arguments[] = {&p};
  launch(reinterpret_cast<const void*>(settled_linear<T, Warps>), {grid, Warps, 0, true}, arguments, queue.device,
         queue.stream);
  return true;
}

}  // namespace kernelgate::fp8
