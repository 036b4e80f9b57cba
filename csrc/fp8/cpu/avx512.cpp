// The FP8 kernel for CPUs with AVX-512.
#include <immintrin.h>

#include <algorithm>
#include <type_traits>

#include "fp8/cpu/kernel.h"

#pragma GCC target("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl")
#include "fp8/cpu/avx512.h"

namespace kernelgate::fp8::cpu {
namespace {

struct Floats : Avx512 {
  using Input = float;
  static constexpr int kStreamedTokens = 6;

  static Vector dot(Vector weights, const float* inputs, Vector sum) {
    return fma(weights, _mm512_set1_ps(*inputs), sum);
  }
  static float add_lanes(Vector v) { return _mm512_reduce_add_ps(v); }

  static void decode(const uint8_t* codes, Vector* weights) {
    const __m256i extended = _mm256_cvtepi8_epi16(_mm_loadu_si128(reinterpret_cast<const __m128i*>(codes)));
    *weights = _mm512_cvtph_ps(_mm256_and_si256(_mm256_slli_epi16(extended, 7), _mm256_set1_epi16(kSignAndMagnitude)));
  }

  static void widen(__m512i shifted, Vector* weights) {
    const __m512i halves = _mm512_and_si512(shifted, _mm512_set1_epi16(kSignAndMagnitude));
    weights[0] = _mm512_cvtph_ps(_mm512_castsi512_si256(halves));
    weights[1] = _mm512_cvtph_ps(_mm512_extracti64x4_epi64(halves, 1));
  }

  static void decode_columns(const uint8_t* codes, Vector* panel) {
    __m512i pairs[8];
#pragma GCC unroll 8
    for (int i = 0; i < 8; ++i) pairs[i] = load_rows(codes + i * kScaleBlock, 8);
    transpose_pairs<Avx512>(pairs);
#pragma GCC unroll 8
    for (int i = 0; i < 8; ++i) {
      widen(_mm512_srai_epi16(_mm512_slli_epi16(pairs[i], 8), 1), panel + 2 * i * (kTaskRows / kLanes));
      widen(_mm512_srai_epi16(pairs[i], 1), panel + (2 * i + 1) * (kTaskRows / kLanes));
    }
  }
};

}  // namespace

const Kernel kAvx512{copy_as_floats, compute<Floats>};

}  // namespace kernelgate::fp8::cpu
