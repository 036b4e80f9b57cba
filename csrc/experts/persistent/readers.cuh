// How a warp reads and multiplies one step of each weight format. A step is four *chunks* of columns, and a lane has a
// quarter of each.
#pragma once

#include "experts/persistent/inputs.cuh"
#include "experts/persistent/stages.cuh"
#include "fp4/decode.cuh"
#include "fp8/core_sm80.cuh"

namespace kernelgate::experts::persistent {

constexpr unsigned kChunks = 4;

// Lane 4 * r + i has row r for tokens 2 * i and 2 * i + 1: of the first half, and then of the second.
using Sums = float[4];

// Where a lane's codes and scales are in a stage, for each half.
struct Places {
  uint32_t codes[2], scales[2];
};

// Weights in rows, as checkpoints have them.
struct InRows {
  static __device__ uint3 box(unsigned step, unsigned half, unsigned expert) {
    return {step * kStepBytes, half * fp8::kGroupRows, expert};
  }

  // The row whose sums the lanes from 4 * r on hold.
  static __device__ unsigned row(const Projection& own, const Step& step, unsigned half, unsigned r) {
    const unsigned staged = r * own.rows_apart + half * own.second_row;
    return step.half(staged >= fp8::kGroupRows) * fp8::kGroupRows + staged % fp8::kGroupRows;
  }

  static __device__ void order_rows(Sums&) {}

  // Among the 16 of a stage.
  static __device__ unsigned staged_row(const Projection& own, unsigned half) {
    return lane() / 4 * own.rows_apart + half * own.second_row;
  }

  static __device__ Places places(const Projection& own, const Step&) {
    Places places{};
    for (unsigned half = 0; half < 2; ++half) places.codes[half] = staged_row(own, half) * kStepBytes + lane() % 4 * 16;
    return places;
  }

  static __device__ uint4 codes(const Places& places, Stage stage, unsigned half, unsigned chunk) {
    return shared_at<uint4>(stage.codes + places.codes[half] + chunk * 64);
  }
};

template <class T>
struct Fp8Reader : InRows {
  using Element = T;
  using Inputs = InputsAhead<fp8::kVectorColumns, kChunks>;
  static constexpr unsigned kScaleBytes = 16;
  static constexpr float kFactorOnSums = fp8::kExponentBias;

  // Four lanes copy the scales of two blocks of columns, for both halves. A last step may have only one.
  static __device__ void copy_scales(uint32_t to, const Projection& own, const Step& step) {
    const Stack& w = own.w;
    const unsigned row = step.half(lane() % 2) / (fp8::kScaleBlock / fp8::kGroupRows);
    const unsigned column = min(2 * step.index() + lane() / 2, (w.k - 1) / fp8::kScaleBlock);
    const unsigned at = step.group.expert() * w.expert_scales + row * w.row_scales + column * w.column_scales;
    begin_copy<4>(to + lane() * 4, w.scales + at, lane() < 4);
  }

  static __device__ unsigned place_in_hidden(unsigned column) { return column; }

  template <bool Down>
  static __device__ void multiply(Sums& sums, const Projection& own, const Places& places, Stage stage, unsigned,
                                  Inputs& x, const Columns&, const Columns& next) {
    Sums blocks[2] = {};
#pragma unroll
    for (unsigned chunk = 0; chunk < kChunks; ++chunk) {
      const uint4 halves[] = {codes(places, stage, 0, chunk), codes(places, stage, 1, chunk)};
#pragma unroll
      for (unsigned pair = 0; pair < 8; pair += 2) {
        uint32_t a[4];
#pragma unroll
        for (unsigned i = 0; i < 4; ++i) a[i] = fp8::decode_pair<T>(halves[i % 2], pair + i / 2);
        fp8::MmaCore<T, 2>::mma(blocks[chunk / 2], a, x.pairs[chunk][pair], x.pairs[chunk][pair + 1]);
      }
      x.load(chunk, next);
    }
    const float4 scales = own.w.per_row ? float4{1, 1, 1, 1} : shared_at<float4>(stage.scales);
#pragma unroll
    for (unsigned i = 0; i < 4; ++i) {
      sums[i] = __fmaf_rn(blocks[0][i], i / 2 ? scales.y : scales.x, sums[i]);
      sums[i] = __fmaf_rn(blocks[1][i], i / 2 ? scales.w : scales.z, sums[i]);
    }
  }
};

// What the two layouts of 4-bit weights share. Registers hold the inputs of only two chunks.
template <Format F, class T, class Layout>
struct Fp4Reader : Layout {
  using Element = T;
  using Inputs = InputsAhead<kVectorCodes, 2>;
  static constexpr float kFactorOnSums = 1.0f;

