// Lays out the persistent kernel's work, and launches it if the problem fits.
#include "cuda_launch.h"
#include "experts/persistent/fp4_reader.cuh"
#include "experts/persistent/fp8_reader.cuh"
#include "experts/persistent/kernel.cuh"

namespace kernelgate::experts {
namespace persistent {
namespace {

bool is_tiled(const Stack& w) { return w.tiles.group_scales != 0; }

bool describe_codes(CUtensorMap& map, const Stack& w, uint64_t experts) {
  const uint64_t n = w.n, k = w.k, strides[] = {w.row_bytes, w.expert_bytes};
  return is_tiled(w) ? describe_tensor(map, w.codes, 1, {8 * n, k / 16, experts}, strides, {64, 32, 1},
                                       CU_TENSOR_MAP_SWIZZLE_64B)
                     : describe_tensor(map, w.codes, 1, {w.bytes_of_codes() / n, n, experts}, strides,
                                       {kStepBytes, fp8::kGroupRows, 1}, CU_TENSOR_MAP_SWIZZLE_NONE);
}

// False if a number would not fit in its bits, or the scales or biases are not aligned.
bool describe(Projection& own, const Problem& p, const Stack& w, unsigned splits, unsigned tasks, unsigned round) {
  // Where steps share lines of memory, a line must stay in L2 until the other step has read it.
  own.l2_policy = is_tiled(w) || w.row_bytes % Lookahead::kLineBytes ? fp8::kEvictNormal : fp8::kEvictFirst;
  own.w = w, own.has_factors = w.per_row || w.bias, own.steps = ceil_div(w.bytes_of_codes() / w.n, kStepBytes);
  own.chunks = ceil_div(w.bytes_of_codes() / w.n, kStepBytes / kChunks);
  require(splits > 0 && splits <= own.steps, "the plan does not fit");
  own.splits = splits, own.tasks = tasks;
  size_t scale_bytes = 0;
  if (w.groups.format != Format::kFp8) {
    own.row_groups = w.k >> group_shift(w.groups.format);
    scale_bytes =
        p.experts * (is_tiled(w) ? size_t{w.tiles.expert_scales} : size_t{w.n} * w.k >> group_shift(w.groups.format));
  }
  own.scale_bytes = scale_bytes;
  const size_t dividend = size_t{p.slots()} * tasks + kWarps;
  return scale_bytes <= INT32_MAX && reinterpret_cast<uintptr_t>(w.groups.scales) % 16 == 0 &&
         reinterpret_cast<uintptr_t>(w.bias) % 4 == 0 &&
         dividend * std::max({tasks, splits * splits, round}) <= INT32_MAX;
}

template <class Reader>
bool start(Problem p, Schedule s, unsigned blocks, Queue queue) {
  const auto kernel = reinterpret_cast<const void*>(routed_block<Reader>);
  const size_t shared_bytes = Stages<Reader>::kBytes + scratch_bytes(p, s.projections[1]);
  const size_t fixed = sizeof(GroupTable) + kPhases * sizeof(Phase) + sizeof(unsigned);
  const size_t most = (attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, queue.device) - fixed) / 1024 * 1024;
  if (shared_bytes > most) return false;
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, most));
  for (Projection& own : s.projections) {
    if (!describe_codes(own.map, own.w, p.experts)) return false;  // only now has the thread a context for certain
  }
  void* arguments[] = {&p, &s};
  Launch shape{blocks, kWarps, shared_bytes, true};
  shape.cooperative = true;
  const cudaError_t status = try_to_launch(kernel, shape, arguments, queue.device, queue.stream);
  if (status != cudaErrorCooperativeLaunchTooLarge) return check(status), true;
  cudaGetLastError();  // the stream has only some of the SMs
  return false;
}

template <Format F, class T>
bool start_for_layout(const Problem& p, const Schedule& s, unsigned blocks, Queue queue) {
  return is_tiled(p.up) ? start<Fp4Reader<F, T, Fp4InTiles<F>>>(p, s, blocks, queue)
                        : start<Fp4Reader<F, T, Fp4InRows<F>>>(p, s, blocks, queue);
}

template <class T>
bool start_for_format(const Problem& p, const Schedule& s, unsigned blocks, Queue queue) {
  if (p.up.groups.format == Format::kFp8) return start<Fp8Reader<T>>(p, s, blocks, queue);
  if (p.up.groups.format == Format::kMxfp4) return start_for_layout<Format::kMxfp4, T>(p, s, blocks, queue);
  return start_for_layout<Format::kNvfp4, T>(p, s, blocks, queue);
}

}  // namespace
}  // namespace persistent

bool run_persistent(const Problem& p, Dtype dtype, unsigned up_splits, unsigned down_splits, Queue queue) {
  using namespace persistent;
  require_valid(p);
  if (p.slots() > kMostSlots || p.up.groups.format != p.down.groups.format || is_tiled(p.up) != is_tiled(p.down)) {
    return false;
  }
  const OnDevice on_device(queue.device);
  const unsigned blocks = attribute(cudaDevAttrMultiProcessorCount, queue.device);

  require(up_splits > 0 && up_splits <= kWarps, "the plan does not fit");
  Schedule s{{}, kWarps / up_splits * blocks};
  Projection &up = s.projections[0], &down = s.projections[1];
  up.inputs = static_cast<const uint16_t*>(p.x), up.slots_of_input = p.top_k;
  down.inputs = static_cast<const uint16_t*>(p.hidden), down.slots_of_input = 1;
  const unsigned gate_halves = p.down.k / fp8::kGroupRows;
  const bool interleaved = p.gate_to_gate == 2;
  up.rows_apart = p.gate_to_gate, up.second_row = interleaved ? 1 : fp8::kGroupRows;
  down.rows_apart = 1, down.second_row = fp8::kGroupRows;
  up.span = 2 * gate_halves, up.task_halves = p.gate_to_gate, up.halves_apart = interleaved ? 1 : gate_halves;
  down.span = down.block_halves = ceil_div(p.down.n / fp8::kGroupRows, blocks);
  down.task_halves = 2, down.halves_apart = 1;
  return describe(up, p, p.up, up_splits, gate_halves, s.round.value) &&
         describe(down, p, p.down, down_splits, ceil_div(down.span, 2), 1) &&
         (dtype == Dtype::kFloat16 ? start_for_format<__half>(p, s, blocks, queue)
                                   : start_for_format<__nv_bfloat16>(p, s, blocks, queue));
}

}  // namespace kernelgate::experts
