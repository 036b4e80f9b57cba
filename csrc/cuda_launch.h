// Launches a kernel on torch's device and stream.
#pragma once

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

namespace kernelgate {

inline void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or the next launch would report it again
  throw std::runtime_error(std::string("CUDA error: ") + cudaGetErrorString(status));
}

struct Launch {
  dim3 grid;
  int warps;
  size_t shared_bytes;
  bool overlap;  // start before the last kernel ends: only for kernels that execute griddepcontrol.wait
};

inline void launch(const void* kernel, const Launch& shape, void** arguments, int device, void* stream) {
  cudaLaunchAttribute overlap{};
  overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  overlap.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{shape.grid, dim3(shape.warps * 32), shape.shared_bytes,
                                  static_cast<cudaStream_t>(stream), &overlap, shape.overlap ? 1u : 0u};
  int previous;
  check(cudaGetDevice(&previous));
  if (previous != device) check(cudaSetDevice(device));
  const cudaError_t status = cudaLaunchKernelExC(&config, kernel, arguments);
  if (previous != device) check(cudaSetDevice(previous));
  check(status);
}

}  // namespace kernelgate
