// How the work of kernel.cuh is cut up, and where it lies in shared memory.
//
// A block takes a *band* of 32 rows at a time. The copy engine brings a band in *turns* of 2,048 columns, each into a
// *stage*. A turn is 16 *chunks*, which the multiplying warps share out.
#pragma once

#include "formats.h"
#include "fp8/decode.cuh"
#include "fp8/instructions_sm90.cuh"

namespace kernelgate::fp4::resident {

using fp8::ceil_div;
using fp8::kGroupRows;
using fp8::kTileTokens;

constexpr unsigned kRowTiles = 2, kGroups = 2 * kRowTiles, kRows = kGroups * kGroupRows;
constexpr unsigned kChunks = 16, kChunkColumns = 128, kTurnColumns = kChunks * kChunkColumns;
// A box of the copy engine is a line of each row, which holds two chunks.
constexpr unsigned kLineBytes = 128, kBoxColumns = 2 * kLineBytes, kBoxBytes = kRows * kLineBytes;
constexpr unsigned kCodeBytes = kRows * kTurnColumns / 2;
constexpr unsigned kTokenBytes = kChunkColumns * sizeof(uint16_t);  // of one chunk
constexpr unsigned kSumBytes = kChunks * kRowTiles * 32 * sizeof(float4);
constexpr unsigned kMostStages = 4, kBarrierBytes = (2 * kMostStages + 2) * sizeof(uint64_t);

KERNELGATE_ANYWHERE constexpr unsigned scales_of_turn(Format format) { return kTurnColumns >> group_shift(format); }
KERNELGATE_ANYWHERE constexpr unsigned scale_bytes(Format format) { return kRows * scales_of_turn(format); }
KERNELGATE_ANYWHERE constexpr unsigned stage_bytes(Format format) { return kCodeBytes + scale_bytes(format); }

// With two tiles of tokens, half as many warps take two chunks each. The sums of more would not fit.
KERNELGATE_ANYWHERE constexpr unsigned multiplying_warps(unsigned token_tiles) { return kChunks / token_tiles; }
KERNELGATE_ANYWHERE constexpr unsigned all_warps(unsigned token_tiles) {
  return multiplying_warps(token_tiles) + kRowTiles + 1;
}

struct Layout {
  CUtensorMap codes, scales;
  unsigned stages;
  unsigned slots;                   // for a turn of x each: one for every turn if they fit, and else two
  unsigned sums, barriers, inputs;  // offsets, behind the stages
};

// A stage or a slot, and the parity of the times that they have all been used.
struct Cursor {
  unsigned place = 0, parity = 0;

  __device__ void advance(unsigned places) {
    if (++place == places) place = 0, parity ^= 1;
  }
};

struct Barriers {
  uint32_t address;

  __device__ sm90::Barrier filled(unsigned stage) const { return {address + stage * 8}; }
  __device__ sm90::Barrier emptied(unsigned stage) const { return filled(kMostStages + stage); }
  __device__ sm90::Barrier sums_written() const { return filled(2 * kMostStages); }
  __device__ sm90::Barrier sums_read() const { return filled(2 * kMostStages + 1); }
};

// Once all of a warp's lanes are done.
__device__ __forceinline__ void arrive_as_warp(sm90::Barrier barrier) {
  __syncwarp();
  if (threadIdx.x % 32 == 0) barrier.arrive();
}

// The lane's row in each group. Two that are read together are four apart, so the swizzle puts them in other banks.
__device__ __forceinline__ unsigned row_of_lane() { return threadIdx.x / 4 % 2 * 4 + threadIdx.x / 8 % 4; }

}  // namespace kernelgate::fp4::resident
