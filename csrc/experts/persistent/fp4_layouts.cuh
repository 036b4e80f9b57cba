// Where 4-bit codes and their scales are, in global memory and in a stage: in a checkpoint's rows, or a server's tiles.
#pragma once

#include "experts/persistent/reading.cuh"
#include "fp4/decode.cuh"

namespace kernelgate::experts::persistent {

template <Format F>
struct Fp4InRows : InRows {
  // A row's scales may start anywhere, and a copy only at a multiple of 8 bytes. So a stage has 8 more of each row.
  static constexpr unsigned kStepScales = 2 * kStepBytes >> group_shift(F), kRowScales = kStepScales + 8;
  static constexpr unsigned kLaneScales = kStepScales / 16, kScaleBytes = 2 * fp8::kGroupRows * kRowScales;

  // A pair of codes is four columns apart.
  static __device__ uint32_t input(const uint32_t (&pairs)[kVectorCodes / 2], unsigned i) {
    const unsigned low = i / 4 * 4 + i % 4 / 2;
    return __byte_perm(pairs[low], pairs[low + 2], i % 2 ? 0x7632 : 0x5410);
  }

  static __device__ void copy_scales(uint32_t to, const Projection& own, const Step& step) {
    const unsigned row = step.half(lane() / 16) * fp8::kGroupRows + lane() / 2 % 8;
    const unsigned of_row = (step.group.expert() * own.w.n + row) * own.row_groups;
    const unsigned first = of_row / 8 * 8 + step.index * kStepScales + lane() % 2 * 8;
    const uint8_t* from = own.w.groups.scales + first;
    to += lane() / 2 * kRowScales + lane() % 2 * 8;
#pragma unroll
    for (unsigned offset = 0; offset < kRowScales; offset += 16) {
      if (offset == kStepScales && own.row_groups % 8 == 0) break;
      const bool is_needed = offset < kStepScales || lane() % 2 == 0;
      begin_copy<8>(to + offset, from + offset, is_needed, first + offset < own.scale_bytes);
    }
  }

  static __device__ void order_rows(Sums&) {}

  static __device__ Places places(const Projection& own) {
    Places places = InRows::places(own);
    for (unsigned half = 0; half < 2; ++half) {
      const unsigned staged = staged_row(own, half);
      places.scales[half] = staged * kRowScales + staged * own.row_groups % 8 + lane() % 4 * kLaneScales;
    }
    return places;
  }

  static __device__ uint32_t scale_at(const Places& places, Stage stage, unsigned chunk, unsigned half) {
    return stage.scales + places.scales[half] + chunk * 4 * kLaneScales;
  }

  template <class T>
  static __device__ uint32_t e4m3_factors(const Projection&, uint32_t address) {
    return fp4::e4m3_factors<T>({shared_at<uint16_t>(address)}, 0, 1);
  }

  static __device__ void load_codes(uint32_t (&words)[8], const Places& places, Stage stage, unsigned chunk) {
#pragma unroll
    for (unsigned half = 0; half < 2; ++half) {
      const uint4 v = codes(places, stage, half, chunk);
      words[4 * half] = v.x, words[4 * half + 1] = v.y, words[4 * half + 2] = v.z, words[4 * half + 3] = v.w;
    }
  }

  template <class T>
  static __device__ uint32_t pair(const uint32_t (&words)[8], unsigned turn, unsigned row, unsigned second) {
    return fp4::shifted_pair<T>(words[4 * row + turn / 2], turn % 2 * 2 + second);
  }
};

// A half is every eighth row of a tile, whose codes for 16 columns are 64 bytes. Each word of them has two rows. So
// until `order_rows`, the first 16 lanes have the first half's rows, two to a lane, and the others the second half's.
template <Format F>
struct Fp4InTiles {
  static constexpr unsigned kStepScales = 2 * kStepBytes >> group_shift(F), kLaneScales = kStepScales / 16;
  static constexpr unsigned kScaleBytes = 2 * kStepScales * 8;

  static __device__ uint3 box(unsigned step, unsigned half, unsigned expert) { return {half * 64, step * 32, expert}; }

  static __device__ unsigned row(const Projection&, const Step& step, unsigned half, unsigned r) {
    const unsigned own = step.half(half);
    return own / 8 * 64 + own % 8 + (r % 4 * 2 + r / 4) * 8;
  }

  static __device__ void order_rows(Sums& sums) {
    const bool is_second = lane() >= 16;
#pragma unroll
    for (unsigned token = 0; token < 2; ++token) {
      const float other = __shfl_xor_sync(~0u, is_second ? sums[token] : sums[token + 2], 16);
      if (is_second) sums[token] = other;
      else sums[token + 2] = other;
    }
  }

  static __device__ uint32_t input(const uint32_t (&pairs)[kVectorCodes / 2], unsigned i) { return pairs[i]; }

  static __device__ void copy_scales(uint32_t to, const Projection& own, const Step& step) {
    const Tiles& tiles = own.w.tiles;
    const unsigned first = step.group.expert() * tiles.expert_scales + step.half(lane() / 16) * 8;
    const unsigned last = own.row_groups - 1;
#pragma unroll
    for (unsigned group = 0; group < kStepScales; group += 16) {
      const unsigned in_row = min(step.index * kStepScales + lane() % 16 + group, last);
      begin_copy<8>(to + (lane() / 16 * kStepScales + lane() % 16 + group) * 8,
                    own.w.groups.scales + (first + in_row * tiles.group_scales), true);
    }
  }

  // Here the two are the lane's rows, and not the halves.
  static __device__ Places places(const Projection& own) {
    const unsigned word = lane() / 4 % 4, quarter = lane() % 4;
    Places places{{lane() / 16 * kHalfBytes + quarter * (128 + 16) + word * 4}};
    for (unsigned row = 0; row < 2; ++row) {
      const unsigned byte = own.w.tiles.swaps_scales ? word / 2 * 4 + row * 2 + word % 2 : word * 2 + row;
      places.scales[row] = (lane() / 16 * kStepScales + quarter * kLaneScales) * 8 + byte;
    }
    return places;
  }

  static __device__ uint32_t scale_at(const Places& places, Stage stage, unsigned chunk, unsigned row) {
    return stage.scales + places.scales[row] + chunk * 4 * kLaneScales * 8;
  }

  template <class T>
  static __device__ uint32_t e4m3_factors(const Projection& own, uint32_t address) {
    const uint2 scales{shared_at<uint8_t>(address), shared_at<uint8_t>(address + 8)};
    return fp4::e4m3_factors<T>(scales, 0, 4, own.w.tiles.scale_offset);
  }

  // The copy engine swizzles the 16-byte parts of a line, which spreads these loads over the banks.
  static __device__ void load_codes(uint32_t (&words)[8], const Places& places, Stage stage, unsigned chunk) {
#pragma unroll
    for (unsigned i = 0; i < 8; ++i) {
      words[i] = shared_at<uint32_t>(((stage.codes + places.codes[0]) ^ i % 4 * 16) + i / 4 * 64 + chunk * 512);
    }
  }

  template <class T>
  static __device__ uint32_t pair(const uint32_t (&words)[8], unsigned turn, unsigned row, unsigned second) {
    const unsigned pair = 2 * turn + second;
    return fp4::shifted_pair<T>(words[pair / 8 * 4 + pair % 4], row * 2 + pair % 8 / 4);
  }
};

}  // namespace kernelgate::experts::persistent
