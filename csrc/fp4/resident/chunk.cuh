// A band's chunk of weights in a warp's registers, and its product with x.
#pragma once

#include "fp4/resident/inputs.cuh"
#include "fp8/core_sm80.cuh"

namespace kernelgate::fp4::resident {

// Where a lane's codes and scales of a chunk's first group lie in a stage, once the copy engine has swizzled them.
template <Format F>
struct Places {
  static constexpr unsigned kRowScales = scales_of_turn(F), kLaneScales = kRowScales / kChunks / 4;

  uint32_t codes, scales;

  Places() = default;
  __device__ Places(uint32_t memory, unsigned chunk) {
    const unsigned row = row_of_lane(), quarter = threadIdx.x % 4;
    codes = memory + chunk / 2 * kBoxBytes + row * kLineBytes + ((chunk % 2 * 4 + quarter) ^ row) * sizeof(uint4);
    const unsigned plain = row * kRowScales + (chunk * 4 + quarter) * kLaneScales;
    scales = memory + kCodeBytes + (plain ^ plain / kLineBytes * sizeof(uint4));
    sm90::settle(codes), sm90::settle(scales);
  }
};

template <Format F, class T, unsigned TokenTiles>
class Chunk {
  using Scales = std::conditional_t<F == Format::kMxfp4, uint8_t, uint16_t>;  // of a lane's 32 columns

 public:
  using Sums = float[TokenTiles * kRowTiles][4];

  __device__ void load(const Places<F>& places, unsigned stage_offset) {
#pragma unroll
    for (unsigned group = 0; group < kGroups; ++group) {
      scales_[group] = sm90::shared_at<Scales>(places.scales + stage_offset + group * kGroupRows * scales_of_turn(F));
      codes_[group] = sm90::shared_at<uint4>(places.codes + stage_offset + group * kGroupRows * kLineBytes);
    }
  }

  // inputs(tile, word) is as `Inputs::of_word`. `rows` are those from the band's first to the layer's last.
  template <class Read>
  __device__ void multiply(Sums& sums, Read inputs, unsigned rows) {
    if constexpr (F == Format::kNvfp4) {
#pragma unroll
      for (uint32_t& scales : scales_) scales = e4m3_factors<T>(scales);
      pass(sums, inputs, scales_, kRestOfE4m3Scale);
    } else if (Windows<T> windows; __all_sync(~0u, windows.holds(scales_))) {  // as nearly always
      windows.to_factors_within(scales_);
      pass(sums, inputs, scales_, windows.rest_of_scale());
    } else {
      // Rows past the last arrive as zeros. They must cost no pass, in which an infinite activation would give NaN.
#pragma unroll
      for (unsigned group = 0; group < kGroups; ++group) {
        if (group * kGroupRows + row_of_lane() >= rows) scales_[group] = Windows<T>::kFirstTop;
      }
      do {
        uint32_t factors[] = {scales_[0], scales_[1], scales_[2], scales_[3]};
        windows.to_factors(factors);
        pass(sums, inputs, factors, windows.rest_of_scale());
      } while (windows.next());
    }
  }

 private:
  template <class Read>
  __device__ void pass(Sums& sums, Read inputs, const uint32_t (&factors)[kGroups], float rest_of_scale) const {
    Sums parts = {};
#pragma unroll
    for (unsigned word = 0; word < 4; ++word) {
#pragma unroll
      for (unsigned i = 0; i < TokenTiles * kRowTiles; ++i) {
        const uint4 x = inputs(i / kRowTiles, word);
        uint32_t a[2][4];
#pragma unroll
        for (unsigned j = 0; j < 8; ++j) {
          const unsigned group = i % kRowTiles * 2 + j % 2;
          const uint32_t words[] = {codes_[group].x, codes_[group].y, codes_[group].z, codes_[group].w};
          const uint32_t factor =
              F == Format::kMxfp4 ? factors[group] : __byte_perm(factors[group], 0, word / 2 ? 0x3232 : 0x1010);
          a[j / 4][j % 4] = multiply_pairs<T>(shifted_pair<T>(words[word], j / 2), factor);
        }
        fp8::MmaCore<T, 2>::mma(parts[i], a[0], x.x, x.y);
        fp8::MmaCore<T, 2>::mma(parts[i], a[1], x.z, x.w);
      }
    }
#pragma unroll
    for (unsigned i = 0; i < TokenTiles * kRowTiles * 4; ++i) {
      sums[i / 4][i % 4] = __fmaf_rn(parts[i / 4][i % 4], rest_of_scale, sums[i / 4][i % 4]);
    }
  }

  uint4 codes_[kGroups];
  uint32_t scales_[kGroups];
};

}  // namespace kernelgate::fp4::resident
