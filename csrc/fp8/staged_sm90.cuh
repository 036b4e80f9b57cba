// The FP8 kernel for a small, packed layer on Hopper, with 16 tokens to a block. Its warps split the columns, as in the
// streaming kernel, but load all of their weights while the previous kernel still runs.
//
// From then on latency sets the time, and the next kernel's loads make each trip to L2 slow. So a warp asks for all its
// part of x at once. There are no registers left for that, so it is *staged* in shared memory.
#pragma once

#include "cuda_launch.h"
#include "fp8/core_sm80.cuh"
#include "fp8/warp_sums.cuh"

namespace kernelgate::fp8 {

constexpr unsigned kStagedWarps = 8, kStagedTiles = 2, kStagedTokens = kStagedTiles * kTileTokens;
constexpr unsigned kTokenVectors = kChunkColumns / 8;  // 16-byte parts of one token's chunk

struct StagedChunk {
  uint4 vectors[kStagedTokens][kTokenVectors];

  // Neighbouring tokens are read together, so the odd ones swap their vectors in pairs, which puts them in other banks.
  __device__ uint4& at(unsigned token, unsigned vector) { return vectors[token][vector ^ token % 2]; }
};

// Where the codes do not exist, x is zero, and any bits will do. Clearing them would delay the loads that follow.
// With `.nc`, the compiler would move the loads past the wait.
__device__ __forceinline__ uint4 load_codes_or_anything(const uint8_t* address, bool exists) {
  uint4 v;
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %5, 0; @p ld.global.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4]; }"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "l"(address), "r"(uint32_t{exists}));
  return v;
}

__device__ __forceinline__ void end_group_of_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// For all of the warp's copies but its last few groups.
__device__ __forceinline__ void wait_for_copies(unsigned groups_left) {
  switch (groups_left) {
    case 0: asm volatile("cp.async.wait_group 0;" ::: "memory"); break;
    case 1: asm volatile("cp.async.wait_group 1;" ::: "memory"); break;
    case 2: asm volatile("cp.async.wait_group 2;" ::: "memory"); break;
    default: asm volatile("cp.async.wait_group 3;" ::: "memory");
  }
  __syncwarp();
}

template <class T, unsigned RowTiles, unsigned Steps>
__global__ void __launch_bounds__(kStagedWarps * 32, 2) staged_linear(const Problem p) {
  constexpr unsigned kRows = RowTiles * 2 * kGroupRows, kChunks = Steps * kChunksPerBlock;
  extern __shared__ StagedChunk staged[];  // for each warp, its chunks

  const unsigned lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const unsigned k = p.k, first_row = blockIdx.x * kRows, first_token = blockIdx.y * kStagedTokens;
  const unsigned first = warp * kScaleBlock;
  const auto offset = [](unsigned chunk) {
    return chunk / kChunksPerBlock * kStagedWarps * kScaleBlock + chunk % kChunksPerBlock * kChunkColumns;
  };
  const auto has = [&](unsigned chunk) { return first + offset(chunk) < k; };

  prefetch_inputs(p, blockIdx.x);
  prefetch_factors<T>(p, first_row);
  const float* scale = p.block_scales + (first_row / kScaleBlock * ceil_div(k, kScaleBlock) + warp);
  float scales[Steps];
#pragma unroll
  for (unsigned step = 0; step < Steps; ++step) {
    scales[step] = p.block_scales && has(step * kChunksPerBlock) ? load_scale(scale + step * kStagedWarps) : 1.0f;
  }
  const uint8_t* weight = code_at(p, false, first_row, first) + lane * kVectorColumns;
  uint4 codes[kChunks][RowTiles][2];
#pragma unroll
  for (unsigned group = 0; group < 2 * RowTiles; ++group) {
    const uint8_t* from = weight + group * kGroupRows * static_cast<unsigned>(p.stride);
#pragma unroll
    for (unsigned chunk = 0; chunk < kChunks; ++chunk) {
      codes[chunk][group / 2][group % 2] = load_codes_or_anything(from + offset(chunk) * kGroupRows, has(chunk));
    }
  }

  wait_for_previous_kernel();
  // Any sooner, and more grids would fit on the chip, whose blocks then crowd onto a few SMs.
  let_next_kernel_start();

  // A warp's copy takes four tokens' lines.
  constexpr unsigned kTogether = ceil_div(kChunks, 4);  // chunks in each of up to four groups
  StagedChunk* own = staged + warp * kChunks;
  const unsigned vector = lane % kTokenVectors;
#pragma unroll
  for (unsigned chunk = 0; chunk < kChunks; ++chunk) {
#pragma unroll
    for (unsigned four = 0; four < kStagedTokens; four += 4) {
      const unsigned token = four + lane / kTokenVectors;
      const uint4* x = static_cast<const uint4*>(p.x) + (((first_token + token) * k + first) / 8 + vector);
      const bool exists = first_token + token < p.m && first + offset(chunk) + vector * 8 < k;
      begin_copy(own[chunk].at(token, vector), x + offset(chunk) / 8, exists);
    }
    if ((chunk + 1) % kTogether == 0) end_group_of_copies();
  }

  MmaCore<T, 2> cores[kStagedTiles][RowTiles];
#pragma unroll
  for (unsigned chunk = 0; chunk < kChunks; ++chunk) {
    if (chunk && chunk % kChunksPerBlock == 0 && !has(chunk)) break;
    if (chunk % kTogether == 0) wait_for_copies((kChunks - 1 - chunk) / kTogether);
#pragma unroll
    for (unsigned tile = 0; tile < kStagedTiles; ++tile) {
      const unsigned token = tile * kTileTokens + lane / 4;
      const Inputs inputs = as_inputs(own[chunk].at(token, lane % 4 * 2), own[chunk].at(token, lane % 4 * 2 + 1));
#pragma unroll
      for (unsigned rows = 0; rows < RowTiles; ++rows) {
        cores[tile][rows].template accumulate<true>(codes[chunk][rows], inputs, scales[chunk / kChunksPerBlock]);
      }
    }
  }

  // The sums take x's place, so that two grids fit in shared memory.
  wait_for_copies(0);
  using Sums = WarpSums<T, kRows, kStagedTokens, kStagedWarps, kChunks * sizeof(StagedChunk)>;
  auto& warp_sums = *reinterpret_cast<Sums*>(staged);
  warp_sums.put(cores, kStagedTokens);
  warp_sums.add_and_write(p, first_token, first_row);
}

// False if the plan names another block, or the problem is not one that it takes.
template <class T, int Rows, int Steps>
bool launch_staged(Problem p, const Plan& plan, Queue queue) {
  if (plan.rows != Rows || plan.stages != Steps) return false;
  if (p.in_place || p.m > 2 * kStagedTokens || p.k > kStagedWarps * Steps * kScaleBlock) return false;
  const OnDevice on_device(queue.device);
  const auto kernel = reinterpret_cast<const void*>(staged_linear<T, Rows / (2 * kGroupRows), Steps>);
  constexpr size_t kBytes = kStagedWarps * Steps * kChunksPerBlock * sizeof(StagedChunk);
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kBytes));
  void* arguments[] = {&p};
  const dim3 grid(ceil_div(p.n, Rows), ceil_div(p.m, kStagedTokens));
  launch(kernel, {grid, kStagedWarps, kBytes, true}, arguments, queue.device, queue.stream);
  return true;
}

}  // namespace kernelgate::fp8
