// The FP8 kernel for batches, on chips without wgmma. A block's warps take some rows each, and share x in shared memory.
// Where that makes too few blocks, several split the columns, and a second kernel adds their sums in a fixed order.
#pragma once

#include "cuda_launch.h"
#include "fp8/decode.cuh"

namespace kernelgate::fp8 {

constexpr int kTiledRows = kScaleBlock;  // so a block has one scale at a time
// Volta's tensor cores need four times the registers for the same sums, so there a warp takes fewer rows.
constexpr int kTiledWarps = kOldestArchitecture >= 800 ? 4 : 8;

// Copies 16 bytes, or zeros, to shared memory. Volta has no cp.async, so there they wait in registers until `end`.
struct Copy {
#if __CUDA_ARCH__ >= 800
  __device__ void begin(uint4& to, const uint4* from, bool exists) { begin_copy(to, from, exists); }
  __device__ void end(uint4&) const { asm volatile("cp.async.wait_all;" ::: "memory"); }
#else
  uint4 held;
  __device__ void begin(uint4&, const uint4* from, bool exists) { held = exists ? *from : uint4{}; }
  __device__ void end(uint4& to) const { to = held; }
#endif
};

template <class Core, int TokenTiles, int Warps>
__global__ void __launch_bounds__(Warps * 32, 8 / Warps) tiled_linear(const Problem p, float* partial_sums) {
  using T = typename Core::Element;
  constexpr unsigned kWarpRows = kTiledRows / Warps, kTileRows = Core::kGroups * kGroupRows,
                     kRowTiles = kWarpRows / kTileRows;
  constexpr unsigned kTokens = TokenTiles * kTileTokens, kVectors = kScaleBlock / 8;  // of x, for each token
  constexpr unsigned kCopiedTokens = Warps * 32 / kVectors;                           // at once
  // One stage is filled while the next is used, and slower warps may still be reading the third.
  constexpr unsigned kStages = 3;
  __shared__ uint4 staged[kStages][kTokens][kVectors];
  // Spreads the vectors that eight lanes read together over the banks, in either core's order of lanes.
  const auto swizzled = [](unsigned token, unsigned vector) { return vector ^ (token & 1) ^ (token & 2) << 1; };

  const unsigned lane = threadIdx.x % 32, k = p.k, blocks = ceil_div(k, kScaleBlock);
  const unsigned first_token = blockIdx.x * kTokens, first_row = blockIdx.y * kTiledRows,
                 warp_row = threadIdx.x / 32 * kWarpRows;
  const unsigned begin = uniform(blocks * blockIdx.z / gridDim.z), end = uniform(blocks * (blockIdx.z + 1) / gridDim.z);
  const unsigned lane_column = Core::quarter(lane) * kVectorColumns, chunk_step = chunk_stride(p.in_place);

  // Rows and columns past the last one repeat it. There, x is zero or the sum is dropped.
  const uint8_t* rows[kWarpRows / kGroupRows];
#pragma unroll
  for (unsigned group = 0; group < kWarpRows / kGroupRows; ++group) {
    rows[group] = code_at(p, p.in_place, min(first_row + warp_row + group * kGroupRows + Core::row(lane), p.n - 1), 0);
  }
  uint4 next_codes[kChunksPerBlock][kRowTiles][Core::kGroups];
  float next_scale;
  const auto fetch_weights = [&](unsigned block) {
#pragma unroll
    for (int chunk = 0; chunk < kChunksPerBlock; ++chunk) {
      const unsigned column = min(block * kScaleBlock + chunk * kChunkColumns + lane_column, k - kVectorColumns);
      const unsigned offset = column / kChunkColumns * chunk_step + column % kChunkColumns;
#pragma unroll
      for (unsigned group = 0; group < kWarpRows / kGroupRows; ++group) {
        next_codes[chunk][group / Core::kGroups][group % Core::kGroups] = load_codes(rows[group] + offset);
      }
    }
    next_scale = p.block_scales ? load_scale(p.block_scales + blockIdx.y * blocks + block) : 1.0f;
  };

  const unsigned copied_token = threadIdx.x / kVectors, copied_vector = threadIdx.x % kVectors;
  Copy copies[kTokens / kCopiedTokens];
  const auto place = [&](unsigned stage, unsigned i) -> uint4& {
    return staged[stage][i * kCopiedTokens + copied_token][swizzled(copied_token, copied_vector)];
  };
  const uint4* x = static_cast<const uint4*>(p.x) + static_cast<size_t>(first_token) * (k / 8);
  const auto fetch_inputs = [&](unsigned block, unsigned stage) {
    const unsigned vector = block * kVectors + copied_vector;
#pragma unroll
    for (unsigned i = 0; i < kTokens / kCopiedTokens; ++i) {
      const unsigned token = i * kCopiedTokens + copied_token;
      const bool exists = first_token + token < p.m && vector < k / 8;
      copies[i].begin(place(stage, i), x + (exists ? token * (k / 8) + vector : 0), exists);
    }
  };

  const bool must_wait = kStartsEarly && p.in_place;
  if (!must_wait) fetch_weights(begin);
  let_next_kernel_start();
  wait_for_previous_kernel();
  if (must_wait) fetch_weights(begin);
  fetch_inputs(begin, 0);

  Core cores[TokenTiles][kRowTiles];
  for (unsigned block = begin, stage = 0; block < end; ++block) {
#pragma unroll
    for (unsigned i = 0; i < kTokens / kCopiedTokens; ++i) copies[i].end(place(stage, i));
    uint4 codes[kChunksPerBlock][kRowTiles][Core::kGroups];
    memcpy(codes, next_codes, sizeof(codes));
    const float scale = next_scale;
    const unsigned next_stage = stage + 1 == kStages ? 0 : stage + 1;
    // Before the barrier, which keeps the compiler from delaying the loads until the arithmetic is over.
    if (block + 1 < end) fetch_weights(block + 1), fetch_inputs(block + 1, next_stage);
    __syncthreads();
#pragma unroll
    for (int chunk = 0; chunk < kChunksPerBlock; ++chunk) {
#pragma unroll
      for (int tile = 0; tile < TokenTiles; ++tile) {
        const unsigned token = Core::token(lane), vector = chunk * 8 + Core::quarter(lane) * 2;
        const uint4* line = staged[stage][tile * kTileTokens + token];
        const Inputs inputs = as_inputs(line[swizzled(token, vector)], line[swizzled(token, vector + 1)]);
#pragma unroll
        for (unsigned i = 0; i < kRowTiles; ++i) {
          cores[tile][i].template accumulate<true>(codes[chunk][i], inputs, scale);
        }
      }
    }
    stage = next_stage;
  }

  // The sums pass through shared memory, so that each thread ends with one row and a warp writes whole lines.
  auto& sums = reinterpret_cast<float(&)[kTokens][kTiledRows]>(staged);
  static_assert(sizeof(sums) <= sizeof(staged));
  const auto sum_of = [&](unsigned token, unsigned row) -> float& {
    return sums[token][(row + token * 4) % kTiledRows];
  };
  __syncthreads();
#pragma unroll
  for (int tile = 0; tile < TokenTiles; ++tile) {
#pragma unroll
    for (unsigned i = 0; i < kRowTiles; ++i) {
      cores[tile][i].finish(lane, [&](int token, int row, float sum) {
        sum_of(tile * kTileTokens + token, warp_row + i * kTileRows + row) = sum;
      });
    }
  }
  __syncthreads();
  const unsigned row = first_row + threadIdx.x % kTiledRows;
  if (row >= p.n) return;
  const Finisher<T> finish(p, row);
  for (unsigned token = threadIdx.x / kTiledRows; token < min(kTokens, p.m - first_token);
       token += Warps * 32 / kTiledRows) {
    const size_t output = static_cast<size_t>(first_token + token) * p.n + row;
    if (gridDim.z == 1) {
      static_cast<T*>(p.y)[output] = finish(sum_of(token, row));
    } else {
      partial_sums[static_cast<size_t>(blockIdx.z) * p.m * p.n + output] = sum_of(token, row);
    }
  }
}

constexpr int kAddingWarps = 8;

template <class T>
__global__ void __launch_bounds__(kAddingWarps * 32)
    add_splits(const Problem p, const float* partial_sums, int splits) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  const unsigned row = blockIdx.x * kAddingWarps * 32 + threadIdx.x;
  if (row >= p.n) return;
  const size_t output = static_cast<size_t>(blockIdx.y) * p.n + row;
  float total = partial_sums[output];
#pragma unroll 4
  for (int split = 1; split < splits; ++split) total += partial_sums[static_cast<size_t>(split) * p.m * p.n + output];
  static_cast<T*>(p.y)[output] = Finisher<T>(p, row)(total);
}

template <class Core, int TokenTiles, int Warps>
void launch_tiled(Problem p, Plan plan, Queue queue) {
  const dim3 grid(ceil_div(p.m, TokenTiles * kTileTokens), ceil_div(p.n, kTiledRows), plan.splits);
  void* arguments[] = {&p, &plan.partial_sums, &plan.splits};
  launch(reinterpret_cast<const void*>(tiled_linear<Core, TokenTiles, Warps>), {grid, Warps, 0, kStartsEarly},
         arguments, queue.device, queue.stream);
  if (plan.splits == 1) return;
  const Launch adding{dim3(ceil_div(p.n, kAddingWarps * 32), p.m), kAddingWarps, 0, kStartsEarly};
  launch(reinterpret_cast<const void*>(add_splits<typename Core::Element>), adding, arguments, queue.device,
         queue.stream);
}

}  // namespace kernelgate::fp8
