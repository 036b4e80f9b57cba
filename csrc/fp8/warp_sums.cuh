// The end of a kernel whose warps split the columns: their sums meet in shared memory, and are added in a fixed order.
#pragma once

#include "fp8/decode.cuh"

namespace kernelgate::fp8 {

// With `WarpBytes`, each warp's sums start so far after the last one's, and can reuse memory that was the warp's own.
template <class T, unsigned Rows, unsigned Tokens, unsigned Warps, unsigned WarpBytes = 0>
class WarpSums {
 public:
  __device__ float& at(unsigned warp, unsigned token, unsigned row) {
    return sums_[warp][token / 2 * kPair + token % 2 * Rows + row];
  }

  // Takes all of a warp's sums.
  template <class Core, unsigned TokenTiles, unsigned RowTiles>
  __device__ void put(const Core (&cores)[TokenTiles][RowTiles], unsigned tokens) {
#pragma unroll
    for (unsigned tile = 0; tile < TokenTiles; ++tile) {
#pragma unroll
      for (unsigned rows = 0; rows < RowTiles; ++rows) {
        cores[tile][rows].finish(threadIdx.x % 32, [&](unsigned token, unsigned row, float sum) {
          token += tile * kTileTokens;
          if (token < tokens) at(threadIdx.x / 32, token, rows * Rows / RowTiles + row) = sum;
        });
      }
    }
  }

  // For all of the block's threads, once each has put its sums. A thread takes one row, and every so many tokens.
  __device__ void add_and_write(const Problem& p, unsigned first_token, unsigned first_row,
                                float factor = kExponentBias) {
    constexpr unsigned kApart = Warps * 32 / Rows, kEach = ceil_div(Tokens, kApart);
    __syncthreads();
    const unsigned row = threadIdx.x % Rows, token = threadIdx.x / Rows;
    const unsigned tokens = min(Tokens, p.m - first_token);
    if (token >= tokens || first_row + row >= p.n) return;
    const Finisher<T> finish(p, first_row + row);
    T* y = static_cast<T*>(p.y) + (static_cast<size_t>(first_token + token) * p.n + first_row + row);
    float totals[kEach];
#pragma unroll
    for (unsigned i = 0; i < kEach; ++i) {
      const unsigned own = Tokens % kApart ? min(token + i * kApart, Tokens - 1) : token + i * kApart;
      totals[i] = at(0, own, row);
#pragma unroll
      for (unsigned warp = 1; warp < Warps; ++warp) totals[i] += at(warp, own, row);
    }
#pragma unroll
    for (unsigned i = 0; i < kEach; ++i) {
      const T result = finish(totals[i], factor);
      if (token + i * kApart < tokens) y[static_cast<size_t>(i * kApart) * p.n] = result;
    }
  }

 private:
  static constexpr unsigned kPair = 2 * Rows + 8;  // of tokens. The 8 spreads a warp's writes over the banks.
  static constexpr unsigned kOwn = Tokens / 2 * kPair;
  static_assert(WarpBytes == 0 || WarpBytes >= kOwn * sizeof(float));

  float sums_[Warps][WarpBytes ? WarpBytes / sizeof(float) : kOwn];
};

}  // namespace kernelgate::fp8
