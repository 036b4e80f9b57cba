#include "bf16/launch.h"

#include "cuda_launch.h"

namespace kernelgate::bf16 {

const void* load(const std::string& cubin_path, const std::string& name) {
  cudaLibrary_t library;
  check(cudaLibraryLoadFromFile(&library, cubin_path.c_str(), nullptr, nullptr, 0, nullptr, nullptr, 0));
  cudaKernel_t kernel;
  check(cudaLibraryGetKernel(&kernel, library, name.c_str()));
  // The driver loads code lazily. Asking about the kernel makes it refuse a cubin now, and not at the first launch.
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, kernel));
  return kernel;
}

void run(const void* kernel, Problem p, Tile tile, Lookahead next, int device, void* stream) {
  const dim3 grid((p.n + tile.rows - 1) / tile.rows, (p.m + tile.tokens - 1) / tile.tokens);
  const size_t shared_bytes = sizeof(float) * tile.warps * tile.rows * tile.tokens;
  next = next.shared_out(grid.x);
  void* arguments[] = {&p.x, &p.weight, &p.bias, &p.y, &p.m, &p.n, &p.k, &p.prefetch_rows, &p.prefetch_columns,
                       &next.address, &next.bytes, &next.first_block};
  launch(kernel, {grid, tile.warps, shared_bytes, true}, arguments, device, stream);
}

}  // namespace kernelgate::bf16
