// From the gate and up to an input of down.
#pragma once

#include "experts/problem.h"

namespace kernelgate::experts {

// The comparisons let a NaN through, as torch's clamp does.
__device__ __forceinline__ float activate(const Problem& p, float gate, float up) {
  gate = gate > p.limit ? p.limit : gate;
  up = up > p.limit ? p.limit : up < -p.limit ? -p.limit : up;
  if (p.activation == Activation::kGelu) return 0.5f * gate * erfcf(-0.70710678f * gate) * up;
  float logit = gate;
  if (p.activation == Activation::kGeluTanh) logit *= 1.59576912f + 0.07135481f * gate * gate;
  if (p.activation == Activation::kGptOss) logit *= 1.702f, up += 1.0f;
  return __fdividef(gate, 1.0f + __expf(-logit)) * up;
}

}  // namespace kernelgate::experts
