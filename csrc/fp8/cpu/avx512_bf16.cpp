// The FP8 kernel for BF16 activations, on CPUs that multiply pairs of them, by AVX-512 or by AMX.
// Every code is exact in BF16.
#include <immintrin.h>

#include <algorithm>
#include <type_traits>

#include "fp8/cpu/kernel.h"

#pragma GCC target("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512vbmi,avx512bf16,amx-tile,amx-bf16")
#include "fp8/cpu/avx512.h"

namespace kernelgate::fp8::cpu {
namespace {

// Both flush subnormals. From 2^-100 up, every product and sum is a multiple of 2^-124, so there are none.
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

// A panel of pairs is already in the layout that AMX multiplies.
struct Amx : Pairs {};

// Registers 0 to 3 hold the sums of 16 tokens by 16 rows each, 4 inputs, and 5 to 7 weights.
template <>
struct Multiplier<Amx> {
  static constexpr int kSteps = 16;  // of a panel, in one register
  static constexpr int kInputStride = kScaleBlock * sizeof(BFloat16), kStride = kTaskRows * sizeof(float);

  Multiplier() {
    struct alignas(64) Shapes {
      uint8_t palette, reserved[15];
      uint16_t bytes[16];
      uint8_t rows[16];
    };
    static const Shapes shapes{1, {}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
    _tile_loadconfig(&shapes);
  }
  ~Multiplier() { _tile_release(); }

  static int tiles(const Task& task) { return ceil_div(task.tokens, kAmxTokens); }

  void add(Panel<Amx>& panel, const Task& task, const BFloat16* inputs, bool prescaled, Totals& totals,
           Lookahead& ahead, int lines) {
    if (panel.steps % kSteps) std::fill_n(panel.weights[panel.steps], kSteps / 2 * panel.kVectors, __m512{});
    const int count = tiles(task), tile_lines = ceil_div(lines, count * 4);
    __m512 sums[2][kAmxTokens][Panel<Amx>::kVectors];
    const __m512 scales[] = {panel.scales[0], panel.scales[1], panel.scales[2], panel.scales[3]};
    const auto add_sums = [&](int first, int last) {
      for (int token = first; token < std::min(last, task.tokens); ++token) {
        auto* total = reinterpret_cast<__m512*>(totals[token]);
        const auto* sum = sums[token / kAmxTokens % 2][token % kAmxTokens];
#pragma GCC unroll 4
        for (int v = 0; v < panel.kVectors; ++v) total[v] = add_scaled<Amx>(prescaled, sum[v], scales[v], total[v]);
      }
    };
    asm volatile("" : : "r"(&panel) : "memory");  // GCC does not know that a tile's load reads memory
    // A part is 32 columns. With each, four of the previous tile's tokens are scaled, and four of the next's fetched.
    for (int tile = 0; tile < count; ++tile, inputs += kAmxTokens * kScaleBlock) {
      _tile_zero(0);
      _tile_zero(1);
      _tile_zero(2);
      _tile_zero(3);
#pragma GCC unroll 4
      for (int part = 0; part < 4; ++part) {
        if (part * kSteps < panel.steps) {
          const __m512* weights = panel.weights[part * kSteps];
          _tile_loadd(4, inputs + part * kSteps * 2, kInputStride);
          _tile_loadd(5, weights, kStride);
          _tile_dpbf16ps(0, 4, 5);
          _tile_loadd(6, weights + 1, kStride);
          _tile_dpbf16ps(1, 4, 6);
          _tile_loadd(7, weights + 2, kStride);
          _tile_dpbf16ps(2, 4, 7);
          _tile_loadd(5, weights + 3, kStride);
          _tile_dpbf16ps(3, 4, 5);
        }
        ahead.fetch(tile_lines);
        const BFloat16* next_inputs = inputs + (kAmxTokens + part * 4) * kScaleBlock;
        for (int line = 0; line < 16; ++line) __builtin_prefetch(next_inputs + line * 32);
        if (tile) add_sums((tile - 1) * kAmxTokens + part * 4, (tile - 1) * kAmxTokens + part * 4 + 4);
      }
      _tile_stored(0, &sums[tile % 2][0][0], kStride);
      _tile_stored(1, &sums[tile % 2][0][1], kStride);
      _tile_stored(2, &sums[tile % 2][0][2], kStride);
      _tile_stored(3, &sums[tile % 2][0][3], kStride);
    }
    add_sums((count - 1) * kAmxTokens, task.tokens);
  }
};

bool copy_as_pairs(const Batch& batch, int token) {
  copy_as<BFloat16, BFloat16>(batch, token);
  const int k = batch.problem.k;
  const auto* x = static_cast<const BFloat16*>(batch.problem.x) + static_cast<size_t>(batch.first_token + token) * k;
  // AMX multiplies 32 columns at a time, and K may be an odd multiple of 16.
  if (k % 32) std::fill_n(input_at<BFloat16>(batch, token, k) + k % kScaleBlock, kVectorColumns, BFloat16(0));
  uint16_t below_least = 0xffff;  // one less than the least magnitude. Zero wraps around, and so does not count.
  for (int i = 0; i < k; ++i) below_least = std::min<uint16_t>(below_least, (x[i].bits & 0x7fff) - 1);
  return below_least + 1 >= kLeastMagnitude;
}

}  // namespace

const Kernel kAvx512BFloat16{copy_as_pairs, compute<Pairs>};
const Kernel kAmxBFloat16{copy_as_pairs, compute<Amx>, kTaskTokens};

}  // namespace kernelgate::fp8::cpu
