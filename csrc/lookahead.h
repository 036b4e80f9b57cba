// Memory idles while a model's small kernels run. So as a linear kernel ends, it asks the start of the next layer's
// weights into L2. That is only a hint: it changes no result, and a later write replaces what L2 holds.
#pragma once

#include <algorithm>
#include <cstdint>

namespace kernelgate {

#ifdef __CUDACC__
// In the order in which blocks start.
__device__ __forceinline__ unsigned block_index() {
  return (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
}
#endif

struct Lookahead {
  const uint8_t* address = nullptr;
  unsigned bytes = 0, first_block = 0;  // once it is shared out, the bytes for each block from that one on

  static constexpr unsigned kLineBytes = 128, kMostBlocks = 256;

  // Among a grid's last blocks. What earlier ones asked for would compete with the kernel's own loads.
  Lookahead shared_out(unsigned blocks) const {
    const unsigned last = std::min(blocks, kMostBlocks);
    return {address, bytes / last / kLineBytes * kLineBytes, blocks - last};
  }

#ifdef __CUDACC__
  __device__ void prefetch() const {
    const unsigned block = block_index();
    if (block < first_block) return;
#pragma unroll 1
    for (unsigned offset = threadIdx.x * kLineBytes; offset < bytes; offset += blockDim.x * kLineBytes) {
      asm volatile("prefetch.global.L2 [%0];" ::"l"(address + ((block - first_block) * bytes + offset)));
    }
  }
#endif
};

}  // namespace kernelgate
