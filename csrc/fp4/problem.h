// y = x * W^T + bias for 4-bit weights on a GPU. formats.h explains the operands.
#pragma once

#include "experts/problem.h"

namespace kernelgate::fp4 {

// It throws if the kernels cannot address the weights. They apply the global scales and the bias from the `Problem`.
inline experts::Stack as_one_expert(const fp8::Problem& p, Groups groups) {
  experts::Stack w{};
  w.codes = p.weight, w.groups = groups, w.n = p.n, w.k = p.k, w.row_bytes = p.k / 2;
  require(w.is_addressable(1), experts::kNotAddressable);
  return w;
}

// The shape of a block. kernelgate/ops/linear/fp4_cuda.py chooses it.
struct Plan {
  unsigned rows;    // 16 or 32
  unsigned tokens;  // 8 or 16
  unsigned warps;   // which split the columns
};

void run_cuda(const fp8::Problem& problem, Groups groups, fp8::Dtype dtype, const Plan& plan, fp8::Queue queue);

struct Strips {
  unsigned splits;  // the warps of a block that share the columns of the same rows, at most
  bool paired;      // two blocks do too
};

// The same by the kernel of strips/. The weights must be at least one of its tiles for each such block. Only with
// KERNELGATE_PERSISTENT.
void run_strips(const fp8::Problem& problem, Groups groups, fp8::Dtype dtype, const Strips& plan, fp8::Queue queue);

// The same for one expert's weights in a server's tiles, with BF16 inputs.
void run_repacked(const void* x, const experts::Stack& w, void* y, int tokens, const Strips& plan, fp8::Queue queue);

// Writes each code times its scale to y, as [n, k], without the global scales. It reads neither x nor the bias.
void dequantize_cuda(const fp8::Problem& problem, Groups groups, fp8::Dtype dtype, fp8::Queue queue);

}  // namespace kernelgate::fp4
