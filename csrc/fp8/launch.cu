// Finds the compiled kernel that a plan names.
#include "fp8/core_sm70.cuh"
#include "fp8/core_sm80.cuh"
#include "fp8/dequantize.cuh"
#include "fp8/streaming.cuh"
#include "fp8/tiled.cuh"

namespace kernelgate::fp8 {
namespace {

// Each of these launches its kernel if the plan names it, and says whether it did.

template <template <int> class Core, int Rows, int Tokens, int Warps, int Stages = 1, bool Lean = false>
bool streaming(const Problem& p, const Plan& plan, Queue queue) {
  if (plan.rows != Rows || plan.tokens != Tokens || plan.warps != Warps) return false;
  if (plan.stages != Stages || plan.lean != Lean) return false;
  constexpr int kGroups = std::min(2, Rows / kGroupRows);
  launch_streaming<Core<kGroups>, Rows / kGroupRows / kGroups, Tokens / kTileTokens, Warps, Stages, Lean>(p, queue);
  return true;
}

template <template <int> class Core>
bool one_tile(const Problem& p, const Plan& plan, Queue queue) {
  if constexpr (kStartsEarly) {
    if (streaming<Core, 8, 8, 32>(p, plan, queue) || streaming<Core, 16, 8, 32>(p, plan, queue) ||
        streaming<Core, 16, 8, 8, 2, true>(p, plan, queue) || streaming<Core, 16, 8, 4, 2, true>(p, plan, queue)) {
      return true;
    }
  }
  return streaming<Core, 8, 8, 16>(p, plan, queue) || streaming<Core, 16, 8, 16>(p, plan, queue) ||
         streaming<Core, 16, 8, 8>(p, plan, queue) || streaming<Core, 16, 8, 4>(p, plan, queue);
}

template <template <int> class Core>
bool more_tiles(const Problem& p, const Plan& plan, Queue queue) {
  if constexpr (kStartsEarly) {
    if (streaming<Core, 16, 16, 8, 1, true>(p, plan, queue)) return true;
  }
  return streaming<Core, 16, 16, 16>(p, plan, queue) || streaming<Core, 16, 16, 8>(p, plan, queue) ||
         streaming<Core, 16, 16, 4>(p, plan, queue) || streaming<Core, 32, 16, 8>(p, plan, queue) ||
         streaming<Core, 32, 16, 4>(p, plan, queue) || streaming<Core, 16, 24, 8>(p, plan, queue);
}

template <template <int> class Core, int Tokens>
bool tiled(const Problem& p, const Plan& plan, Queue queue) {
  if (plan.tokens != Tokens) return false;
  launch_tiled<Core<2>, Tokens / kTileTokens, kTiledWarps>(p, plan, queue);
  return true;
}

template <template <int> class Core>
bool any_kernel(const Problem& p, const Plan& plan, Queue queue) {
  if (plan.kernel == Kernel::kStreaming) return one_tile<Core>(p, plan, queue) || more_tiles<Core>(p, plan, queue);
  if constexpr (!kHasWgmma) {
    if (plan.kernel == Kernel::kTiled) {
      return tiled<Core, 32>(p, plan, queue) || tiled<Core, 48>(p, plan, queue) || tiled<Core, 64>(p, plan, queue);
    }
  }
  return false;
}

template <int Groups>
using HalfCore = MmaCore<__half, Groups>;
template <int Groups>
using BFloatCore = MmaCore<__nv_bfloat16, Groups>;

template <int Architecture>
bool dispatch(const Problem& p, Dtype dtype, const Plan& plan, Queue queue) {
  if (p.prescaled && plan.tokens != kTileTokens) return false;
  if constexpr (kHasWgmma) {
    if (plan.kernel != Kernel::kStreaming) return run_sm90(p, dtype, plan, queue);
  }
  if constexpr (Architecture >= 800) {
    return dtype == Dtype::kFloat16 ? any_kernel<HalfCore>(p, plan, queue) : any_kernel<BFloatCore>(p, plan, queue);
  } else {
    if (dtype != Dtype::kFloat16) return false;
    return (p.m == 1 && plan.kernel == Kernel::kStreaming && one_tile<FmaCore>(p, plan, queue)) ||
           any_kernel<QuadPairCore>(p, plan, queue);
  }
}

}  // namespace

void run_cuda(const Problem& problem, Dtype dtype, const Plan& plan, Queue queue) {
  require(dispatch<kOldestArchitecture>(problem, dtype, plan, queue),
          "this plugin has no FP8 kernel for the plan and the activations' dtype");
}

void dequantize_cuda(const Problem& problem, Dtype dtype, Queue queue) {
  dtype == Dtype::kFloat16 ? launch_dequantize<__half>(problem, queue)
                           : launch_dequantize<__nv_bfloat16>(problem, queue);
}

}  // namespace kernelgate::fp8
