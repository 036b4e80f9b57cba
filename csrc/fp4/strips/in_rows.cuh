// A warp's inputs and weights, both in registers, for weights in rows, as checkpoints have them.
#pragma once

#include "fp4/strips/layout.cuh"

namespace kernelgate::fp4::strips {

template <Format F, class T, unsigned TokenTiles>
class InRows {
  static constexpr unsigned kVectorCodes = 32, kChunkColumns = 4 * kVectorCodes;  // a lane loads a quarter of a *chunk*
  static constexpr unsigned kChunks = 2 / TokenTiles, kGroups = 2 * TokenTiles, kVectors = kChunks * kGroups;

 public:
  using Element = T;
  static constexpr Format kFormat = F;
  static constexpr unsigned kRows = kGroups * kGroupRows, kTokenTiles = TokenTiles, kFactors = kVectors;
  using Sums = float[TokenTiles * TokenTiles][4];

  struct Inputs {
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

  static void describe(Layout& l, unsigned teams) {
    l.row_vectors = l.w.k / kVectorCodes, l.group_vectors = kGroupRows * l.row_vectors;
    l.places_apart = teams * kRows * l.row_vectors;
  }

  // Where the lane finds a tile. The weights are contiguous, so its first vector's number finds both codes and scales.
  static __device__ unsigned place(const Layout& l, unsigned row, unsigned column) {
    return row * l.row_vectors + (threadIdx.x / 4 * l.row_vectors + threadIdx.x % 4) + column / kVectorCodes;
  }

  // The weights' row that the kernel knows by this number.
  static __device__ unsigned true_row(unsigned row) { return row; }

  static __device__ float global_scale(const Layout&) { return 1.0f; }  // each row has its own

  // A warp's share of the block's first tiles.
  static __device__ void prefetch(const Layout& l, unsigned first_row, unsigned start, unsigned width, unsigned warp) {
    if (threadIdx.x > 0) return;
    const unsigned k = l.w.k;
    const size_t first = first_row + warp * (kRows / kWarps);
#pragma unroll
    for (unsigned row = 0; row < kRows / kWarps; ++row) {
      fp8::prefetch(l.w.codes + (first + row) * (k / 2) + start / 2, width / 2);
    }
    fp8::prefetch(l.w.groups.scales + first * (k >> group_shift(F)) + (start >> group_shift(F)));
  }

  // The loads are volatile so that they stay where they are.
  __device__ void load(const Layout& l, unsigned place) {
#pragma unroll
    for (unsigned i = 0; i < kVectors; ++i) {
      const size_t vector = size_t{place + i / kChunks * l.group_vectors} + i % kChunks * 4;
      const uint8_t* own = l.w.groups.scales + vector * (kVectorCodes >> group_shift(F));
      if constexpr (F == Format::kMxfp4) asm volatile("ld.global.u8 %0, [%1];" : "=r"(scales_[i]) : "l"(own));
      else asm volatile("ld.global.u16 %0, [%1];" : "=r"(scales_[i]) : "l"(own));
      codes_[i] = fp8::load_codes_once(l.w.codes + vector * sizeof(uint4));
    }
  }

  __device__ void settle() {
#pragma unroll
    for (unsigned i = 0; i < kVectors; ++i) {
      asm volatile("" : "+r"(codes_[i].x), "+r"(codes_[i].y), "+r"(codes_[i].z), "+r"(codes_[i].w), "+r"(scales_[i]));
    }
  }

  __device__ bool lie_in(const Windows<T>& window) const { return window.holds(scales_); }

  // What `accumulate` takes factor `i` from: in MXFP4, and in NVFP4.
  __device__ uint32_t scales(const Layout&, unsigned i) const { return scales_[i]; }
  __device__ uint32_t e4m3_factors(const Layout&, unsigned i) const { return fp4::e4m3_factors<T>({scales_[i]}, 0, 1); }

  template <class Factors>
  __device__ void accumulate(Sums& sums, const Inputs& x, Factors factors) const {
#pragma unroll
    for (unsigned turn = 0; turn < 4 * kVectors; ++turn) {
      const unsigned rows = turn % (kGroups / 2), word = turn / (kGroups / 2) / 2, pair = turn / (kGroups / 2) % 4 * 2;
      const unsigned chunk = word / 4, half = word / 2 % 2;
      uint32_t a[4];
#pragma unroll
      for (unsigned i = 0; i < 4; ++i) {
        const unsigned own = (2 * rows + i % 2) * kChunks + chunk;
        const uint4& v = codes_[own];
        uint32_t factor = factors(own);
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

 private:
  uint4 codes_[kVectors];
  uint32_t scales_[kVectors];
};

}  // namespace kernelgate::fp4::strips
