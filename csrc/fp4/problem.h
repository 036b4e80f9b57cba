// y = x * W^T + bias for 4-bit weights on a GPU. formats.h explains the operands.
#pragma once

#include "formats.h"
#include "fp8/problem.h"

namespace kernelgate::fp4 {

// The shape of a block. kernelgate/ops/linear/fp4_cuda.py chooses it.
struct Plan {
  unsigned rows;    // 16 or 32
  unsigned tokens;  // 8 or 16
  unsigned warps;   // which split the columns
};

void run_cuda(const fp8::Problem& problem, Groups groups, fp8::Dtype dtype, const Plan& plan, fp8::Queue queue);

// The same by the kernel of resident/, with up to so many stages. Each row of scales must start at a multiple of 16
// bytes. Only with KERNELGATE_PERSISTENT.
void run_resident(const fp8::Problem& problem, Groups groups, fp8::Dtype dtype, unsigned most_stages, fp8::Queue queue);

// Writes each code times its scale to y, as [n, k], without the global scales. It reads neither x nor the bias.
void dequantize_cuda(const fp8::Problem& problem, Groups groups, fp8::Dtype dtype, fp8::Queue queue);

}  // namespace kernelgate::fp4
