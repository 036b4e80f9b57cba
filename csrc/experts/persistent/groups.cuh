// From the router's ids to groups, in shared memory. Every block finds the same groups, in the same order.
#pragma once

#include "experts/routing.cuh"

namespace kernelgate::experts::persistent {

constexpr unsigned kWarps = 16;
constexpr unsigned kMostSlots = kWarps * 32;  // one for each thread
constexpr unsigned kGroupSize = fp8::kTileTokens;

__device__ __forceinline__ unsigned lane() { return threadIdx.x % 32; }

struct Group {
  unsigned bits;

  static __device__ Group of(unsigned expert, unsigned first_slot, unsigned count) {
    return {expert | first_slot << 16 | count << 28};
  }

  __device__ unsigned expert() const { return bits & 0xffff; }
  __device__ unsigned first_slot() const { return bits >> 16 & 0xfff; }
  __device__ unsigned count() const { return bits >> 28; }
};

// A slot as the router left it. Nothing uses it until it is needed, so that its loads overlap other work.
struct Choice {
  unsigned long long id = kNoExpert;
  uint32_t weight = 0;

  static __device__ Choice of_thread(const Problem& p) {
    if (threadIdx.x >= p.slots()) return {};
    return {id_of(p, threadIdx.x), p.wide_weights ? read<true, uint32_t>(p.weights, threadIdx.x)
                                                  : read<true, uint16_t>(p.weights, threadIdx.x)};
  }
};

// For a whole warp, which need not wait for the table. The group with this number, but with only its first member, if
// that is among the first 32 slots. Otherwise an empty one.
__device__ __forceinline__ Group early_group(const Problem& p, unsigned number) {
  constexpr unsigned kSpareSlots = 4;  // comparing takes longer with each different expert, so few are compared
  const unsigned lanes_before = (1u << lane()) - 1;
  unsigned expert = lane() < p.slots() ? expert_of(p, lane()) : kNoExpert;
  if (__popc(__ballot_sync(~0u, expert != kNoExpert) & lanes_before) > number + kSpareSlots) expert = kNoExpert;
  const bool starts = __popc(__match_any_sync(~0u, expert) & lanes_before) % kGroupSize == 0 && expert != kNoExpert;
  const bool is_wanted = __popc(__ballot_sync(~0u, starts) & lanes_before) == number && starts;
  return {__reduce_or_sync(~0u, is_wanted ? Group::of(expert, lane(), 1).bits : 0)};
}

struct GroupTable {
  alignas(4) uint16_t members[kMostSlots][kGroupSize];  // by a group's first slot
  Group groups[kMostSlots];
  float weights[kMostSlots];
  bool has_expert[kMostSlots];
  unsigned groups_of_warp[kWarps];

  // `fill` needs so many words of scratch: for each expert, a bit for each slot.
  static KERNELGATE_ANYWHERE unsigned mask_words(const Problem& p) { return p.experts * ceil_div(p.slots(), 32); }

  // For the whole block. Returns the number of groups.
  template <class T>
  __device__ unsigned fill(const Problem& p, Choice choice, uint4* scratch) {
    const unsigned slot = threadIdx.x, warp = uniform(slot / 32), warps = ceil_div(p.slots(), 32);
    const unsigned lanes_before = (1u << lane()) - 1;
#pragma unroll 1
    for (unsigned i = threadIdx.x; i * 4 < mask_words(p); i += kWarps * 32) scratch[i] = {};
    __syncthreads();

    unsigned* masks = &scratch->x;
    const unsigned expert = expert_named(p, choice.id);
    const uint16_t narrow = choice.weight;
    weights[slot] =
        p.wide_weights ? __uint_as_float(choice.weight) : static_cast<float>(reinterpret_cast<const T&>(narrow));
    has_expert[slot] = expert != kNoExpert;
    if (expert != kNoExpert) atomicOr(&masks[expert * warps + warp], 1u << lane());
    __syncthreads();

    unsigned earlier = 0, count = 0;
#pragma unroll 1
    for (unsigned other = 0; other < warps && expert != kNoExpert; ++other) {
      const unsigned same = masks[expert * warps + other], before = other < warp    ? ~0u
                                                                    : other == warp ? lanes_before
                                                                                    : 0;
      earlier += __popc(same & before);
#pragma unroll 1
      for (unsigned later = same & ~before; later && count < kGroupSize; later &= later - 1) {
        members[slot][count++] = other * 32 + __ffs(later) - 1;
      }
    }
    const bool starts_group = count && earlier % kGroupSize == 0;
    const unsigned starts = __ballot_sync(~0u, starts_group);
    unsigned index = __popc(starts & lanes_before);
    if (warps > 1) {
      if (lane() == 0) groups_of_warp[warp] = __popc(starts);
      __syncthreads();
      index += __reduce_add_sync(~0u, lane() < warp ? groups_of_warp[lane()] : 0);
    }
    if (starts_group) groups[index] = Group::of(expert, slot, count);
    return __syncthreads_count(starts_group);
  }
};

}  // namespace kernelgate::experts::persistent
