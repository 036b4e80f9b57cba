// Shares out the resident kernel's memory, and launches it.
#include "cuda_launch.h"
#include "fp4/problem.h"
#include "fp4/resident/kernel.cuh"

namespace kernelgate::fp4 {
namespace resident {
namespace {

CUtensorMap rows_of(const uint8_t* address, uint64_t n, uint64_t row_bytes, uint32_t box_bytes) {
  const auto swizzle = box_bytes == kLineBytes ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_64B;
  CUtensorMap map;
  const uint32_t box[] = {box_bytes, kRows, 1};
  require(describe_tensor(map, address, 1, {row_bytes, n, 1}, {row_bytes, n * row_bytes}, box, swizzle),
          "the copy engine needs each row of codes and of scales to start at a multiple of 16 bytes");
  return map;
}

template <Format F, class T>
void start(fp8::Problem p, const uint8_t* scales, unsigned most_stages, fp8::Queue queue) {
  const unsigned token_tiles = p.m > kTileTokens ? 2 : 1, tokens = std::min<unsigned>(p.m, token_tiles * kTileTokens);
  const auto kernel = reinterpret_cast<const void*>(token_tiles == 2 ? linear<F, T, 2> : linear<F, T, 1>);
  const OnDevice on_device(queue.device);
  const unsigned most_bytes = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, queue.device);
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, most_bytes));

  const auto bytes = [&](size_t stages, size_t slots) {
    return stages * stage_bytes(F) + kSumBytes + kLineBytes + slots * kChunks * tokens * kTokenBytes;
  };
  static_assert(kBarrierBytes <= kLineBytes);
  Layout layout{rows_of(p.weight, p.n, p.k / 2, kLineBytes),
                rows_of(scales, p.n, p.k >> group_shift(F), scales_of_turn(F))};
  const unsigned turns = ceil_div(p.k, kTurnColumns);
  layout.slots = bytes(2, turns) <= most_bytes ? turns : 2;
  require(most_stages >= 2 && bytes(2, layout.slots) <= most_bytes, "the plan does not fit");
  const unsigned fitting_stages = (most_bytes - bytes(0, layout.slots)) / stage_bytes(F);
  layout.stages = std::min({most_stages, kMostStages, fitting_stages});
  layout.sums = layout.stages * stage_bytes(F);
  layout.barriers = layout.sums + kSumBytes, layout.inputs = layout.barriers + kLineBytes;

  // As few blocks as need no more bands each than a block on every SM would.
  const unsigned batches = ceil_div(p.m, tokens), bands = ceil_div(p.n, kRows);
  const unsigned sms = std::max(1u, attribute(cudaDevAttrMultiProcessorCount, queue.device) / batches);
  const Launch shape{dim3(ceil_div(bands, ceil_div(bands, sms)), batches), static_cast<int>(all_warps(token_tiles)),
                     bytes(layout.stages, layout.slots), true};
  void* arguments[] = {&p, &layout};
  launch(kernel, shape, arguments, queue.device, queue.stream);
}

template <class T>
void start_for_format(const fp8::Problem& p, Groups groups, unsigned most_stages, fp8::Queue queue) {
  if (groups.format == Format::kMxfp4) start<Format::kMxfp4, T>(p, groups.scales, most_stages, queue);
  else start<Format::kNvfp4, T>(p, groups.scales, most_stages, queue);
}

}  // namespace
}  // namespace resident

void run_resident(const fp8::Problem& p, Groups groups, fp8::Dtype dtype, unsigned most_stages, fp8::Queue queue) {
  require(groups.format != Format::kFp8, "the resident kernel takes only 4-bit weights");
  if (dtype == fp8::Dtype::kFloat16) resident::start_for_format<__half>(p, groups, most_stages, queue);
  else resident::start_for_format<__nv_bfloat16>(p, groups, most_stages, queue);
}

}  // namespace kernelgate::fp4
