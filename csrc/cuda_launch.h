// Launches a kernel on torch's device and stream.
#pragma once

#include <cudaTypedefs.h>
#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "early_start.h"
#include "require.h"

namespace kernelgate {

inline void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or the next launch would report it again
  throw std::runtime_error(std::string("CUDA error: ") + cudaGetErrorString(status));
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
  int warps_along_y = 0;     // if set, a block's x is the lane, and its other warps lie along z

  dim3 block() const { return warps_along_y ? dim3(32, warps_along_y, warps / warps_along_y) : dim3(warps * 32); }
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
  const cudaLaunchConfig_t config{shape.grid, shape.block(), shape.shared_bytes, static_cast<cudaStream_t>(stream),
                                  attributes, count};
  const OnDevice on_device(device);
  return cudaLaunchKernelExC(&config, kernel, arguments);
}

inline void launch(const void* kernel, const Launch& shape, void** arguments, int device, void* stream) {
  check(try_to_launch(kernel, shape, arguments, device, stream));
}

inline unsigned attribute(cudaDeviceAttr which, int device) {
  int value;
  check(cudaDeviceGetAttribute(&value, which, device));
  return value;
}

// Describes a tensor of 8-bit or 16-bit elements to the copy engine, innermost dimension first. False if it refuses.
inline bool describe_tensor(CUtensorMap& map, const void* address, uint32_t element_bytes, const uint64_t (&shape)[3],
                            const uint64_t (&byte_strides)[2], const uint32_t (&box)[3], CUtensorMapSwizzle swizzle) {
  static const auto encode = [] {
    void* function;
    check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault));
    return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
  }();
  const uint32_t steps[] = {1, 1, 1};
  return encode(&map, element_bytes == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_UINT16, 3,
                const_cast<void*>(address), shape, byte_strides, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
                CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) == CUDA_SUCCESS;
}

}  // namespace kernelgate
