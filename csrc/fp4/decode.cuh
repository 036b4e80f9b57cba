// E2M1 codes times their scales, as 16-bit floats for the cores of fp8/core_*.cuh. No product is rounded.
//
// A code's bits, shifted into place, are its value / 2^14 in FP16 and its value / 2^126 in BF16. The type's largest
// power of two makes either twice its value. So a scale becomes a *factor* of at most that power, and what the factor
// lacks of the scale is applied to the sums, in FP32.
#pragma once

#include "formats.h"
#include "fp8/decode.cuh"

namespace kernelgate::fp4 {

template <class T>
constexpr bool kIsHalf = std::is_same_v<T, __half>;

template <class T>
constexpr uint32_t kLargestFactors = kIsHalf<T> ? 0x78007800 : 0x7f007f00;

template <class T>
__device__ __forceinline__ uint32_t multiply_pairs(uint32_t a, uint32_t b) {
  constexpr uint32_t kMinusZero = 0x80008000;
  uint32_t products;
  if constexpr (kIsHalf<T>) asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(products) : "r"(a), "r"(b));
  else asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(products) : "r"(a), "r"(b), "r"(kMinusZero));
  return products;
}

// Codes `code` and `code + 4` of the word's 8, shifted into place. The four pairs of a word take 11 instructions,
// since one selection parts the signs from the magnitudes for two pairs at once.
template <class T>
__device__ __forceinline__ uint32_t shifted_pair(uint32_t word, int code) {
  constexpr uint32_t kSigns = 0x80008000;
  constexpr int kGap = kIsHalf<T> ? 3 : 6;    // the exponent's bits that E2M1 lacks
  constexpr int kApart = kIsHalf<T> ? 8 : 4;  // the two pairs, so that they do not overlap once they are parted
  const int to_top = 12 - 4 * code, before = to_top & ~kApart, after = to_top & kApart;
  const uint32_t signs = word << before, magnitudes = before ? word << (before - kGap) : word >> kGap;
  uint32_t parted;  // signs where the mask is set, and else magnitudes
  asm("lop3.b32 %0, %1, %2, %3, 0xe4;" : "=r"(parted) : "r"(signs), "r"(magnitudes), "n"(kSigns | kSigns >> kApart));
  return parted << after & (kSigns | 0x70007000 >> kGap);
}

// 16 codes of one row, as a core takes them.
struct Codes {
  uint32_t words[2];
  uint32_t factors;  // the same in both halves
};

template <class T>
__device__ __forceinline__ uint32_t decode_pair(const Codes& codes, int pair) {
  return multiply_pairs<T>(shifted_pair<T>(codes.words[pair / 4], pair % 4), codes.factors);
}

// The activations, in the order in which `decode_pair` gives their codes.
__device__ __forceinline__ fp8::Inputs in_order_of_codes(const fp8::Inputs& x) {
  fp8::Inputs ordered;
#pragma unroll
  for (int pair = 0; pair < 8; ++pair) {
    const int low = pair / 4 * 4 + pair % 4 / 2;
    ordered.pairs[pair] = __byte_perm(x.pairs[low], x.pairs[low + 2], pair % 2 ? 0x7632 : 0x5410);
  }
  return ordered;
}

// NVFP4. The factors of two E4M3 scales, which are these bytes of the 8 in two words. Every product with a code fits in
// either type. A server may have added an offset, in whole steps of the exponent, which then takes the sign's bit too.
template <class T>
__device__ __forceinline__ uint32_t e4m3_factors(uint2 words, unsigned first, unsigned second, unsigned offset = 0) {
  uint32_t extended;  // each is sign-extended to 16 bits
  asm("prmt.b32 %0, %1, %2, %3;"
      : "=r"(extended)
      : "r"(words.x), "r"(words.y), "r"(0x8080 + first * 0x11 + second * 0x1100));
  if constexpr (kIsHalf<T>) {
    const uint32_t shifted = extended << 7 & (offset ? 0x7f807f80 : 0xbf80bf80);
    return multiply_pairs<T>(shifted, kLargestFactors<T> - offset * 0x800080);
  } else {
    constexpr uint32_t kTwoTo112 = 0x77807780;
    const uint32_t shifted = extended << 4 & (offset ? 0x0ff00ff0 : 0x87f087f0);
    return multiply_pairs<T>(multiply_pairs<T>(shifted, kTwoTo112 - offset * 0x100010), kLargestFactors<T>);
  }
}

