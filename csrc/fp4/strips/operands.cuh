// A warp's inputs and weights, both in registers, and their product.
#pragma once

#include "fp4/decode.cuh"
#include "fp8/core_sm80.cuh"

namespace kernelgate::fp4::strips {

using fp8::kGroupRows;
using fp8::kTileTokens;

constexpr unsigned kVectorCodes = 32, kChunkColumns = 4 * kVectorCodes;  // a lane loads a quarter of a *chunk*

// A *tile* of weights is 2 KiB, and its inputs fill 32 registers: 16 rows by 256 columns for up to 8 tokens, or 32 by
// 128 for 16.
struct Shape {
  unsigned token_tiles;

  KERNELGATE_ANYWHERE constexpr unsigned chunks() const { return 2 / token_tiles; }
  KERNELGATE_ANYWHERE constexpr unsigned columns() const { return chunks() * kChunkColumns; }
  KERNELGATE_ANYWHERE constexpr unsigned groups() const { return 2 * token_tiles; }
  KERNELGATE_ANYWHERE constexpr unsigned rows() const { return groups() * kGroupRows; }
  KERNELGATE_ANYWHERE constexpr unsigned fragments() const { return token_tiles * token_tiles; }  // 16 rows by 8 tokens
};

template <unsigned TokenTiles>
struct Inputs {
  static constexpr unsigned kChunks = Shape{TokenTiles}.chunks();

  fp8::Inputs halves[TokenTiles][kChunks][2];  // of the lane's quarter, in the order of the codes

  // Of a strip that is loaded from column `start` on. Those before `first` belong to another, and are zero.
  __device__ void load(const uint16_t* x, unsigned tokens, unsigned k, unsigned start, unsigned first) {
    const unsigned column = start + threadIdx.x % 4 * kVectorCodes;
#pragma unroll
    for (unsigned tile = 0; tile < TokenTiles; ++tile) {
      const unsigned token = tile * kTileTokens + threadIdx.x / 4;
      const uint4* from = reinterpret_cast<const uint4*>(x + (token * k + column));
#pragma unroll
      for (unsigned chunk = 0; chunk < kChunks; ++chunk) {
        uint4 v[4] = {};
        if (token < tokens && column + chunk * kChunkColumns >= first) {
#pragma unroll
          for (unsigned i = 0; i < 4; ++i) v[i] = from[chunk * kChunkColumns / 8 + i];
        }
        halves[tile][chunk][0] = in_order_of_codes(fp8::as_inputs(v[0], v[1]));
        halves[tile][chunk][1] = in_order_of_codes(fp8::as_inputs(v[2], v[3]));
      }
    }
  }
};

template <Format F, class T, unsigned TokenTiles>
class Tile {
  static constexpr unsigned kChunks = Shape{TokenTiles}.chunks(), kGroups = Shape{TokenTiles}.groups();
  static constexpr unsigned kVectors = kChunks * kGroups, kFragments = Shape{TokenTiles}.fragments();

 public:
  using Sums = float[kFragments][4];
  static constexpr float kFactorOnSums = F == Format::kNvfp4 ? kRestOfE4m3Scale : 1.0f;

  // The weights are contiguous, so the number of the lane's first vector finds both codes and scales. The loads are
  // volatile so that they stay where they are.
  __device__ void load(const uint8_t* codes, const uint8_t* scales, unsigned first, unsigned group_vectors) {
#pragma unroll
    for (unsigned i = 0; i < kVectors; ++i) {
      const size_t vector = size_t{first + i / kChunks * group_vectors} + i % kChunks * 4;
      const uint8_t* own = scales + vector * (kVectorCodes >> group_shift(F));
      if constexpr (F == Format::kMxfp4) asm volatile("ld.global.u8 %0, [%1];" : "=r"(scales_[i]) : "l"(own));
      else asm volatile("ld.global.u16 %0, [%1];" : "=r"(scales_[i]) : "l"(own));
      codes_[i] = fp8::load_codes_once(codes + vector * sizeof(uint4));
    }
  }

  // Or the compiler would copy it ahead of time, in every turn of a loop.
  __device__ void take(const Tile& other) { *this = other, settle(); }

  // A warp can only wait for all its loads together. So the next ones start in `once_loaded`, and not before.
  template <class Callback>
  __device__ void multiply(Sums& sums, const Inputs<TokenTiles>& x, Callback once_loaded) {
    if constexpr (F == Format::kNvfp4) {
#pragma unroll
      for (uint32_t& scales : scales_) scales = e4m3_factors<T>(scales);
      settle();
      once_loaded();
      return accumulate(sums, x, scales_);
    }
    Windows<T> windows;
    const bool has_one_window = __all_sync(~0u, windows.holds(scales_));  // as nearly always
    once_loaded();
    if (has_one_window) {
      windows.to_factors_within(scales_);
      return accumulate(sums, x, scales_);
    }
    do {
      settle();  // or the decoded codes would be kept for all the passes
      uint32_t factors[kVectors];
#pragma unroll
      for (unsigned i = 0; i < kVectors; ++i) factors[i] = scales_[i];
      windows.to_factors(factors);
      Sums parts = {};
      accumulate(parts, x, factors);
#pragma unroll
      for (unsigned i = 0; i < 4 * kFragments; ++i) {
        sums[i / 4][i % 4] = __fmaf_rn(parts[i / 4][i % 4], windows.rest_of_scale(), sums[i / 4][i % 4]);
      }
    } while (windows.next());
  }

 private:
  __device__ void settle() {
#pragma unroll
    for (unsigned i = 0; i < kVectors; ++i) {
      asm volatile("" : "+r"(codes_[i].x), "+r"(codes_[i].y), "+r"(codes_[i].z), "+r"(codes_[i].w), "+r"(scales_[i]));
    }
  }

  __device__ void accumulate(Sums& sums, const Inputs<TokenTiles>& x, const uint32_t (&factors)[kVectors]) const {
#pragma unroll
    for (unsigned turn = 0; turn < 4 * kVectors; ++turn) {
      const unsigned rows = turn % (kGroups / 2), word = turn / (kGroups / 2) / 2, pair = turn / (kGroups / 2) % 4 * 2;
      const unsigned chunk = word / 4, half = word / 2 % 2;
      uint32_t a[4];
#pragma unroll
      for (unsigned i = 0; i < 4; ++i) {
        const unsigned own = (2 * rows + i % 2) * kChunks + chunk;
        const uint4& v = codes_[own];
        uint32_t factor = factors[own];
        if (F == Format::kNvfp4) factor = __byte_perm(factor, 0, half ? 0x3232 : 0x1010);
        a[i] = decode_pair<T>(half ? Codes{{v.z, v.w}, factor} : Codes{{v.x, v.y}, factor}, pair + i / 2);
      }
#pragma unroll
      for (unsigned tile = 0; tile < TokenTiles; ++tile) {
        const uint32_t* pairs = x.halves[tile][chunk][half].pairs;
        fp8::MmaCore<T, 2>::mma(sums[rows * TokenTiles + tile], a, pairs[pair], pairs[pair + 1]);
      }
    }
  }

  uint4 codes_[kVectors];
  uint32_t scales_[kVectors];
};

}  // namespace kernelgate::fp4::strips
