// How the weights are cut up, and shared out among blocks and warps.
#pragma once

#include "experts/problem.h"
#include "fp4/decode.cuh"
#include "fp8/core_sm80.cuh"

namespace kernelgate::fp4::strips {

using fp8::kGroupRows;
using fp8::kTileTokens;

constexpr unsigned kWarps = 16;

// Of a *tile* of weights, which is 2 KiB. Its inputs fill at most 32 registers.
struct Shape {
  unsigned rows, token_tiles;

  KERNELGATE_ANYWHERE constexpr unsigned columns() const { return 4096 / rows; }
  KERNELGATE_ANYWHERE constexpr unsigned fragments() const { return rows / 16 * token_tiles; }  // 16 rows by 8 tokens
};

// Little is left to work out on the GPU, where it would delay the first load.
struct Layout {
  experts::Stack w;
  unsigned tokens, tiles, all_tiles;  // the first two of a block
  unsigned token_shift;               // the base-2 logarithm of the pairs of tokens whose sums a fragment keeps
  unsigned paired, inbox;             // 1 or 0, and where totals arrive, in bytes from the start of the sums
  unsigned row_vectors, group_vectors;                    // only for weights in rows
  unsigned places_apart, sum_bytes_apart, columns_apart;  // from one of a warp's tiles or strips to its next
};

}  // namespace kernelgate::fp4::strips
