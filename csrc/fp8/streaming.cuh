// The FP8 kernel for a few tokens. A block owns a few rows, and its warps split the columns. Each warp takes one
// scale's 128 at a time, straight into registers. The warps' sums are added in a fixed order. More tokens than a
// block takes go to further blocks, which pays while the weights are small enough to read again from L2.
#pragma once

#include "cuda_launch.h"
#include "fp8/decode.cuh"

namespace kernelgate::fp8 {

// Where the factor of 256 is applied.
enum class Factor { kInScales, kOnPartialSums, kAtTheEnd };

template <class Core, int RowTiles, int TokenTiles, int Warps, bool InPlace, Factor Where>
__global__ void __launch_bounds__(Warps * 32, ceil_div(Core::kWarpsPerSm, Warps * RowTiles * TokenTiles))
    streaming_linear(const Problem p) {
  using T = typename Core::Element;
  constexpr unsigned kTileRows = Core::kGroups * kGroupRows, kRows = RowTiles * kTileRows;
  constexpr unsigned kGroups = kRows / kGroupRows, kTokens = TokenTiles * kTileTokens;
  __shared__ float warp_sums[Warps][kTokens][kRows];

  const unsigned lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const unsigned k = p.k, first_row = blockIdx.x * kRows, lane_column = Core::quarter(lane) * kVectorColumns;

  // The pointers move with `first`, so that each load's offset is a constant.
  unsigned first = warp * kScaleBlock;
  const unsigned row = first_row + Core::row(lane);
  const uint8_t* weight = code_at(p, InPlace, first_row, 0) +
                          (Core::row(lane) * (InPlace ? p.stride : kChunkColumns) +
                           warp * kChunksPerBlock * chunk_stride(InPlace) + lane_column);
  const float* scale = p.block_scales + (first_row / kScaleBlock * ceil_div(k, kScaleBlock) + warp);
  const unsigned first_token = blockIdx.y * kTokens, tokens = min(kTokens, p.m - first_token);
  const uint4* x = static_cast<const uint4*>(p.x) + static_cast<size_t>(first_token) * (k / 8) +
                   (Core::token(lane) * k + first + lane_column) / 8;
  const auto inside = [&](int chunk) {
    return static_cast<int>(k - first - chunk * kChunkColumns) > static_cast<int>(lane_column);
  };

  uint4 codes[kChunksPerBlock][RowTiles][Core::kGroups];
  float block_scale;
  const auto fetch = [&] {
#pragma unroll
    for (int chunk = 0; chunk < kChunksPerBlock; ++chunk) {
#pragma unroll
      for (unsigned group = 0; group < kGroups; ++group) {
        const uint8_t* from = weight + static_cast<size_t>(group * kGroupRows) * static_cast<unsigned>(p.stride) +
                              chunk * chunk_stride(InPlace);
        const bool exists = inside(chunk) && (!InPlace || row + group * kGroupRows < p.n);
        codes[chunk][group / Core::kGroups][group % Core::kGroups] =
            !exists ? uint4{} : InPlace ? load_codes(from) : load_constant_codes(from);
      }
    }
    block_scale = !p.block_scales || first >= k ? 1.0f : InPlace ? load_scale(scale) : __ldg(scale);
  };

  // Packed weights are private, and finished before their first use, so they can be read early.
  constexpr bool kMustWait = kStartsEarly && InPlace;
  if constexpr (kMustWait) {
    if (threadIdx.x < kRows && first_row + threadIdx.x < p.n) {
      prefetch(code_at(p, true, first_row + threadIdx.x, 0), min(k, Warps * kScaleBlock));
    }
    if (p.block_scales && first < k && lane == 0) prefetch(scale);
  } else {
    fetch();
  }
  let_next_kernel_start();
  if (threadIdx.x == 0 && p.row_scales) prefetch(p.row_scales + first_row);
  if (threadIdx.x == 0 && p.bias) prefetch(static_cast<const T*>(p.bias) + first_row);
  wait_for_previous_kernel();
  if constexpr (kMustWait) fetch();

  Core cores[TokenTiles][RowTiles];
  while (true) {
#pragma unroll
    for (int chunk = 0; chunk < kChunksPerBlock; ++chunk) {
#pragma unroll
      for (int tile = 0; tile < TokenTiles; ++tile) {
        const uint4* from = x + tile * k + chunk * 8;
        const bool exists = tile * kTileTokens + Core::token(lane) < tokens && inside(chunk);
        const Inputs inputs = exists ? as_inputs(from[0], from[1]) : Inputs{};
#pragma unroll
        for (int rows = 0; rows < RowTiles; ++rows) {
          cores[tile][rows].template accumulate<Where != Factor::kOnPartialSums>(codes[chunk][rows], inputs,
                                                                                 block_scale);
        }
      }
    }
    constexpr unsigned kStride = Warps * kScaleBlock;
    if ((first += kStride) >= k) break;
    weight += kStride / kChunkColumns * chunk_stride(InPlace), scale += Warps, x += kStride / 8;
    fetch();
  }

#pragma unroll
  for (int tile = 0; tile < TokenTiles; ++tile) {
#pragma unroll
    for (int rows = 0; rows < RowTiles; ++rows) {
      cores[tile][rows].finish(lane, [&](int token, int row_in_tile, float sum) {
        token += tile * kTileTokens;
        if (token < tokens) warp_sums[warp][token][rows * kTileRows + row_in_tile] = sum;
      });
    }
  }
  __syncthreads();
#pragma unroll
  for (unsigned base = 0; base < kTokens * kRows; base += Warps * 32) {
    const unsigned token = (base + threadIdx.x) / kRows, own_row = threadIdx.x % kRows;
    if (token >= tokens || first_row + own_row >= p.n) return;
    const Finisher<T> finish(p, first_row + own_row);
    float total = warp_sums[0][token][own_row];
#pragma unroll
    for (int other = 1; other < Warps; ++other) total += warp_sums[other][token][own_row];
    static_cast<T*>(p.y)[static_cast<size_t>(first_token + token) * p.n + first_row + own_row] =
        finish(total, Where == Factor::kAtTheEnd ? kExponentBias : 1.0f);
  }
}

template <class Core, int RowTiles, int TokenTiles, int Warps>
void launch_streaming(Problem p, Queue queue) {
  constexpr Factor kPlain = TokenTiles > 1 ? Factor::kAtTheEnd : Factor::kOnPartialSums;
  auto kernel = p.in_place ? streaming_linear<Core, RowTiles, TokenTiles, Warps, true, kPlain>
                           : streaming_linear<Core, RowTiles, TokenTiles, Warps, false, kPlain>;
  if constexpr (TokenTiles == 1) {
    if (p.prescaled) {
      kernel = p.in_place ? streaming_linear<Core, RowTiles, 1, Warps, true, Factor::kInScales>
                          : streaming_linear<Core, RowTiles, 1, Warps, false, Factor::kInScales>;
    }
  }
  const dim3 grid(ceil_div(p.n, RowTiles * Core::kGroups * kGroupRows), ceil_div(p.m, TokenTiles * kTileTokens));
  void* arguments[] = {&p};
  launch(reinterpret_cast<const void*>(kernel), {grid, Warps, 0, kStartsEarly}, arguments, queue.device, queue.stream);
}

}  // namespace kernelgate::fp8
