// The same as in_rows.cuh, for weights that a server has repacked: kernelgate/ops/formats/fp4_tiles.py has the layout.
// It takes 8 tokens of BF16 at a time. With 16, it would barely match the server's own kernel.
//
// A warp takes the first or the second 256 bytes of a server's tile of 64 rows, for eight *slices* of 16 columns. Each
// word of them is one MMA's operand as it stands.
#pragma once

#include "fp4/strips/layout.cuh"

namespace kernelgate::fp4::strips {

template <Format F>
class Repacked {
  using T = __nv_bfloat16;
  static constexpr unsigned kSlices = 8, kSliceColumns = 16, kSliceBytes = 256;
  static constexpr unsigned kGroups = kSlices * kSliceColumns >> group_shift(F);

 public:
  using Element = T;
  static constexpr Format kFormat = F;
  static constexpr unsigned kRows = 32, kTokenTiles = 1, kFactors = 2 * kGroups;
  using Sums = float[2][4];

  struct Inputs {
    uint32_t pairs[2 * kSlices];

    __device__ void load(const uint16_t* x, unsigned tokens, unsigned k, unsigned start, unsigned first) {
      const unsigned token = threadIdx.x / 4;
      const uint32_t* from = reinterpret_cast<const uint32_t*>(x + (token * k + start)) + threadIdx.x % 4;
#pragma unroll
      for (unsigned i = 0; i < 2 * kSlices; ++i) {
        pairs[i] = token < tokens && start + i / 8 * 64 >= first ? from[i * 4] : 0;
      }
    }
  };

  static void describe(Layout& l, unsigned teams) {
    const experts::Stack& w = l.w;
    require(w.n % 64 == 0 && w.k % 64 == 0 && w.row_bytes % 16 == 0 && w.tiles.group_scales % 4 == 0 &&
                reinterpret_cast<uintptr_t>(w.groups.scales) % 4 == 0 && w.n / kRows + kWarps < 1 << 16 &&
                w.k / kSliceColumns < 1 << 16 && (F == Format::kMxfp4 || w.scales),
            "repacked weights must be whole, aligned tiles, of under 2 million rows and 1 million columns");
    l.places_apart = teams;
  }

  static __device__ unsigned place(const Layout&, unsigned row, unsigned column) {
    return column / kSliceColumns << 16 | row / kRows;
  }

  static __device__ unsigned true_row(unsigned row) {
    return row / 64 * 64 + row % 2 * 32 + (row & 24) + (row & 32) / 8 + row % 8 / 2;
  }

  static __device__ float global_scale(const Layout& l) {
    return F == Format::kNvfp4 ? __fmul_rn(*l.w.scales, l.w.tiles.global_factor) : 1.0f;
  }

  static __device__ void prefetch(const Layout& l, unsigned first_row, unsigned start, unsigned width, unsigned warp) {
    const unsigned column = (warp * kSlices + threadIdx.x % kSlices) * kSliceColumns, part = threadIdx.x / kSlices;
    if (column >= width || part > 2) return;
    const unsigned at = place(l, first_row, start + column);
    fp8::prefetch(part < 2 ? codes_at(l, at) + part * 128 : scales_at(l, at));
  }

  __device__ void load(const Layout& l, unsigned place) {
    const unsigned row = threadIdx.x / 4;
    const uint8_t* codes = codes_at(l, place) + (row / 2 * 64 + threadIdx.x % 4 * 16 + row % 2 * 8);
    const uint8_t* scales = scales_at(l, place) + row * 4;
#pragma unroll
    for (unsigned i = 0; i < kGroups; ++i) {
      asm volatile("ld.global.u32 %0, [%1];" : "=r"(scales_[i]) : "l"(scales));
      scales += l.w.tiles.group_scales;
    }
#pragma unroll
    for (unsigned i = 0; i < kSlices; ++i) {
      asm volatile("ld.global.L1::no_allocate.L2::cache_hint.v2.u32 {%0, %1}, [%2], %3;"
                   : "=r"(codes_[i][0]), "=r"(codes_[i][1])
                   : "l"(codes), "l"(fp8::kEvictFirst));
      codes += l.w.row_bytes;
    }
  }

  __device__ void settle() {
#pragma unroll
    for (unsigned i = 0; i < kSlices; ++i) asm volatile("" : "+r"(codes_[i][0]), "+r"(codes_[i][1]));
#pragma unroll
    for (unsigned i = 0; i < kGroups; ++i) asm volatile("" : "+r"(scales_[i]));
  }

  __device__ bool lie_in(const Windows<T>& window) const {
    uint32_t largest = 0;  // in the high byte of each half. In BF16 no scale is too small for the first window.
#pragma unroll
    for (unsigned i = 0; i < kGroups; ++i) largest = __vimax3_u16x2(largest, scales_[i], scales_[i] << 8);
    return window.holds({largest >> 24, largest >> 8 & 0xff});
  }

  __device__ TwoScales scales(const Layout& l, unsigned i) const {
    return {__byte_perm(scales_[i / 2], 0, 0x4040 + byte_of(l, i % 2, 0) + byte_of(l, i % 2, 1) * 0x100)};
  }

  __device__ uint32_t e4m3_factors(const Layout& l, unsigned i) const {
    return fp4::e4m3_factors<T>({scales_[i / 2]}, byte_of(l, i % 2, 0), byte_of(l, i % 2, 1), l.w.tiles.scale_offset);
  }

  template <class Factors>
  __device__ void accumulate(Sums& sums, const Inputs& x, Factors factors) const {
#pragma unroll
    for (unsigned turn = 0; turn < 2 * kSlices; ++turn) {
      const unsigned slice = turn / 2, word = turn % 2;
      uint32_t a[4];
#pragma unroll
      for (unsigned i = 0; i < 4; ++i) {
        const uint32_t factor = __byte_perm(factors(slice * kGroups / kSlices * 2 + word), 0, i % 2 ? 0x3232 : 0x1010);
        a[i] = multiply_pairs<T>(shifted_pair<T>(codes_[slice][word], i % 2 * 2 + i / 2), factor);
      }
      fp8::MmaCore<T, 2>::mma(sums[word], a, x.pairs[2 * slice], x.pairs[2 * slice + 1]);
    }
  }

 private:
  // A word of scales has the lane's four rows, and each of its two words of codes two of them.
  static __device__ unsigned byte_of(const Layout& l, unsigned word, unsigned row) {
    return l.w.tiles.swaps_scales ? 2 * row + word : 2 * word + row;
  }

  static __device__ const uint8_t* codes_at(const Layout& l, unsigned place) {
    return l.w.codes + size_t{place >> 16} * l.w.row_bytes + (place & 0xffff) * kSliceBytes;
  }

  static __device__ const uint8_t* scales_at(const Layout& l, unsigned place) {
    const unsigned group = (place >> 16) * kSliceColumns >> group_shift(F);
    return l.w.groups.scales + size_t{group} * l.w.tiles.group_scales + (place & 0xffff) * kRows;
  }

  uint32_t codes_[kSlices][2], scales_[kGroups];
};

}  // namespace kernelgate::fp4::strips
