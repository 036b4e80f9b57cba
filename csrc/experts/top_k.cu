// Launches the least top-k kernel that holds all the experts.
#include "cuda_launch.h"
#include "experts/top_k.cuh"

namespace kernelgate::experts {
namespace {

using Kernel = void (*)(TopK);

template <class T, bool Sigmoid>
Kernel kernel_for(unsigned experts) {
  if (experts <= 4 * 32) return choose_experts<T, 4, Sigmoid>;
  return experts <= 8 * 32 ? choose_experts<T, 8, Sigmoid> : choose_experts<T, 16, Sigmoid>;
}

template <class T>
Kernel kernel_for(const TopK& p) {
  return p.sigmoid ? kernel_for<T, true>(p.experts) : kernel_for<T, false>(p.experts);
}

}  // namespace

void run_top_k(const TopK& problem, Logits dtype, fp8::Queue queue) {
  TopK p = problem;
  require(p.top_k > 0 && p.top_k <= std::min(p.experts, kMostChoices) && p.experts <= kMostRoutedExperts,
          "the top-k kernel chooses 1 to 32 of at most 512 experts");
  require(p.tokens > 0 && size_t{p.tokens} * p.experts <= INT32_MAX, "the top-k kernel takes 1 to 2^31 - 1 logits");
  require(p.sigmoid || !p.bias, "only a sigmoid takes a bias");
  const Kernel kernel = dtype == Logits::kFloat32   ? kernel_for<float>(p)
                        : dtype == Logits::kFloat16 ? kernel_for<__half>(p)
                                                    : kernel_for<__nv_bfloat16>(p);
  void* arguments[] = {&p};
  const Launch shape{fp8::ceil_div(p.tokens, kChoosingWarps), kChoosingWarps, 0, fp8::kStartsEarly};
  launch(reinterpret_cast<const void*>(kernel), shape, arguments, queue.device, queue.stream);
}

}  // namespace kernelgate::experts
