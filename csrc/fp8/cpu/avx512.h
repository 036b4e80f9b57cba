// What the two AVX-512 kernels share. Like compute.h, it is included after `#pragma GCC target`.
#pragma once

#include "fp8/cpu/compute.h"

namespace kernelgate::fp8::cpu {
namespace {

struct Avx512 {
  using Vector = __m512;
  static constexpr int kLanes = 16, kTileVectors = 4, kTileTokens = 6;

  static Vector fma(Vector a, Vector b, Vector c) { return _mm512_fmadd_ps(a, b, c); }

  static void interleave(__m512i a, __m512i b, __m512i* mixed) {
    mixed[0] = _mm512_unpacklo_epi16(a, b);
    mixed[1] = _mm512_unpackhi_epi16(a, b);
  }

  // 16 codes from each of four rows that are `apart` from each other.
  static __m512i load_rows(const uint8_t* codes, int apart) {
    const auto row = [&](int i) { return *reinterpret_cast<const __m128i*>(codes + i * apart * kScaleBlock); };
    __m512i bits = _mm512_broadcast_i32x4(row(0));
    bits = _mm512_mask_broadcast_i32x4(bits, 0x00f0, row(1));
    bits = _mm512_mask_broadcast_i32x4(bits, 0x0f00, row(2));
    return _mm512_mask_broadcast_i32x4(bits, 0xf000, row(3));
  }
};

}  // namespace
}  // namespace kernelgate::fp8::cpu
