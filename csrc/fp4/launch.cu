// Launches the kernels for dense 4-bit layers.
#include "experts/products.cuh"
#include "fp4/dequantize.cuh"
#include "fp4/linear.cuh"
#include "fp4/problem.h"

namespace kernelgate::fp4 {
namespace {

template <class Work>
void start(fp8::Problem p, experts::Stack w, const Plan& plan, fp8::Queue queue) {
  const size_t blocks = static_cast<size_t>(fp8::ceil_div(p.n, Work::kRows)) * fp8::ceil_div(p.m, Work::kTokens);
  require(plan.warps > 0 && plan.warps <= Work::kWarps && blocks <= INT32_MAX, "the plan does not fit");
  const size_t shared_bytes = sizeof(float) * plan.warps * Work::kTokens * Work::kFloats;
  const Launch shape{dim3(blocks), static_cast<int>(plan.warps), shared_bytes, fp8::kStartsEarly};
  void* arguments[] = {&p, &w};
  launch(reinterpret_cast<const void*>(linear<Work, Work::kWarps>), shape, arguments, queue.device, queue.stream);
}

}  // namespace

void run_cuda(const fp8::Problem& p, Groups groups, fp8::Dtype dtype, const Plan& plan, fp8::Queue queue) {
  const experts::Stack w = as_one_expert(p, groups);
  experts::launch_product<Format::kMxfp4, Format::kNvfp4>(
      groups.format, dtype, plan.rows, plan.tokens,
      [&](auto work) { start<typename decltype(work)::Type>(p, w, plan, queue); });
}

void dequantize_cuda(const fp8::Problem& p, Groups groups, fp8::Dtype dtype, fp8::Queue queue) {
  experts::Stack w = as_one_expert(p, groups);
  size_t words = static_cast<size_t>(w.n) * w.k / 8;
  void* y = p.y;
  void* arguments[] = {&w.codes, &w.groups, &words, &y};
  const auto kernel = dtype == fp8::Dtype::kFloat16 ? dequantize<__half> : dequantize<__nv_bfloat16>;
  const unsigned blocks = (words - 1) / (kWordsPerThread * kDequantizingThreads) + 1;
  launch(reinterpret_cast<const void*>(kernel), {blocks, kDequantizingThreads / 32, 0, false}, arguments, queue.device,
         queue.stream);
}

}  // namespace kernelgate::fp4
