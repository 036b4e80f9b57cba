// Shares the rows out among the blocks, and launches the kernel of strips.
#include "cuda_launch.h"
#include "fp4/problem.h"
#include "fp4/strips/in_rows.cuh"
#include "fp4/strips/kernel.cuh"
#include "fp4/strips/repacked.cuh"

namespace kernelgate::fp4 {
namespace strips {
namespace {

using fp8::ceil_div;

// More would leave too little L1 for the loads that are on their way. ops/linear/fp4_cuda.py counts on it.
constexpr unsigned kMostSumBytes = 144 << 10;

template <class Weights>
void start(fp8::Problem p, const experts::Stack& w, const Strips& plan, fp8::Queue queue) {
  constexpr Shape shape{Weights::kRows, Weights::kTokenTiles};
  const unsigned n = w.n, k = w.k;
  require(w.groups.format != Format::kFp8, "the kernel of strips takes only 4-bit weights");
  const unsigned blocks = plan.paired ? 2 : 1, splits = std::min(plan.splits, ceil_div(k, shape.columns()) / blocks);
  require(n >= shape.rows && k >= shape.columns() && splits > 0 && splits <= kWarps, "the plan does not fit");
  require(size_t{n + shape.rows} * k / experts::kVectorCodes <= UINT32_MAX, experts::kNotAddressable);
  const auto kernel = reinterpret_cast<const void*>(linear<Weights>);
  const OnDevice on_device(queue.device);
  const unsigned most_bytes = std::min(kMostSumBytes, attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, queue.device));
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, most_bytes));

  Layout l{w, std::min<unsigned>(p.m, shape.token_tiles * kTileTokens)};
  l.all_tiles = ceil_div(n, shape.rows), l.token_shift = l.tokens > 4 ? 2 : l.tokens > 2 ? 1 : 0;
  const unsigned warp_bytes = shape.fragments() * kGroupRows * sizeof(float4) << l.token_shift;  // of one tile
  const unsigned tile_bytes = (splits + plan.paired) * warp_bytes;  // with its part of the inbox
  const unsigned most_tiles = (most_bytes - sizeof(float4)) / tile_bytes;  // the inbox starts with its barrier
  const unsigned batches = ceil_div(p.m, l.tokens), teams = kWarps / splits;
  const unsigned at_once = ceil_div(attribute(cudaDevAttrMultiProcessorCount, queue.device), blocks);
  const unsigned waves = ceil_div(ceil_div(l.all_tiles, most_tiles) * batches, at_once);
  l.tiles = std::min(most_tiles, ceil_div(l.all_tiles, std::max(1u, waves * at_once / batches)));
  l.paired = plan.paired, l.inbox = l.tiles * splits * warp_bytes;
  l.sum_bytes_apart = teams * splits * warp_bytes, l.columns_apart = blocks * splits * shape.columns();
  Weights::describe(l, teams);

  Launch launched{dim3(blocks * ceil_div(l.all_tiles, l.tiles), batches), static_cast<int>(teams * splits),
                  l.tiles * tile_bytes + sizeof(float4), true, static_cast<int>(blocks)};
  launched.warps_along_y = splits;
  void* arguments[] = {&p, &l};
  launch(kernel, launched, arguments, queue.device, queue.stream);
}

template <Format F, class T>
constexpr auto start_in_rows(int tokens) {
  return tokens > kTileTokens ? start<InRows<F, T, 2>> : start<InRows<F, T, 1>>;
}

template <class T>
constexpr auto start_in_rows(Format format, int tokens) {
  return format == Format::kMxfp4 ? start_in_rows<Format::kMxfp4, T>(tokens) : start_in_rows<Format::kNvfp4, T>(tokens);
}

}  // namespace
}  // namespace strips

void run_strips(const fp8::Problem& p, Groups groups, fp8::Dtype dtype, const Strips& plan, fp8::Queue queue) {
  const auto start = dtype == fp8::Dtype::kFloat16 ? strips::start_in_rows<__half>(groups.format, p.m)
                                                   : strips::start_in_rows<__nv_bfloat16>(groups.format, p.m);
  start(p, as_one_expert(p, groups), plan, queue);
}

void run_repacked(const void* x, const experts::Stack& w, void* y, int tokens, const Strips& plan, fp8::Queue queue) {
  require(tokens > 0 && w.is_addressable(1), experts::kNotAddressable);
  fp8::Problem p{x, w.codes};
  p.bias = w.bias, p.y = y, p.m = tokens, p.n = w.n, p.k = w.k;
  if (w.groups.format == Format::kMxfp4) strips::start<strips::Repacked<Format::kMxfp4>>(p, w, plan, queue);
  else strips::start<strips::Repacked<Format::kNvfp4>>(p, w, plan, queue);
}

}  // namespace kernelgate::fp4
