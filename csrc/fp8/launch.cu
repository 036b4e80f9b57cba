// Chooses the FP8 kernel's launch shape. It is a formula in n and k, never tuned at run time, because it fixes
// the order of summation.
#include <algorithm>

#include "cuda_launch.h"
#include "fp8/core_sm70.cuh"
#include "fp8/core_sm80.cuh"
#include "fp8/kernel.cuh"

namespace kernelgate::fp8 {

constexpr int kOldestArchitecture = std::min({__CUDA_ARCH_LIST__});

template <class Core, int Warps>
void launch_shape(Problem p, bool prescaled, int device, void* stream) {
  constexpr int kRows = Core::kGroups * kGroupRows;
  const Launch shape{dim3((p.n + kRows - 1) / kRows), Warps, 0, kOldestArchitecture >= 900};
  const auto kernel = prescaled ? linear<Core, Warps, true> : linear<Core, Warps, false>;
  void* arguments[] = {&p};
  launch(reinterpret_cast<const void*>(kernel), shape, arguments, device, stream);
}

// Aims at about 4,096 warps: enough loads in flight to fill the memory bus, and few enough to run as one wave.
template <template <int> class Core>
void launch_core(const Problem& p, bool prescaled, int device, void* stream) {
  const int steps = (p.k + kScaleBlock - 1) / kScaleBlock;  // more warps than this would idle
  if constexpr (kOldestArchitecture >= 900) {
    // Fewer, larger blocks leave SMs free for the next kernel to load its weights on.
    if (p.n <= 1024 && steps >= 32) return launch_shape<Core<1>, 32>(p, prescaled, device, stream);
    if (p.n <= 2048 && steps >= 32) return launch_shape<Core<2>, 32>(p, prescaled, device, stream);
  }
  if (p.n <= 2048 && steps > 8) return launch_shape<Core<1>, 16>(p, prescaled, device, stream);
  if (p.n <= 4096 && steps > 8) return launch_shape<Core<2>, 16>(p, prescaled, device, stream);
  if (steps > 4) return launch_shape<Core<2>, 8>(p, prescaled, device, stream);
  launch_shape<Core<2>, 4>(p, prescaled, device, stream);
}

template <int Groups>
using HalfCore = MmaCore<__half, Groups>;
template <int Groups>
using BFloatCore = MmaCore<__nv_bfloat16, Groups>;

template <int Architecture>
void dispatch(const Problem& p, Dtype dtype, bool prescaled, int device, void* stream) {
  if constexpr (Architecture >= 800) {
    if (dtype == Dtype::kFloat16) return launch_core<HalfCore>(p, prescaled, device, stream);
    if (dtype == Dtype::kBFloat16) return launch_core<BFloatCore>(p, prescaled, device, stream);
  } else if (dtype == Dtype::kFloat16) {
    if (p.m == 1) return launch_core<FmaCore>(p, prescaled, device, stream);
    return launch_core<QuadPairCore>(p, prescaled, device, stream);
  }
  throw std::invalid_argument("this plugin has no FP8 kernel for the activations' dtype");
}

void run_cuda(const Problem& problem, Dtype dtype, bool prescaled, int device, void* stream) {
  dispatch<kOldestArchitecture>(problem, dtype, prescaled, device, stream);
}

}  // namespace kernelgate::fp8
