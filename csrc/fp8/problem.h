// y = x * W^T + bias, for E4M3 weights with one scale for each 128 x 128 block.
//
// W is packed as [n / 8][k / 64][8][64] bytes: a *group* of 8 rows by a *chunk* of 64 columns is 512
// contiguous bytes, one 16-byte load for each lane of a warp. Zeros pad n to 32 and k to 64.
//
// A code's bits, shifted into FP16, are its value / 256. Every kernel sums a chunk in that form, in FP32,
// and scales the sum once. The prescaled route's scales hold the 256; the plain route multiplies by it.
#pragma once

#include <cstdint>

namespace kernelgate::fp8 {

constexpr int kGroupRows = 8;
constexpr int kChunkColumns = 64;
constexpr int kScaleBlock = 128;
constexpr int kMaxBatch = 8;
constexpr float kExponentBias = 256.0f;

enum class Dtype { kFloat16, kBFloat16 };

struct Problem {
  const void* x;  // [m, k], 16-byte aligned
  const uint8_t* weight;
  const float* scales;  // [ceil(n / 128), ceil(k / 128)]
  const void* bias;     // [n], or null
  void* y;              // [m, n]
  int m, n, k;          // k is the padded width
};

void run_cpu(const Problem& problem, bool prescaled, int threads, bool portable);
void run_cuda(const Problem& problem, Dtype dtype, bool prescaled, int device, void* stream);

}  // namespace kernelgate::fp8
