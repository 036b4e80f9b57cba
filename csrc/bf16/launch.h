// Loads and launches the cubins that compile.py made from the CuTe DSL source.
#pragma once

#include <string>

#include "lookahead.h"

namespace kernelgate::bf16 {

// The kernel's parameters, in its order.
struct Problem {
  const void* x;
  const void* weight;
  const void* bias;  // or null
  void* y;
  int m, n, k;
  int prefetch_rows, prefetch_columns;  // the corner of the weights that is asked into L2 early
};

struct Tile {
  int rows, tokens, warps;
};

// Throws if the current device cannot run it. The kernel stays loaded, for every device, until the process ends.
const void* load(const std::string& cubin_path, const std::string& name);
void run(const void* kernel, Problem problem, Tile tile, Lookahead next, int device, void* stream);

}  // namespace kernelgate::bf16
