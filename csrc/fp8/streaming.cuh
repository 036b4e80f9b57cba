// The FP8 kernel for a few tokens. A block owns a few rows, and its warps split the columns. Each warp takes one
// scale's 128 at a time, a *step*, straight into registers. The warps' sums are added in a fixed order. More tokens
// than a block takes go to further blocks, which pays while the weights are small enough to read again from L2.
#pragma once

#include "cuda_launch.h"
#include "fp8/warp_sums.cuh"

namespace kernelgate::fp8 {

// Where the factor of 256 is applied.
enum class Factor { kInScales, kOnPartialSums, kAtTheEnd };

// Which sets a thread's registers. A *lean* block has 80, so that more blocks fit, or those of the next kernel.
template <class Core>
constexpr unsigned blocks_per_sm(unsigned tiles, unsigned warps, bool lean) {
  if (lean) return 24 / warps;
  if (kStartsEarly && tiles > 1) return (tiles == 2 ? 20 : 16) / warps;  // as ops/fp8_kernels.py counts on
  return ceil_div(Core::kWarpsPerSm, warps * tiles);
}

template <class Core, int RowTiles, int TokenTiles, int Warps, int Stages, bool Lean, bool InPlace, Factor Where>
__global__ void __launch_bounds__(Warps * 32, blocks_per_sm<Core>(RowTiles * TokenTiles, Warps, Lean))
    streaming_linear(const Problem p) {
  using T = typename Core::Element;
  constexpr unsigned kTileRows = Core::kGroups * kGroupRows, kRows = RowTiles * kTileRows;
  constexpr unsigned kGroups = kRows / kGroupRows, kTokens = TokenTiles * kTileTokens;
  __shared__ WarpSums<T, kRows, kTokens, Warps> warp_sums;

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

  // A warp has `Stages` steps in flight. Its chunks are numbered through all of them.
  constexpr unsigned kStride = Warps * kScaleBlock, kChunks = Stages * kChunksPerBlock;
  const auto offset = [](unsigned chunk) {
    return chunk / kChunksPerBlock * kStride + chunk % kChunksPerBlock * kChunkColumns;
  };
  const auto inside = [&](unsigned chunk) {
    return static_cast<int>(k - first - offset(chunk)) > static_cast<int>(lane_column);
  };

  // Packed weights are private, and finished before their first use, so they can be read early.
  constexpr bool kMayWait = kStartsEarly && InPlace;
  const auto load = [&](const uint8_t* from) {
    if constexpr (kMayWait) return load_codes(from, p.l2_policy);
    else return InPlace ? load_codes(from) : load_constant_codes(from);
  };

  uint4 codes[kChunks][RowTiles][Core::kGroups];
  float block_scales[Stages];
  const auto fetch = [&] {
#pragma unroll
    for (unsigned chunk = 0; chunk < kChunks; ++chunk) {
#pragma unroll
      for (unsigned group = 0; group < kGroups; ++group) {
        const uint8_t* from = weight + static_cast<size_t>(group * kGroupRows) * static_cast<unsigned>(p.stride) +
                              offset(chunk) / kChunkColumns * chunk_stride(InPlace);
        const bool exists = inside(chunk) && (!InPlace || row + group * kGroupRows < p.n);
        codes[chunk][group / Core::kGroups][group % Core::kGroups] = exists ? load(from) : uint4{};
      }
    }
#pragma unroll
    for (unsigned stage = 0; stage < Stages; ++stage) {
      const float* from = scale + stage * Warps;
      block_scales[stage] =
          !p.block_scales || first + stage * kStride >= k ? 1.0f : InPlace ? load_scale(from) : __ldg(from);
    }
  };

  const bool must_wait = kMayWait && !p.early_stages;
  prefetch_inputs(p, blockIdx.x);
  if (!must_wait) fetch();
  if constexpr (kMayWait) {
    if (blockIdx.x < p.early_blocks) {
      if (threadIdx.x < kRows && first_row + threadIdx.x < p.n) {
        prefetch(code_at(p, true, first_row + threadIdx.x, 0), min(k, Stages * kStride));
      }
      if (p.block_scales && first < k && lane == 0) prefetch(scale);
    }
  }
  // Several grids of short, light blocks would fit on the chip at once, and crowd onto a few SMs.
  const bool short_and_light = TokenTiles > 1 && Warps == 4 && k <= kStride;
  if (!short_and_light) let_next_kernel_start();
  prefetch_factors<T>(p, first_row);
  wait_for_previous_kernel();
  if (short_and_light) let_next_kernel_start();
  if (must_wait) fetch();

  Core cores[TokenTiles][RowTiles];
  while (true) {
#pragma unroll
    for (unsigned chunk = 0; chunk < kChunks; ++chunk) {
#pragma unroll
      for (int tile = 0; tile < TokenTiles; ++tile) {
        const uint4* from = x + tile * k + offset(chunk) / 8;
        const bool exists = tile * kTileTokens + Core::token(lane) < tokens && inside(chunk);
        const Inputs inputs = exists ? as_inputs(from[0], from[1]) : Inputs{};
#pragma unroll
        for (int rows = 0; rows < RowTiles; ++rows) {
          cores[tile][rows].template accumulate<Where != Factor::kOnPartialSums>(codes[chunk][rows], inputs,
                                                                                 block_scales[chunk / kChunksPerBlock]);
        }
      }
    }
    constexpr unsigned kTurn = Stages * kStride;
    if ((first += kTurn) >= k) break;
    weight += kTurn / kChunkColumns * chunk_stride(InPlace), scale += Stages * Warps, x += kTurn / 8;
    fetch();
  }

  warp_sums.put(cores, tokens);
  warp_sums.add_and_write(p, first_token, first_row, Where == Factor::kAtTheEnd ? kExponentBias : 1.0f);
  if constexpr (kMayWait) p.lookahead.prefetch();
}

// A second stage pays only for weights that can be read early. It does not change the order of summation.
template <class Core, int RowTiles, int TokenTiles, int Warps, int Stages, bool Lean, Factor Where>
auto streaming_kernel(bool in_place) {
  return in_place ? streaming_linear<Core, RowTiles, TokenTiles, Warps, 1, Lean && Stages == 1, true, Where>
                  : streaming_linear<Core, RowTiles, TokenTiles, Warps, Stages, Lean, false, Where>;
}

template <class Core, int RowTiles, int TokenTiles, int Warps, int Stages, bool Lean>
void launch_streaming(Problem p, Queue queue) {
  constexpr Factor kPlain = TokenTiles > 1 ? Factor::kAtTheEnd : Factor::kOnPartialSums;
  auto kernel = streaming_kernel<Core, RowTiles, TokenTiles, Warps, Stages, Lean, kPlain>(p.in_place);
  if constexpr (TokenTiles == 1) {
    if (p.prescaled) kernel = streaming_kernel<Core, RowTiles, 1, Warps, Stages, Lean, Factor::kInScales>(p.in_place);
  }
  const dim3 grid(ceil_div(p.n, RowTiles * Core::kGroups * kGroupRows), ceil_div(p.m, TokenTiles * kTileTokens));
  p.fit_to_grid(grid.x * grid.y, grid.y == 1);
  void* arguments[] = {&p};
  launch(reinterpret_cast<const void*>(kernel), {grid, Warps, 0, kStartsEarly}, arguments, queue.device, queue.stream);
}

}  // namespace kernelgate::fp8
