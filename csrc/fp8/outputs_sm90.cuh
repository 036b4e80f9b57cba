// The end of the wgmma kernel: its parts' sums are added in a fixed order, and written.
//
// On a small layer every instruction after the last product shows in the kernel's time. So all that does not depend
// on the sums is worked out by a constructor, which the kernel can run while it would otherwise wait.
#pragma once

#include "fp8/decode.cuh"
#include "fp8/instructions_sm90.cuh"

namespace kernelgate::fp8 {

constexpr unsigned kPieceBytes = 32 * sizeof(float4);  // a *piece* is one warp's sums for 8 tokens

// Makes the compiler have the values by here.
template <class... Words>
__device__ __forceinline__ void settle(Words&... words) {
  (sm90::settle(words), ...);
}

// A lane's two rows of the MMA are neighbours in the weights, so that it can store both outputs at once. The upper
// half of the warp takes the odd one first, which keeps the warp's reads in different banks.
struct RowPair {
  unsigned even;
  bool odd_first;

  __device__ RowPair(unsigned warp, unsigned lane) : even(warp * 16 + lane / 4 * 2), odd_first(lane >= 16) {}
};

// Piece i of a tile belongs to block i % splits, which keeps the copy from part s in slot i / splits * parts + s of its
// inbox. That block's warps take its pieces in turn, which gives each warp the same rows every time.
template <class T, int Tokens, int Warps, int Teams>
class Outputs {
 public:
  static constexpr int kTiles = Tokens / kTileTokens;

  static unsigned inbox_bytes(unsigned splits) {
    return splits * Teams == 1 ? 0 : ceil_div(Warps * kTiles, splits) * splits * Teams * kPieceBytes;
  }

  // The bytes that this block receives. Every tile is sent, with tokens or without.
  static __device__ unsigned expected_bytes() {
    return (Warps * kTiles + gridDim.x - 1 - blockIdx.x) / gridDim.x * gridDim.x * Teams * kPieceBytes;
  }

  __device__ Outputs(const Problem& p, unsigned block_tokens, uint32_t inbox, sm90::Barrier received, unsigned team,
                     unsigned warp, unsigned lane)
      : received_(received), n_(p.n) {
    const unsigned split = blockIdx.x, splits = gridDim.x, parts = splits * Teams, reciprocal = 65536 / splits + 1;
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      const unsigned index = tile * Warps + warp, own = index * reciprocal >> 16;
      slots_[tile] = inbox + (own * parts + split * Teams + team) * kPieceBytes + lane * 16;
      owners_[tile] = index - own * splits;
    }
    const unsigned own = team * Warps + warp, index = own * splits + split;
    const RowPair rows(index % Warps, lane);
    const unsigned token = index / Warps * kTileTokens + lane % 4 * 2, first_token = blockIdx.y * block_tokens;
    copies_ = inbox + own * parts * kPieceBytes + lane * 16;
    row_ = blockIdx.z * Warps * 16 + rows.even;
    y_ = reinterpret_cast<uint64_t>(static_cast<T*>(p.y) + (static_cast<size_t>(first_token + token) * n_ + row_));
    tokens_left_ = row_ < n_ ? min(block_tokens, p.m - first_token) - token : 0;
    paired_ = n_ % 2 == 0 && y_ % 4 == 0;
    swap_ = rows.odd_first;
  }

  __device__ void settle_addresses() {
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) settle(slots_[tile], owners_[tile]);
    settle(copies_, y_, tokens_left_, paired_);
  }

  // Not before the last kernel has ended.
  __device__ void load_factors(const Problem& p) {
    first_ = Finisher<T>(p, row_ + swap_), second_ = Finisher<T>(p, row_ + !swap_);
  }

  // In a cluster, every block must have arrived, with its inbox free.
  __device__ void add_and_write(const float (&sums)[Tokens / 2]) {
    const unsigned splits = gridDim.x, parts = splits * Teams;
    const auto piece = [&](int tile) {
      return float4{sums[4 * tile], sums[4 * tile + 1], sums[4 * tile + 2], sums[4 * tile + 3]};
    };
    if (splits > 1) {
      sm90::wait_for_cluster();
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) sm90::send(owners_[tile], slots_[tile], piece(tile), received_);
      received_.wait(0);
    } else if constexpr (Teams > 1) {
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) sm90::store_shared(slots_[tile], piece(tile));
      __syncthreads();
    } else {
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) write(piece(tile), 1);
      return;
    }
#pragma unroll 1
    for (; static_cast<int>(tokens_left_) > 0; copies_ += Teams * Warps * parts * kPieceBytes) write(total(parts), parts);
  }

 private:
  __device__ float4 total(unsigned parts) const {
    float4 sum = {-0.0f, -0.0f, -0.0f, -0.0f};
#pragma unroll 1
    for (unsigned first = 0; first < parts; first += 4) {
      float4 more[4];
#pragma unroll
      for (unsigned i = 0; i < 4; ++i) more[i] = sm90::load_shared(copies_ + (first + i) * kPieceBytes, first + i < parts);
#pragma unroll
      for (const float4& m : more) sum = {sum.x + m.x, sum.y + m.y, sum.z + m.z, sum.w + m.w};
    }
    return sum;
  }

  // Writes the lane's two tokens, and moves on by `tiles`.
  __device__ void write(float4 sums, unsigned tiles) {
#pragma unroll
    for (int token = 0; token < 2; ++token) {
      const T first = first_(token ? sums.y : sums.x), second = second_(token ? sums.w : sums.z);
      alignas(4) const T pair[2] = {swap_ ? second : first, swap_ ? first : second};
      T* y = reinterpret_cast<T*>(y_) + token * n_;
      __builtin_assume(__isGlobal(y));
      if (static_cast<int>(tokens_left_) <= token) continue;
      if (paired_) {
        *reinterpret_cast<uint32_t*>(y) = reinterpret_cast<const uint32_t&>(pair);
      } else {
        y[0] = pair[0];
        if (row_ + 1 < n_) y[1] = pair[1];
      }
    }
    y_ += static_cast<uint64_t>(tiles * kTileTokens * sizeof(T)) * n_, tokens_left_ -= tiles * kTileTokens;
  }

  sm90::Barrier received_;
  uint32_t n_, slots_[kTiles], owners_[kTiles], copies_, row_, tokens_left_, paired_;
  uint64_t y_;
  bool swap_;
  Finisher<T> first_, second_;
};

}  // namespace kernelgate::fp8
