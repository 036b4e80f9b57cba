// Launches the kernels that the plans name.
#include "experts/products.cuh"
#include "experts/project.cuh"
#include "experts/sort.cuh"
#include "experts/sum.cuh"

namespace kernelgate::experts {
namespace {

template <class... Arguments>
void start(void (*kernel)(Arguments...), bool is_first, dim3 grid, int warps, size_t shared_bytes, Queue queue,
           Arguments... arguments) {
  void* pointers[] = {&arguments...};
  const Launch shape{grid, warps, shared_bytes, fp8::kStartsEarly, 1, !is_first};
  launch(reinterpret_cast<const void*>(kernel), shape, pointers, queue.device, queue.stream);
}

template <class Work, bool Gated>
void start_projection(const Problem& p, const Plan& plan, Queue queue) {
  const unsigned n = Gated ? p.up.n : p.down.n, block_rows = plan.warps / plan.splits * Work::kRows;
  require(plan.warps <= Work::kWarps && plan.warps % plan.splits == 0 && n % block_rows == 0, "the plan does not fit");
  const dim3 grid(n / block_rows, p.groups ? p.most_groups : p.slots());
  const size_t shared_bytes = sizeof(float) * plan.warps * p.group_size * Work::kFloats;
  start(project<Work, Gated, Work::kWarps>, !p.groups, grid, plan.warps, shared_bytes, queue, p, plan);
}

template <class Work>
void start_down(const Problem& p, const Plan& plan, Queue queue) {
  if (p.groups) {
    start_projection<Work, false>(p, plan, queue);
    const unsigned blocks = ceil_div(p.tokens * (p.down.n / 4), kSummingWarps * 32);
    start(sum<typename Work::T>, false, blocks, kSummingWarps, 0, queue, p);
  } else if constexpr (Work::kRows == kSummedRows && Work::kTokens == kTileTokens) {
    require(plan.warps <= Work::kWarps, "the plan does not fit");
    const size_t shared_bytes = sizeof(float) * p.slots() * plan.splits * kSummedRows;
    start(project_and_sum<Work, Work::kWarps>, false, p.down.n / kSummedRows, plan.warps, shared_bytes, queue, p, plan);
  } else {
    require(false, "unsorted slots take 16 rows and 8 tokens at a time");
  }
}

template <class Launch>
void launch_any_format(const Problem& p, const Stack& w, Dtype dtype, const Plan& plan, Launch launch) {
  launch_product<Format::kFp8, Format::kMxfp4, Format::kNvfp4>(w.groups.format, dtype, plan.rows, p.group_size, launch);
}

}  // namespace

void run_cuda(const Problem& p, Dtype dtype, const Plan& up, const Plan& down, Queue queue) {
  require_valid(p);
  require(!p.up.tiles.group_scales && !p.down.tiles.group_scales, "only the persistent kernel reads tiles");
  require(p.groups ? p.experts <= kMostExperts : p.slots() <= kMostUnsortedSlots, "too many experts or slots");
  require(p.group_size > 0 && up.splits > 0 && down.splits > 0, "the plan is empty");
  if (p.groups) start(sort, true, 1, kSortingWarps, sizeof(unsigned) * p.experts, queue, p);
  launch_any_format(p, p.up, dtype, up,
                    [&](auto work) { start_projection<typename decltype(work)::Type, true>(p, up, queue); });
  launch_any_format(p, p.down, dtype, down,
                    [&](auto work) { start_down<typename decltype(work)::Type>(p, down, queue); });
}

}  // namespace kernelgate::experts