constexpr float kRestOfE4m3Scale = fp8::kExponentBias / 2;

struct TwoScales {
  uint32_t halves;  // a byte in each
};

// MXFP4. Its scales span more than FP16 does, so a pass over the columns serves only one *window* of them, and takes
// the others for zero. The first window ends at a scale of 2, and is the only one that most weights need. Each lane
// notes which others its scales need. Scales are their E8M0 bytes here.
template <class T>
class Windows {
 public:
  template <unsigned Count>
  __device__ bool holds(const uint32_t (&scales)[Count]) const {
    unsigned largest = 0, least = 255;
#pragma unroll
    for (unsigned i = 0; i < Count; ++i) largest = max(largest, scales[i]), least = min(least, scales[i]);
    return largest <= top_ && least + width() > top_;
  }

  // For scales that the window holds. One scale gives its factor in both halves.
  __device__ uint32_t factor_within(uint32_t scale) const { return to_factors(scale, kExponentStep); }
  __device__ uint32_t factor_within(TwoScales two) const { return to_factors(two.halves, kExponentStep & 0xffff); }

  __device__ uint32_t factor(TwoScales two) {
    return __byte_perm(factor(two.halves & 0xffff), factor(two.halves >> 16), 0x5410);
  }

  __device__ uint32_t factor(uint32_t scale) {
    const bool is_held = top_ - scale < width();
    needed_ |= uint32_t{!is_held && top_ == kFirstTop} << (kHighestTop - scale) / kWidth;
    return is_held ? factor_within(scale) : 0;
  }

  template <unsigned Count>
  __device__ void to_factors(uint32_t (&scales)[Count]) {
    if (holds(scales)) {
#pragma unroll
      for (unsigned i = 0; i < Count; ++i) scales[i] = factor_within(scales[i]);
    } else {
#pragma unroll
      for (unsigned i = 0; i < Count; ++i) scales[i] = factor(scales[i]);
    }
  }

  __device__ float rest_of_scale() const { return __uint_as_float((top_ - 1) << 23); }

  // For the whole warp. Moves on to a window that is still needed, if there is one.
  __device__ bool next() {
    const unsigned lanes = __ballot_sync(~0u, needed_);
    if (!lanes) return false;
    const unsigned window = __shfl_sync(~0u, __ffs(needed_) - 1, __ffs(lanes) - 1);
    needed_ &= ~(1 << window), top_ = kHighestTop - window * kWidth;
    return true;
  }

  static constexpr unsigned kFirstTop = 128;

 private:
  static constexpr unsigned kWidth = 25;  // the least code times the least factor is then FP16's least number
  static constexpr unsigned kHighestTop = kFirstTop + 5 * kWidth;
  static constexpr uint32_t kExponentStep = 0x10001 << (kIsHalf<T> ? 10 : 7);

  // In one instruction, where the compiler would take two.
  __device__ uint32_t to_factors(uint32_t scales, uint32_t step) const {
    asm("mad.lo.u32 %0, %0, %1, %2;" : "+r"(scales) : "r"(step), "r"(kLargestFactors<T> - top_ * kExponentStep));
    return scales;
  }

  __device__ unsigned width() const { return kIsHalf<T> || top_ != kFirstTop ? kWidth : kFirstTop + 1; }

  unsigned top_ = kFirstTop;  // the window's largest scale
  unsigned needed_ = 0;       // a bit for each window, from the highest on
};

}  // namespace kernelgate::fp4