  template <bool Down>
  static __device__ void multiply(Sums& sums, const Projection& own, const Places& places, Stage stage, unsigned step,
                                  Inputs& x, const Columns& columns, const Columns& next) {
    const bool is_whole = (2 * step + 1) * kStepBytes < own.w.k;
    uint32_t factors[kChunks * 2];  // of each chunk's two rows
    const auto pass = [&](float rest_of_scale) {
      Sums parts[2] = {};
      multiply_two<Down, 0>(parts, places, stage, factors, x, is_whole ? columns.moved_by(kStepBytes) : next);
      if (is_whole) multiply_two<Down, 2>(parts, places, stage, factors, x, next);
#pragma unroll
      for (unsigned i = 0; i < 4; ++i) sums[i] = __fmaf_rn(parts[0][i] + parts[1][i], rest_of_scale, sums[i]);
    };

    Layout::load_scales(factors, own, places, stage);
    if constexpr (F == Format::kNvfp4) {
#pragma unroll
      for (uint32_t& scales : factors) scales = fp4::e4m3_factors<T>(scales);
      pass(fp4::kRestOfE4m3Scale);
    } else if (fp4::Windows<T> windows; __all_sync(~0u, windows.holds(factors))) {  // as nearly always
      windows.to_factors_within(factors);
      pass(windows.rest_of_scale());
    } else {
      for (;; x.load_all(columns), Layout::load_scales(factors, own, places, stage)) {
        windows.to_factors(factors);
        pass(windows.rest_of_scale());
        if (!windows.next()) break;
      }
    }
  }

 private:
  template <bool Down, unsigned First>
  static __device__ void multiply_two(Sums (&parts)[2], const Places& places, Stage stage,
                                      const uint32_t (&factors)[kChunks * 2], Inputs& x, const Columns& next) {
#pragma unroll
    for (unsigned chunk = 0; chunk < 2; ++chunk) {
      uint32_t words[8];
      Layout::load_codes(words, places, stage, First + chunk);
#pragma unroll
      for (unsigned turn = 0; turn < 8; ++turn) {
        uint32_t a[4];
#pragma unroll
        for (unsigned i = 0; i < 4; ++i) {
          uint32_t factor = factors[(First + chunk) * 2 + i % 2];
          if (F == Format::kNvfp4) factor = __byte_perm(factor, 0, turn / 4 ? 0x3232 : 0x1010);
          a[i] = fp4::multiply_pairs<T>(Layout::template pair<T>(words, turn, i % 2, i / 2), factor);
        }
        fp8::MmaCore<T, 2>::mma(parts[turn % 2], a, Layout::template input<Down>(x.pairs[chunk], 2 * turn),
                                Layout::template input<Down>(x.pairs[chunk], 2 * turn + 1));
      }
      x.load(chunk, next);
    }
  }
};

template <Format F>
struct Fp4InRows : InRows {
  // A row's scales may start anywhere, and a copy only at a multiple of 16 bytes. So a stage has 16 more of each row.
  static constexpr unsigned kStepScales = 2 * kStepBytes >> group_shift(F), kRowScales = kStepScales + 16;
  static constexpr unsigned kScaleBytes = 2 * fp8::kGroupRows * kRowScales;

  // A pair of codes is four columns apart. Up leaves down's inputs in that order, and x must be put in it.
  static __device__ unsigned place_in_hidden(unsigned column) {
    return column / 8 * 8 + column % 4 * 2 + column % 8 / 4;
  }

