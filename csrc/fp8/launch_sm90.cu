// Finds Hopper's own kernel that a plan names. It is apart from launch.cu so that the two compile side by side.
#include "fp8/settled_sm90.cuh"
#include "fp8/staged_sm90.cuh"
#include "fp8/wgmma_sm90.cuh"

namespace kernelgate::fp8 {
namespace {

template <class T, int Rows, int Teams, int... Tokens>
bool any_of(const Problem& p, const Plan& plan, Queue queue) {
  constexpr int kWarps = Rows / 16;
  return plan.rows == Rows && plan.warps == Teams * kWarps && plan.splits * Teams <= ceil_div(p.k, kScaleBlock) &&
         ((plan.tokens == Tokens && (launch_wgmma<T, Tokens, kWarps, Teams>(p, plan, queue), true)) || ...);
}

template <class T, int... Warps>
bool any_settled(const Problem& p, const Plan& plan, Queue queue) {
  return plan.rows == kSettledRows && ((plan.warps == Warps && launch_settled<T, Warps>(p, queue)) || ...);
}

template <class T>
bool any_staged(const Problem& p, const Plan& plan, Queue queue) {
  return launch_staged<T, 32, 1>(p, plan, queue) || launch_staged<T, 32, 2>(p, plan, queue) ||
         launch_staged<T, 16, 2>(p, plan, queue) || launch_staged<T, 16, 4>(p, plan, queue);
}

template <class T>
bool any_kernel(const Problem& p, const Plan& plan, Queue queue) {
  if (plan.kernel == Kernel::kSettled) return any_settled<T, 4, 8, 16, 32>(p, plan, queue);
  if (plan.kernel == Kernel::kStaged) return any_staged<T>(p, plan, queue);
  if (plan.kernel != Kernel::kWgmma) return false;
  return any_of<T, 64, 1, 16, 32, 48, 64, 80, 96, 112>(p, plan, queue) || any_of<T, 64, 2, 16, 32>(p, plan, queue) ||
         any_of<T, 64, 4, 16, 32>(p, plan, queue) ||
         any_of<T, 128, 1, 16, 32, 48, 64, 80, 96, 112, 128, 160, 192>(p, plan, queue);
}

}  // namespace

bool run_sm90(const Problem& problem, Dtype dtype, const Plan& plan, Queue queue) {
  if (plan.splits > kMaxSplits || plan.stages < 1 || plan.stages > kMaxStages) return false;
  return dtype == Dtype::kFloat16 ? any_kernel<__half>(problem, plan, queue)
                                  : any_kernel<__nv_bfloat16>(problem, plan, queue);
}

}  // namespace kernelgate::fp8
