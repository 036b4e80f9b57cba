// Loads, and E4M3 codes to 16-bit floats.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "fp8/problem.h"

namespace kernelgate::fp8 {

// The 16 activations that meet one lane's 16 codes, as pairs.
struct Inputs {
  uint32_t pairs[8];
};

// Weights are read once, so they stay out of L1. Volatile keeps the load ahead of the wait for the last kernel.
__device__ __forceinline__ uint4 load_codes(const uint4* address) {
  uint4 v;
  asm volatile("ld.global.nc.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "l"(address));
  return v;
}

__device__ __forceinline__ Inputs load_inputs(const uint4* address) {
  const uint4 low = address[0], high = address[1];
  return {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
}

// Codes 2 * pair and 2 * pair + 1 of the 16, each as value / 256 in T. Exact, subnormals included.
template <class T>
__device__ __forceinline__ uint32_t decode_pair(const uint4& codes, int pair) {
  const uint32_t word = pair < 2 ? codes.x : pair < 4 ? codes.y : pair < 6 ? codes.z : codes.w;
  uint32_t extended;  // two bytes, each sign-extended to 16 bits
  asm("prmt.b32 %0, %1, 0, %2;" : "=r"(extended) : "r"(word), "r"(pair % 2 ? 0xb3a2 : 0x9180));
  if constexpr (std::is_same_v<T, __half>) {
    return extended << 7 & 0xbf80bf80;
  } else {
    // In BF16 the shifted bits are value / 2^120, which would underflow in the products.
    constexpr uint32_t kTwoTo112 = 0x77807780, kMinusZero = 0x80008000;
    uint32_t values;
    asm("fma.rn.bf16x2 %0, %1, %2, %3;"
        : "=r"(values)
        : "r"(extended << 4 & 0x87f087f0), "r"(kTwoTo112), "r"(kMinusZero));
    return values;
  }
}

template <bool Prescaled>
__device__ __forceinline__ float add_scaled(float sum, float partial, float scale) {
  return __fmaf_rn(Prescaled ? partial : __fmul_rn(partial, kExponentBias), scale, sum);
}

}  // namespace kernelgate::fp8
