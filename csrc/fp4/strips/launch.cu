// Shares the rows out among the blocks, and launches the kernel of strips.
#include "cuda_launch.h"
#include "fp4/problem.h"
#include "fp4/strips/kernel.cuh"

namespace kernelgate::fp4 {
namespace strips {
namespace {

using fp8::ceil_div;

// More would leave too little L1 for the loads that are on their way. ops/linear/fp4_cuda.py counts on it.
constexpr unsigned kMostSumBytes = 144 << 10;

template <Format F, class T>
void start(fp8::Problem p, const experts::Stack& w, const Strips& plan, fp8::Queue queue) {
  const Shape shape{p.m > kTileTokens ? 2u : 1u};
  const unsigned n = w.n, k = w.k;
  const unsigned blocks = plan.paired ? 2 : 1, splits = std::min(plan.splits, ceil_div(k, shape.columns()) / blocks);
  require(n >= shape.rows() && k >= shape.columns() && splits > 0 && splits <= kWarps, "the plan does not fit");
  require(size_t{n + shape.rows()} * k / kVectorCodes <= UINT32_MAX, experts::kNotAddressable);
  const auto kernel = reinterpret_cast<const void*>(shape.token_tiles == 2 ? linear<F, T, 2> : linear<F, T, 1>);
  const OnDevice on_device(queue.device);
  const unsigned most_bytes = std::min(kMostSumBytes, attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, queue.device));
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, most_bytes));

  Layout l{w.groups.scales, std::min<unsigned>(p.m, shape.token_tiles * kTileTokens)};
  l.all_tiles = ceil_div(n, shape.rows()), l.token_shift = l.tokens > 4 ? 2 : l.tokens > 2 ? 1 : 0;
  const unsigned warp_bytes = shape.fragments() * kGroupRows * sizeof(float4) << l.token_shift;  // of one tile
  const unsigned tile_bytes = (splits + plan.paired) * warp_bytes;  // with its part of the inbox
  const unsigned most_tiles = (most_bytes - sizeof(float4)) / tile_bytes;  // the inbox starts with its barrier
  const unsigned batches = ceil_div(p.m, l.tokens), teams = kWarps / splits;
  const unsigned at_once = ceil_div(attribute(cudaDevAttrMultiProcessorCount, queue.device), blocks);
  const unsigned waves = ceil_div(ceil_div(l.all_tiles, most_tiles) * batches, at_once);
  l.tiles = std::min(most_tiles, ceil_div(l.all_tiles, std::max(1u, waves * at_once / batches)));
  l.paired = plan.paired, l.inbox = l.tiles * splits * warp_bytes;
  l.row_vectors = k / kVectorCodes, l.group_vectors = kGroupRows * l.row_vectors;
  l.vectors_apart = teams * shape.rows() * l.row_vectors, l.sum_bytes_apart = teams * splits * warp_bytes;
  l.columns_apart = blocks * splits * shape.columns();

  Launch launched{dim3(blocks * ceil_div(l.all_tiles, l.tiles), batches), static_cast<int>(teams * splits),
                  l.tiles * tile_bytes + sizeof(float4), true, static_cast<int>(blocks)};
  launched.warps_along_y = splits;
  void* arguments[] = {&p, &l};
  launch(kernel, launched, arguments, queue.device, queue.stream);
}

template <class T>
void start_for_format(const fp8::Problem& p, const experts::Stack& w, const Strips& plan, fp8::Queue queue) {
  if (w.groups.format == Format::kMxfp4) start<Format::kMxfp4, T>(p, w, plan, queue);
  else start<Format::kNvfp4, T>(p, w, plan, queue);
}

}  // namespace
}  // namespace strips

void run_strips(const fp8::Problem& p, Groups groups, fp8::Dtype dtype, const Strips& plan, fp8::Queue queue) {
  require(groups.format != Format::kFp8, "the kernel of strips takes only 4-bit weights");
  const experts::Stack w = as_one_expert(p, groups);
  if (dtype == fp8::Dtype::kFloat16) strips::start_for_format<__half>(p, w, plan, queue);
  else strips::start_for_format<__nv_bfloat16>(p, w, plan, queue);
}

}  // namespace kernelgate::fp4
