// The native module's Python face. It takes addresses and a stream, and links no libtorch: kernelgate.ops checks the
// tensors. Each function takes one of the named tuples in kernelgate/ops/native/calls.py, and reads it by name.
#include "python.h"
#include "require.h"

#include "bf16/launch.h"
#include "early_start.h"
#include "experts/problem.h"
#include "experts/top_k.h"
#include "formats.h"
#include "fp4/problem.h"
#include "fp8/cpu/kernel.h"
#include "fp8/problem.h"

#define FIELD KERNELGATE_FIELD

namespace kernelgate {
namespace {

using python::Value;

// Raise it, here and in kernelgate/ops/native/modules.py, with any change to a call, the kernels or the packed layout.
constexpr int kInterface = 14;

void allow_early_start(const Value& allowed) { early_start_allowed = allowed; }

fp8::Problem fp8_problem(const Value& call) {
  const Value operands = FIELD(call, operands);
  const float* scales = FIELD(operands, scales);
  const bool per_row = FIELD(operands, per_row);
  const fp8::Problem p{FIELD(operands, x),      FIELD(operands, weight),    per_row ? nullptr : scales,
                       per_row ? scales : nullptr, FIELD(operands, bias),   FIELD(operands, y),
                       FIELD(operands, m),      FIELD(operands, n),         FIELD(operands, k),
                       FIELD(operands, stride), FIELD(operands, prescaled), FIELD(operands, in_place)};
  require(p.m > 0 && p.n > 0 && p.k > 0 && p.stride >= p.k && (p.k | p.stride) % fp8::kVectorColumns == 0,
          "the FP8 kernel takes sizes of at least 1, and a width padded to a multiple of 16");
  return p;
}

Groups groups_of(const Value& call, const fp8::Problem& p) {
  const Value operands = FIELD(call, operands);
  const Groups groups{FIELD(operands, format), FIELD(operands, group_scales)};
  require(groups.format == Format::kFp8 || (groups.scales && p.k % (1 << group_shift(groups.format)) == 0),
          "a 4-bit weight's rows must be whole groups, each with a scale");
  return groups;
}

#ifdef KERNELGATE_CUDA
fp8::Queue queue(const Value& call) { return {FIELD(call, device), FIELD(call, stream)}; }

fp8::Dtype dtype(const Value& call) {
  const bool bfloat16 = FIELD(call, bfloat16);
  return bfloat16 ? fp8::Dtype::kBFloat16 : fp8::Dtype::kFloat16;
}

Lookahead lookahead(const Value& call) {
  const Value next = FIELD(call, lookahead);
  return {FIELD(next, address), FIELD(next, bytes)};
}

void fp8_cuda(const Value& call) {
  fp8::Problem problem = fp8_problem(call);
  problem.early_stages = FIELD(call, early_stages);
  problem.early_blocks = FIELD(call, early_blocks);
  problem.lookahead = lookahead(call);
  const Value plan = FIELD(call, plan);
  fp8::run_cuda(problem, dtype(call),
                {FIELD(plan, kernel), FIELD(plan, rows), FIELD(plan, tokens), FIELD(plan, warps), FIELD(plan, splits),
                 FIELD(plan, stages), FIELD(plan, lean), FIELD(call, partial_sums)},
                queue(call));
}

void fp4_cuda(const Value& call) {
  fp8::Problem problem = fp8_problem(call);
  problem.early_blocks = FIELD(call, early_blocks);
  const Value plan = FIELD(call, plan);
  fp4::run_cuda(problem, groups_of(call, problem), dtype(call),
                {FIELD(plan, rows), FIELD(plan, tokens), FIELD(plan, warps)}, queue(call));
}

void dequantize_cuda(const Value& call) {
  const fp8::Problem problem = fp8_problem(call);
  const Groups groups = groups_of(call, problem);
  if (groups.format == Format::kFp8) fp8::dequantize_cuda(problem, dtype(call), queue(call));
  else fp4::dequantize_cuda(problem, groups, dtype(call), queue(call));
}

experts::Stack stack(const Value& w) {
  const Value tiles = FIELD(w, tiles);
  return {FIELD(w, codes), FIELD(w, scales), FIELD(w, bias), FIELD(w, expert_bytes), FIELD(w, row_bytes),
          FIELD(w, expert_scales), FIELD(w, row_scales), FIELD(w, column_scales), FIELD(w, per_row), FIELD(w, n),
          FIELD(w, k), {FIELD(w, format), FIELD(w, group_scales)},
          {FIELD(tiles, expert_scales), FIELD(tiles, group_scales), FIELD(tiles, swaps_scales),
           FIELD(tiles, scale_offset), FIELD(tiles, global_factor)}};
}

experts::Problem experts_problem(const Value& call) {
  const Value workspace = FIELD(call, workspace);
  return {FIELD(call, x), FIELD(call, ids), FIELD(call, weights), FIELD(call, y), stack(FIELD(call, up)),
          stack(FIELD(call, down)), FIELD(call, gate_to_gate), FIELD(call, gate_to_up), FIELD(call, experts),
          FIELD(call, tokens), FIELD(call, top_k), FIELD(call, wide_ids), FIELD(call, wide_weights),
          FIELD(call, activation), FIELD(call, limit), FIELD(workspace, hidden), FIELD(workspace, groups),
          FIELD(workspace, order), FIELD(workspace, products), FIELD(workspace, group_size),
          FIELD(workspace, most_groups)};
}

experts::Plan experts_plan(const Value& plan) {
  return {FIELD(plan, rows), FIELD(plan, warps), FIELD(plan, splits), FIELD(plan, prefetch_bytes)};
}

void top_k_cuda(const Value& call) {
  experts::run_top_k({FIELD(call, logits), FIELD(call, bias), FIELD(call, padding), FIELD(call, ids),
                      FIELD(call, weights), FIELD(call, tokens), FIELD(call, experts), FIELD(call, top_k),
                      FIELD(call, sigmoid), FIELD(call, renormalize), FIELD(call, factor),
                      FIELD(call, lets_next_start)},
                     FIELD(call, dtype), queue(call));
}

// Allows an early start for as long as it lives, in a call that follows our top-k. That kernel lets the next one start
// only once all earlier ones have ended, so it is safe to overlap among any neighbours.
class EarlyAfterTopK {
 public:
  explicit EarlyAfterTopK(const Value& call) {
    const bool follows_top_k = FIELD(call, follows_top_k);
    early_start_allowed |= follows_top_k;
  }
  EarlyAfterTopK(const EarlyAfterTopK&) = delete;
  ~EarlyAfterTopK() { early_start_allowed = before_; }

