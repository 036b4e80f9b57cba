// Launches a kernel on torch's device and stream.
#pragma once

#include <cudaTypedefs.h>
#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "early_start.h"

namespace kernelgate {

inline void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or the next launch would report it again
  throw std::runtime_error(std::string("CUDA error: ") + cudaGetErrorString(status));
}

inline void require(bool holds, const char* problem) {
  if (!holds) throw std::invalid_argument(problem);
}

// Makes a device current for as long as it lives.
class OnDevice {
 public:
  explicit OnDevice(int device) : device_(device) {
    check(cudaGetDevice(&previous_));
    if (previous_ != device_) check(cudaSetDevice(device_));
  }
  OnDevice(const OnDevice&) = delete;
  ~OnDevice() {
    if (previous_ != device_) cudaSetDevice(previous_);
  }

 private:
  int device_, previous_;
};

struct Launch {
  dim3 grid;
  int warps;
  size_t shared_bytes;
  bool overlap;     // start before the last kernel ends: only for kernels that execute griddepcontrol.wait
  int cluster = 1;  // blocks, along the grid's x
  bool within_call = false;  // the last kernel is of the same call, and so is known to be safe to overlap
  bool cooperative = false;  // all blocks run at once, and so may wait for each other
};

inline cudaError_t try_to_launch(const void* kernel, const Launch& shape, void** arguments, int device, void* stream) {
  cudaLaunchAttribute attributes[3]{};
  unsigned count = 0;
  if (shape.overlap && (early_start_allowed || shape.within_call)) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  if (shape.cluster > 1) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {static_cast<unsigned>(shape.cluster), 1, 1};
  }
  if (shape.cooperative) {
    attributes[count].id = cudaLaunchAttributeCooperative;
    attributes[count++].val.cooperative = 1;
  }
  const cudaLaunchConfig_t config{shape.grid, dim3(shape.warps * 32), shape.shared_bytes,
                                  static_cast<cudaStream_t>(stream), attributes, count};
  const OnDevice on_device(device);
  return cudaLaunchKernelExC(&config, kernel, arguments);
}

inline void launch(const void* kernel, const Launch& shape, void** arguments, int device, void* stream) {
  check(try_to_launch(kernel, shape, arguments, device, stream));
}

// The driver's cuTensorMapEncodeTiled, which describes a tensor to the copy engine.
inline PFN_cuTensorMapEncodeTiled_v12000 tensor_map_encoder() {
  static const auto encoder = [] {
    void* function;
    check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault));
    return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
  }();
  return encoder;
}

}  // namespace kernelgate
