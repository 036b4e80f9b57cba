// The FP8 kernel for x86-64, on FP32 activations. One thread sums a whole row, in a fixed order.
#include <dlfcn.h>
#include <immintrin.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cmath>
#include <cstddef>
#include <thread>
#include <vector>

#include "fp8/problem.h"

namespace kernelgate::fp8 {
namespace {

constexpr int kMaxBatch = 8;
constexpr int kLanes = 8;
constexpr int kVectors = kChunkColumns / kLanes;
constexpr int kChunkBytes = kGroupRows * kChunkColumns;
constexpr int kBytesPerTask = 64 * 1024;

struct alignas(32) Sums {
  float lanes[kGroupRows][kMaxBatch][kLanes];
};

// Adds one chunk of one group to `sums`.
using Accumulate = void (*)(const uint8_t* codes, const float* x, int m, int k, float scale, Sums& sums);

template <bool Prescaled>
__attribute__((target("avx2,fma,f16c"))) void accumulate_avx2(const uint8_t* codes, const float* x, int m, int k,
                                                              float scale, Sums& sums) {
  const __m256i sign_and_magnitude = _mm256_set1_epi16(static_cast<short>(0xbf80));
  for (int row = 0; row < kGroupRows; ++row, codes += kChunkColumns) {
    _mm_prefetch(codes + 4 * kChunkBytes, _MM_HINT_T0);
    __m256 weights[kVectors];
    for (int i = 0; i < kVectors; i += 2) {
      const __m128i bytes = _mm_loadu_si128(reinterpret_cast<const __m128i*>(codes + i * kLanes));
      const __m256i halves = _mm256_and_si256(_mm256_slli_epi16(_mm256_cvtepi8_epi16(bytes), 7), sign_and_magnitude);
      weights[i] = _mm256_cvtph_ps(_mm256_castsi256_si128(halves));
      weights[i + 1] = _mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1));
    }
    for (int token = 0; token < m; ++token) {
      const float* inputs = x + static_cast<size_t>(token) * k;
      __m256 partial = _mm256_mul_ps(weights[0], _mm256_loadu_ps(inputs));
      for (int i = 1; i < kVectors; ++i) {
        partial = _mm256_fmadd_ps(weights[i], _mm256_loadu_ps(inputs + i * kLanes), partial);
      }
      if (!Prescaled) partial = _mm256_mul_ps(partial, _mm256_set1_ps(kExponentBias));
      float* sum = sums.lanes[row][token];
      _mm256_store_ps(sum, _mm256_fmadd_ps(partial, _mm256_set1_ps(scale), _mm256_load_ps(sum)));
    }
  }
}

const std::array<float, 256> kShiftedValues = [] {
  std::array<float, 256> values{};
  for (int code = 0; code < 256; ++code) {
    const int exponent = code >> 3 & 15, mantissa = code & 7;
    const float magnitude = std::ldexp(exponent ? 8.0f + mantissa : 2.0f * mantissa, exponent - 18);
    values[code] = code & 0x80 ? -magnitude : magnitude;
  }
  return values;
}();

template <bool Prescaled>
void accumulate_portable(const uint8_t* codes, const float* x, int m, int k, float scale, Sums& sums) {
  for (int row = 0; row < kGroupRows; ++row, codes += kChunkColumns) {
    for (int token = 0; token < m; ++token) {
      const float* inputs = x + static_cast<size_t>(token) * k;
      float partial[kLanes] = {};
      for (int i = 0; i < kChunkColumns; ++i) partial[i % kLanes] += kShiftedValues[codes[i]] * inputs[i];
      for (int lane = 0; lane < kLanes; ++lane) {
        sums.lanes[row][token][lane] += (Prescaled ? partial[lane] : partial[lane] * kExponentBias) * scale;
      }
    }
  }
}

void compute_group(const Problem& p, Accumulate accumulate, int group, int first_token) {
  const int first_row = group * kGroupRows, rows = std::min(kGroupRows, p.n - first_row);
  const int m = std::min(kMaxBatch, p.m - first_token);
  const size_t first_scale = static_cast<size_t>(first_row / kScaleBlock) * ceil_div(p.k, kScaleBlock);
  const auto* x = static_cast<const float*>(p.x) + static_cast<size_t>(first_token) * p.k;
  const auto* bias = static_cast<const float*>(p.bias);

  Sums sums;
  for (auto& row : sums.lanes) std::fill_n(row[0], m * kLanes, 0.0f);
  for (int column = 0; column < p.k; column += kChunkColumns) {
    const float scale = p.block_scales ? p.block_scales[first_scale + column / kScaleBlock] : 1.0f;
    const int width = std::min(kChunkColumns, p.k - column);
    if (!p.in_place && width == kChunkColumns) {
      accumulate(code_at(p, false, first_row, column), x + column, m, p.k, scale, sums);
      continue;
    }
    uint8_t codes[kGroupRows][kChunkColumns] = {};
    float inputs[kMaxBatch][kChunkColumns] = {};
    for (int row = 0; row < rows; ++row)
      std::copy_n(code_at(p, p.in_place, first_row + row, column), width, codes[row]);
    for (int token = 0; token < m; ++token)
      std::copy_n(x + static_cast<size_t>(token) * p.k + column, width, inputs[token]);
    accumulate(codes[0], inputs[0], m, kChunkColumns, scale, sums);
  }
  for (int row = 0; row < rows; ++row) {
    for (int token = 0; token < m; ++token) {
      const float* s = sums.lanes[row][token];
      float total = ((s[0] + s[4]) + (s[2] + s[6])) + ((s[1] + s[5]) + (s[3] + s[7]));
      if (p.row_scales) total *= p.row_scales[first_row + row];
      if (bias) total += bias[first_row + row];
      static_cast<float*>(p.y)[static_cast<size_t>(first_token + token) * p.n + first_row + row] = total;
    }
  }
}

// Runs `work` on each of `threads` threads. torch's OpenMP threads spin between its operators and would
// fight a pool of ours for the cores, so we borrow them, without linking to any one OpenMP runtime.
template <class Work>
void on_threads(int threads, Work work) {
  using Parallel = void (*)(void (*)(void*), void*, unsigned, unsigned);
  static const auto openmp = reinterpret_cast<Parallel>(dlsym(RTLD_DEFAULT, "GOMP_parallel"));
  if (threads > 1 && openmp) return openmp([](void* w) { (*static_cast<Work*>(w))(); }, &work, threads, 0);
  std::vector<std::thread> others;
  for (int i = 1; i < threads; ++i) others.emplace_back(work);
  work();
  for (auto& other : others) other.join();
}

}  // namespace

void run_cpu(const Problem& problem, int threads, bool portable) {
  const bool prescaled = problem.prescaled;
  const bool avx2 =
      !portable && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __builtin_cpu_supports("f16c");
  const Accumulate accumulate = avx2 ? (prescaled ? accumulate_avx2<true> : accumulate_avx2<false>)
                                     : (prescaled ? accumulate_portable<true> : accumulate_portable<false>);
  const int groups = (problem.n + kGroupRows - 1) / kGroupRows;
  const int groups_per_task = std::max(1, kBytesPerTask / kGroupRows / problem.k);
  std::atomic<int> next{0};
  on_threads(groups > groups_per_task ? threads : 1, [&] {
    for (int first; (first = next.fetch_add(groups_per_task)) < groups;) {
      for (int group = first; group < std::min(groups, first + groups_per_task); ++group) {
        for (int token = 0; token < problem.m; token += kMaxBatch) compute_group(problem, accumulate, group, token);
      }
    }
  });
}

}  // namespace kernelgate::fp8
