// The FP8 kernel for BF16 activations, on CPUs that multiply pairs of them. Every code is exact in BF16.
#include <immintrin.h>

#include <algorithm>
#include <type_traits>

#include "fp8/cpu/kernel.h"

#pragma GCC target("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512vbmi,avx512bf16")
#include "fp8/cpu/avx512.h"

namespace kernelgate::fp8::cpu {
namespace {

// The instruction flushes subnormals. From 2^-100 up, every product and sum is a multiple of 2^-124, so there are none.
constexpr uint16_t kLeastMagnitude = (127 - 100) << 7;

// The two bytes of the BF16 that is each positive code's value / 256.
struct alignas(64) Bytes {
  uint8_t low[128], high[128];
};

constexpr Bytes kBytes = [] {
  Bytes bytes{};
  for (int code = 0; code < 128; ++code) {
    const auto bits = __builtin_bit_cast(uint32_t, shifted_value(code));
    bytes.low[code] = bits >> 16 & 0xff;
    bytes.high[code] = bits >> 24;
  }
  return bytes;
}();

struct Pairs : Avx512 {
  using Input = BFloat16;
  static constexpr int kStreamedTokens = 0;

  static Vector dot(Vector weights, const BFloat16* inputs, Vector sum) {
    int pair;
    __builtin_memcpy(&pair, inputs, sizeof pair);
    return _mm512_dpbf16_ps(sum, reinterpret_cast<__m512bh>(weights),
                            reinterpret_cast<__m512bh>(_mm512_set1_epi32(pair)));
  }

  static __m512i look_up(const uint8_t* table, __m512i codes) {
    return _mm512_permutex2var_epi8(_mm512_load_si512(table), codes, _mm512_load_si512(table + 64));
  }

  static void decode_columns(const uint8_t* codes, Vector* panel) {
    __m512i pairs[8];
    // Unpacking bytes parts each eight rows into two fours, so they are loaded in the order that undoes it.
#pragma GCC unroll 8
    for (int i = 0; i < 8; ++i) pairs[i] = load_rows(codes + (i / 4 * kLanes + i % 4) * kScaleBlock, 4);
    transpose_pairs<Avx512>(pairs);
#pragma GCC unroll 8
    for (int i = 0; i < 8; ++i, panel += kTaskRows / kLanes) {
      const __m512i low = look_up(kBytes.low, pairs[i]);
      const __m512i high = look_up(kBytes.high, pairs[i]) | (pairs[i] & _mm512_set1_epi8(-128));
      panel[0] = _mm512_castsi512_ps(_mm512_unpacklo_epi8(low, high));
      panel[1] = _mm512_castsi512_ps(_mm512_unpackhi_epi8(low, high));
    }
  }
};

bool copy_as_pairs(const Batch& batch, int token) {
  copy_as<BFloat16, BFloat16>(batch, token);
  const int k = batch.problem.k;
  const auto* x = static_cast<const BFloat16*>(batch.problem.x) + static_cast<size_t>(batch.first_token + token) * k;
  uint16_t below_least = 0xffff;  // one less than the least magnitude. Zero wraps around, and so does not count.
  for (int i = 0; i < k; ++i) below_least = std::min<uint16_t>(below_least, (x[i].bits & 0x7fff) - 1);
  return below_least + 1 >= kLeastMagnitude;
}

}  // namespace

const Kernel kAvx512BFloat16{copy_as_pairs, compute<Pairs>};

}  // namespace kernelgate::fp8::cpu
