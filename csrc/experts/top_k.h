// A router's last step: from each token's logits to the ids and weights of its best experts, the best first.
// `Rule` in kernelgate/ops/experts/top_k.py says what is computed.
#pragma once

#include "fp8/problem.h"

namespace kernelgate::experts {

constexpr unsigned kMostRoutedExperts = 512;  // 16 for each lane of a warp
constexpr unsigned kMostChoices = 32;         // one for each lane

enum class Logits { kFloat32, kFloat16, kBFloat16 };  // DTYPES in kernelgate/ops/experts/top_k.py

struct TopK {
  const void* logits;      // [tokens, experts]
  const float* bias;       // [experts], or null. Only for a sigmoid.
  const uint8_t* padding;  // [tokens], or null
  int* ids;                // [tokens, top_k]
  float* weights;          // [tokens, top_k]
  unsigned tokens, experts, top_k;
  bool sigmoid, renormalize;
  float factor;
  bool lets_next_start;  // and that only once all earlier kernels have ended
};

void run_top_k(const TopK& problem, Logits dtype, fp8::Queue queue);

}  // namespace kernelgate::experts
