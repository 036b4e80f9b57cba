// A warp takes a token, and lane i holds the experts i, i + 32 and so on. Only latency counts here. So the experts are
// ranked by integer keys, whose maximum over a warp is one instruction, and lane j ends up with the j-th choice.
#pragma once

#include "experts/top_k.h"
#include "fp8/decode.cuh"

namespace kernelgate::experts {

constexpr unsigned kChoosingWarps = 4;
constexpr unsigned kIdMask = kMostRoutedExperts - 1;

__device__ __forceinline__ unsigned warp_max(unsigned value) {
#if __CUDA_ARCH__ >= 800
  return __reduce_max_sync(~0u, value);
#else
  for (unsigned apart = 1; apart < 32; apart *= 2) value = max(value, __shfl_xor_sync(~0u, value, apart));
  return value;
#endif
}

__device__ __forceinline__ float warp_sum(float value) {
#pragma unroll
  for (unsigned apart = 1; apart < 32; apart *= 2) value += __shfl_xor_sync(~0u, value, apart);
  return value;
}

// Keys are in the order of their values, with NaN as +∞ and -0 as 0. A value's trailing zero bits stay zero. No key
// is 0, which stands for an expert that has been chosen.
__device__ __forceinline__ unsigned key_of(float value) {
  const unsigned bits = __float_as_uint(fminf(value, INFINITY));
  return bits >> 31 ? 0 - bits : bits | 1u << 31;
}

// It is higher for a lower id, which so wins a tie. Applied twice, it gives the id again.
__device__ __forceinline__ unsigned priority(unsigned expert) { return ~expert & kIdMask; }

// For keys that end in their experts' priorities, and so all differ. Once the last choice is subtracted, only the keys
// below it wrap round, to the top.
template <unsigned N>
__device__ __forceinline__ unsigned choose_among_distinct(const unsigned (&keys)[N], unsigned top_k, unsigned lane) {
  unsigned last = 0, own = 0;
#pragma unroll 1
  for (unsigned choice = 0; choice < top_k; ++choice) {
    unsigned best = 0;
#pragma unroll
    for (unsigned i = 0; i < N; ++i) best = max(best, keys[i] - last);
    last += warp_max(best);
    if (lane >= choice) own = last;
  }
  return priority(own);
}

template <unsigned N>
__device__ __forceinline__ unsigned choose_among_any(unsigned (&keys)[N], unsigned top_k, unsigned lane) {
  unsigned own = 0;
#pragma unroll 1
  for (unsigned choice = 0; choice < top_k; ++choice) {
    unsigned best = 0, first = 0;
#pragma unroll
    for (unsigned i = 0; i < N; ++i) best = max(best, keys[i]);
#pragma unroll
    for (unsigned i = N; i-- > 0;) first = keys[i] == best ? priority(i * 32 + lane) : first;
    const unsigned chosen = warp_max(best == warp_max(best) ? first : 0);
#pragma unroll
    for (unsigned i = 0; i < N; ++i) keys[i] = priority(i * 32 + lane) == chosen ? 0 : keys[i];
    if (lane >= choice) own = chosen;
  }
  return priority(own);
}

// It is 0 for NaN.
__device__ __forceinline__ float sigmoid(float logit) { return fmaxf(__fdividef(1.0f, 1.0f + __expf(-logit)), 0.0f); }

template <class T, unsigned N, bool Sigmoid>
__global__ void __launch_bounds__(kChoosingWarps * 32, 1) choose_experts(const TopK p) {
  constexpr bool kKeysHoldIds = sizeof(T) == 2 && !Sigmoid;  // as a float, a 16-bit logit ends in at least 13 zero bits
  const unsigned lane = threadIdx.x % 32, token = blockIdx.x * kChoosingWarps + fp8::uniform(threadIdx.x / 32);
  const T* row = static_cast<const T*>(p.logits) + token * p.experts;
  fp8::wait_for_previous_kernel();
  if (p.lets_next_start) fp8::let_next_kernel_start();
  if (token >= p.tokens) return;

  // All loads take one trip to memory together. Experts that do not exist rank as -∞, and lose ties by their ids.
  T logits[N];
  float biases[N];
#pragma unroll
  for (unsigned i = 0; i < N; ++i) {
    const bool exists = i * 32 + lane < p.experts;
    logits[i] = static_cast<T>(-INFINITY), biases[i] = exists ? 0.0f : -INFINITY;
    if (exists) logits[i] = (row + lane)[i * 32];
    if (Sigmoid && exists && p.bias) biases[i] = (p.bias + lane)[i * 32];
  }
  const bool is_padding = p.padding && p.padding[token];

  unsigned keys[N], expert;
#pragma unroll
  for (unsigned i = 0; i < N; ++i) {
    const float logit = static_cast<float>(logits[i]);
    keys[i] = key_of(Sigmoid ? sigmoid(logit) + biases[i] : logit) | (kKeysHoldIds ? priority(i * 32 + lane) : 0);
  }
  if constexpr (kKeysHoldIds) expert = choose_among_distinct(keys, p.top_k, lane);
  else expert = choose_among_any(keys, p.top_k, lane);

  const float logit = static_cast<float>(row[expert]), highest = __shfl_sync(~0u, logit, 0);
  float score = Sigmoid ? sigmoid(logit) : __expf(logit - highest), share = lane < p.top_k ? score : 0.0f;
  if (!Sigmoid && !p.renormalize) {
    share = 0.0f;
#pragma unroll
    for (unsigned i = 0; i < N; ++i) share += __expf(static_cast<float>(logits[i]) - highest);
  }
  const float total = Sigmoid && !p.renormalize ? 1.0f : warp_sum(share);
  if (total > 0.0f) score = __fdividef(score, total);
  if (!Sigmoid && !isfinite(highest)) expert = lane, score = 0.0f;
  if (lane >= p.top_k) return;
  p.ids[token * p.top_k + lane] = is_padding ? -1 : static_cast<int>(expert);
  p.weights[token * p.top_k + lane] = is_padding ? 0.0f : score * p.factor;
}

}  // namespace kernelgate::experts
