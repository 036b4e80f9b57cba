// The routed block of a mixture of experts: y[t] = sum over j of weights[t][j] * down_e(act(gate_e(x[t]), up_e(x[t]))),
// where e = ids[t][j]. One choice (t, j) is a *slot*, numbered t * top_k + j. A slot whose id names no expert adds
// nothing. Slots that chose the same expert form a *group*, for which that expert's weights are read once.
//
// A few slots take two launches, whose blocks each work out their groups from the ids: `project` for the gate and up,
// and `project_and_sum` for the rest. Many slots take four: `sort`, `project` twice, and `sum`. From sm_90 on, those
// between take one, that of persistent/.
#pragma once

#include "formats.h"
#include "fp8/problem.h"
#include "require.h"

namespace kernelgate::experts {

using fp8::ceil_div;
using fp8::Dtype;
using fp8::Queue;

constexpr unsigned kMostUnsortedSlots = 256;
constexpr unsigned kMostExperts = 8192;  // `sort` has a counter for each in shared memory
constexpr unsigned kPhases = 2;          // of persistent/phases.cuh
constexpr unsigned kVectorCodes = 32;    // of 4 bits, in one load
constexpr char kNotAddressable[] = "4-bit weights must be aligned, of under 64 GiB, and a multiple of 32 wide";

// 4-bit weights as a server keeps them for Humming or Marlin. kernelgate/ops/formats/fp4_tiles.py has the layout.
// A `Stack`'s `row_bytes` are then those of 16 columns.
struct Tiles {
  unsigned expert_scales, group_scales;  // the strides of the groups' scales, which are 0 for weights in rows
  bool swaps_scales;
  unsigned scale_offset;
  float global_factor;
};

// One projection of all the experts, in place: [experts, n, k], with n and k multiples of 16. 4-bit weights are
// contiguous, and their `scales` are NVFP4's global ones.
struct Stack {
  const uint8_t* codes;  // each row is contiguous and 16-byte aligned
  const float* scales;   // [experts, ceil(n / 128), ceil(k / 128)], or [experts, n] if `per_row`
  const void* bias;      // [experts, n], or null
  size_t expert_bytes;
  unsigned row_bytes;
  unsigned expert_scales, row_scales, column_scales;  // the scales' strides, which may be 0
  bool per_row;
  unsigned n, k;
  Groups groups;
  Tiles tiles;

  KERNELGATE_ANYWHERE size_t bytes_of_codes() const {
    return static_cast<size_t>(n) * k / (groups.format == Format::kFp8 ? 1 : 2);
  }

  bool is_addressable(size_t experts) const {
    return groups.format == Format::kFp8 ||
           (groups.scales && k % kVectorCodes == 0 && experts * n * k / kVectorCodes <= UINT32_MAX &&
            reinterpret_cast<uintptr_t>(codes) % 16 == 0);
  }
};

// Which rows of an expert a warp takes: two *halves*, such as some of the gate's and the same of up's.
struct RowNumbers {
  unsigned first, halves_apart, rows_apart = 1;

  KERNELGATE_ANYWHERE unsigned at(unsigned half, unsigned row) const {
    return first + half * halves_apart + row * rows_apart;
  }
};

enum class Activation { kSilu, kGelu, kGeluTanh, kGptOss };

// The slots order[first] to order[first + count - 1].
struct alignas(16) SortedGroup {
  unsigned expert, first, count, padding;
};

struct Problem {
  const void* x;        // [tokens, up.k], 16-byte aligned
  const void* ids;      // [tokens, top_k], of 64 bits if `wide_ids`, and else of 32
  const void* weights;  // [tokens, top_k], FP32 if `wide_weights`, and else as x is
  void* y;              // [tokens, down.n]
  Stack up, down;
  unsigned gate_to_gate, gate_to_up;  // in rows of `up`: 1 and n / 2, or 2 and 1 where they are interleaved
  unsigned experts, tokens, top_k;
  bool wide_ids, wide_weights;
  Activation activation;
  float limit;  // the gate's upper bound, and up's on both sides

  // The workspace. Only sorted slots need more than `hidden`.
  void* hidden;         // [slots, down.k], as x is, and then a 32-bit counter for each phase
  SortedGroup* groups;  // [most_groups]
  unsigned* order;      // [slots]
  float* products;      // [slots, down.n]
  unsigned group_size, most_groups;

  KERNELGATE_ANYWHERE unsigned slots() const { return tokens * top_k; }
};

inline void require_valid(const Problem& p) {
  require(p.up.n == 2 * p.down.k && p.up.k == p.down.n && p.up.k % 16 == 0 && p.down.k % 16 == 0 && p.slots() > 0,
          "the experts' sizes must match, and be multiples of 16");
  require(p.up.is_addressable(p.experts) && p.down.is_addressable(p.experts), kNotAddressable);
}

// The shape of one projection's launch. kernelgate/ops/experts/plans.py chooses it.
struct Plan {
  unsigned rows;    // of a warp: 16 or 32
  unsigned warps;   // of a block
  unsigned splits;  // warps that share the columns of the same rows
  unsigned prefetch_bytes;  // of down's weights, which each block of up asks into L2 as it ends
};

void run_cuda(const Problem& problem, Dtype dtype, const Plan& up, const Plan& down, Queue queue);

// The same in one launch, where so many warps share the columns of the same rows. It launches nothing, and returns
// false, if the problem does not fit that kernel or the GPU.
bool run_persistent(const Problem& problem, Dtype dtype, unsigned up_splits, unsigned down_splits, Queue queue);

}  // namespace kernelgate::experts