 private:
  const bool before_ = early_start_allowed;
};

void experts_cuda(const Value& call) {
  const EarlyAfterTopK early(call);
  const Value plan = FIELD(call, plan);
  experts::run_cuda(experts_problem(call), dtype(call), experts_plan(FIELD(plan, up)), experts_plan(FIELD(plan, down)),
                    queue(call));
}

#ifdef KERNELGATE_PERSISTENT
bool persistent_experts_cuda(const Value& call) {
  const EarlyAfterTopK early(call);
  const Value plan = FIELD(call, plan);
  return experts::run_persistent(experts_problem(call), dtype(call), FIELD(plan, up), FIELD(plan, down), queue(call));
}

void fp4_strips_cuda(const Value& call) {
  const fp8::Problem problem = fp8_problem(call);
  const Value plan = FIELD(call, plan);
  fp4::run_strips(problem, groups_of(call, problem), dtype(call), {FIELD(plan, splits), FIELD(plan, paired)},
                  queue(call));
}

void fp4_repacked_cuda(const Value& call) {
  const Value plan = FIELD(call, plan);
  fp4::run_repacked(FIELD(call, x), stack(FIELD(call, w)), FIELD(call, y), FIELD(call, tokens),
                    {FIELD(plan, splits), FIELD(plan, paired)}, queue(call));
}
#endif

const void* bf16_load(const Value& cubin) { return bf16::load(FIELD(cubin, path).text(), FIELD(cubin, symbol).text()); }

void bf16_cuda(const Value& call) {
  const Value plan = FIELD(call, plan);
  bf16::run(FIELD(plan, kernel),
            {FIELD(call, x), FIELD(call, weight), FIELD(call, bias), FIELD(call, y), FIELD(call, m), FIELD(call, n),
             FIELD(call, k), FIELD(plan, prefetch_rows), FIELD(plan, prefetch_columns)},
            {FIELD(plan, rows), FIELD(plan, tokens), FIELD(plan, warps)}, lookahead(call), FIELD(call, device),
            FIELD(call, stream));
}
#else
void fp8_cpu(const Value& call) {
  const fp8::Problem problem = fp8_problem(call);
  const Groups groups = groups_of(call, problem);
  const fp8::cpu::Activations activations = FIELD(call, activations);
  const fp8::cpu::Instructions instructions = FIELD(call, instructions);
  const int threads = FIELD(call, threads);
  const python::WithoutGil without_gil;
  fp8::cpu::run(problem, groups, activations, threads, instructions);
}
#endif

PyMethodDef methods[] = {
    python::method<allow_early_start>("allow_early_start"),
#ifdef KERNELGATE_CUDA
    python::method<fp8_cuda>("fp8_cuda"),
    python::method<fp4_cuda>("fp4_cuda"),
    python::method<dequantize_cuda>("dequantize_cuda"),
    python::method<top_k_cuda>("top_k_cuda"),
    python::method<experts_cuda>("experts_cuda"),
#ifdef KERNELGATE_PERSISTENT
    python::method<persistent_experts_cuda>("persistent_experts_cuda"),
    python::method<fp4_strips_cuda>("fp4_strips_cuda"),
    python::method<fp4_repacked_cuda>("fp4_repacked_cuda"),
#endif
    python::method<bf16_load>("bf16_load"),
    python::method<bf16_cuda>("bf16_cuda"),
#else
    python::method<fp8_cpu>("fp8_cpu"),
#endif
    {},
};

int add_constants(PyObject* module) {
  const bool failed = PyModule_AddIntConstant(module, "INTERFACE", kInterface) ||
                      PyModule_AddStringConstant(module, "ARCHITECTURES", KERNELGATE_ARCHITECTURES) ||
                      PyModule_AddObjectRef(module, "WGMMA", fp8::kHasWgmma ? Py_True : Py_False);
  return failed ? -1 : 0;
}

PyModuleDef_Slot slots[] = {{Py_mod_exec, reinterpret_cast<void*>(add_constants)}, {}};
PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_native", nullptr, 0, methods, slots, nullptr, nullptr, nullptr};

}  // namespace
}  // namespace kernelgate

PyMODINIT_FUNC PyInit__native() { return PyModuleDef_Init(&kernelgate::definition); }