  template <bool Down>
  static __device__ uint32_t input(const uint32_t (&pairs)[kVectorCodes / 2], unsigned i) {
    const unsigned low = i / 4 * 4 + i % 4 / 2;
    return Down ? pairs[i] : __byte_perm(pairs[low], pairs[low + 2], i % 2 ? 0x7632 : 0x5410);
  }

  static __device__ void copy_scales(uint32_t to, const Projection& own, const Step& step) {
    const unsigned row = step.half(lane() / 16) * fp8::kGroupRows + lane() / 2 % 8;
    const unsigned of_row = (step.group.expert() * own.w.n + row) * (own.w.k >> group_shift(F));
    const unsigned first = of_row / 16 * 16 + step.index() * kStepScales + lane() % 2 * 16;
#pragma unroll
    for (unsigned offset = 0; offset < kStepScales; offset += 16) {
      begin_copy<16>(to + lane() / 2 * kRowScales + lane() % 2 * 16 + offset,
                     own.w.groups.scales + min(first + offset, own.scale_bytes - 16), !offset || lane() % 2);
    }
  }

  using Scales = std::conditional_t<F == Format::kMxfp4, uint8_t, uint16_t>;  // of a lane's 32 columns

  static __device__ Places places(const Projection& own, const Step& step) {
    Places places = InRows::places(own, step);
    for (unsigned half = 0; half < 2; ++half) {
      const unsigned start = row(own, step, half, lane() / 4) * (own.w.k >> group_shift(F)) % 16;
      places.scales[half] = staged_row(own, half) * kRowScales + start + lane() % 4 * sizeof(Scales);
    }
    return places;
  }

  static __device__ void load_scales(uint32_t (&scales)[kChunks * 2], const Projection&, const Places& places,
                                     Stage stage) {
#pragma unroll
    for (unsigned i = 0; i < kChunks * 2; ++i) {
      scales[i] = shared_at<Scales>(stage.scales + places.scales[i % 2] + i / 2 * 4 * sizeof(Scales));
    }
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

  static __device__ unsigned place_in_hidden(unsigned column) { return column; }

  template <bool Down>
  static __device__ uint32_t input(const uint32_t (&pairs)[kVectorCodes / 2], unsigned i) {
    return pairs[i];
  }

  static __device__ void copy_scales(uint32_t to, const Projection& own, const Step& step) {
    const Tiles& tiles = own.w.tiles;
    const unsigned first = step.group.expert() * tiles.expert_scales + step.half(lane() / 16) * 8;
    const unsigned last = (own.w.k >> group_shift(F)) - 1;
#pragma unroll
    for (unsigned group = 0; group < kStepScales; group += 16) {
      const unsigned in_row = min(step.index() * kStepScales + lane() % 16 + group, last);
      begin_copy<8>(to + (lane() / 16 * kStepScales + lane() % 16 + group) * 8,
                    own.w.groups.scales + (first + in_row * tiles.group_scales), true);
    }
  }

  // Here the two are the lane's rows, and not the halves.
  static __device__ Places places(const Projection& own, const Step&) {
    const unsigned word = lane() / 4 % 4, quarter = lane() % 4;
    Places places{{lane() / 16 * kHalfBytes + quarter * (128 + 16) + word * 4}};
    for (unsigned row = 0; row < 2; ++row) {
      const unsigned byte = own.w.tiles.swaps_scales ? word / 2 * 4 + row * 2 + word % 2 : word * 2 + row;
      places.scales[row] = (lane() / 16 * kStepScales + quarter * kLaneScales) * 8 + byte;
    }
    return places;
  }

  static __device__ void load_scales(uint32_t (&scales)[kChunks * 2], const Projection& own, const Places& places,
                                     Stage stage) {
#pragma unroll
    for (unsigned i = 0; i < kChunks * 2; ++i) {
      const uint32_t at = stage.scales + places.scales[i % 2] + i / 2 * 4 * kLaneScales * 8;
      scales[i] = shared_at<uint8_t>(at) | (F == Format::kNvfp4 ? shared_at<uint8_t>(at + 8) << 8 : 0);
    }
    if (F == Format::kNvfp4 && own.w.tiles.scale_offset) {
#pragma unroll
      for (uint32_t& two : scales) two = __vsubus4(two, own.w.tiles.scale_offset * 0x101);
    }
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
