// A warp's chunks of x in shared memory, in the order in which decode.cuh gives their codes.
#pragma once

#include "fp4/decode.cuh"
#include "fp4/resident/layout.cuh"

namespace kernelgate::fp4::resident {

template <unsigned TokenTiles>
class Inputs {
  static constexpr unsigned kOwnChunks = TokenTiles;

 public:
  __device__ Inputs(uint32_t memory, const uint16_t* x, unsigned tokens, unsigned k, unsigned first_chunk)
      : memory_(memory + first_chunk * tokens * kTokenBytes), x_(x), tokens_(tokens), k_(k), first_chunk_(first_chunk) {
#pragma unroll
    for (unsigned i = 0; i < 2 * TokenTiles; ++i) {
      const unsigned token = min(i / 2 * kTileTokens + threadIdx.x % 32 / 4, tokens - 1);  // later ones repeat the last
      places_[i / 2][i % 2] = memory_ + place(token, threadIdx.x % 4, i % 2);
      sm90::settle(places_[i / 2][i % 2]);
    }
  }

  // Columns past the last one are neither copied nor used.
  __device__ void begin_copy(unsigned slot, unsigned turn) const {
    const unsigned column = turn * kTurnColumns + first_chunk_ * kChunkColumns + threadIdx.x % 16 * 8;
    if (column >= k_) return;
    const uint16_t* from = x_ + (threadIdx.x / 16 % 2 * k_ + column);
    for_own_vectors(slot, [&](uint4& to, unsigned chunk, unsigned token) {
      fp8::begin_copy(to, reinterpret_cast<const uint4*>(from + (token * k_ + chunk * kChunkColumns)), true);
    });
  }

  __device__ void end_copy(unsigned slot) const {
    asm volatile("cp.async.wait_all;" ::: "memory");
    for_own_vectors(slot, [](uint4& vector, unsigned, unsigned) {
      const fp8::Inputs ordered = in_order_of_codes(fp8::as_inputs(vector, {}));
      vector = {ordered.pairs[0], ordered.pairs[1], ordered.pairs[2], ordered.pairs[3]};
    });
    __syncwarp();
  }

  // The 8 columns that meet one of the lane's four words of codes.
  __device__ uint4 of_word(unsigned slot, unsigned chunk, unsigned tile, unsigned word) const {
    return sm90::shared_at<uint4>(places_[tile][word % 2] + offset_of(slot, chunk) + word / 2 * kLineBytes);
  }

 private:
  __device__ unsigned offset_of(unsigned slot, unsigned chunk) const {
    return (slot * kChunks + chunk) * tokens_ * kTokenBytes;
  }

  // The four quarters of two neighbouring tokens are read together, and so lie in different banks.
  static __device__ unsigned place(unsigned token, unsigned quarter, unsigned word) {
    return token * kTokenBytes + word / 2 * kLineBytes + ((word ^ token) % 2 * 4 + quarter) * sizeof(uint4);
  }

  // Each half of the warp has every other token. `token` is that of the first half.
  template <class Visit>
  __device__ void for_own_vectors(unsigned slot, Visit visit) const {
    const unsigned half = threadIdx.x / 16 % 2;
    const uint32_t first = memory_ + place(half, threadIdx.x / 4 % 4, threadIdx.x % 4);
#pragma unroll
    for (unsigned token = 0; token < TokenTiles * kTileTokens; token += 2) {
#pragma unroll
      for (unsigned chunk = 0; chunk < kOwnChunks; ++chunk) {
        const uint32_t address = first + offset_of(slot, chunk) + token * kTokenBytes;
        if (token + half < tokens_) visit(sm90::shared_at<uint4>(address), chunk, token);
      }
    }
  }

  const uint32_t memory_;
  const uint16_t* const x_;
  const unsigned tokens_, k_, first_chunk_;
  uint32_t places_[TokenTiles][2];
};

}  // namespace kernelgate::fp4::resident
