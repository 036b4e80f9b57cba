// One warp's work: its steps, and what becomes of their sums.
#pragma once

#include "experts/activation.cuh"
#include "experts/persistent/reading.cuh"

namespace kernelgate::experts::persistent {

constexpr unsigned kUpSumsBytes = 2 * kWarps * 32 * sizeof(float4);  // each warp's, of two tasks

// Shared memory beside the stages: first for the masks, and then for up's sums and all the block's sums of down.
inline size_t scratch_bytes(const Problem& p, const Projection& down) {
  const size_t of_down = size_t{p.slots()} * down.splits.value * down.tasks.value * fp8::kGroupRows * sizeof(float2);
  return std::max(ceil_div(GroupTable::mask_words(p), 4) * sizeof(uint4), kUpSumsBytes + of_down);
}

template <class Reader>
class Warp {
  using T = typename Reader::Element;

  // Of a lane's row in each half.
  struct Factors {
    float scales[2] = {1.0f, 1.0f}, biases[2] = {-0.0f, -0.0f};

    __device__ float applied_to(float sum, unsigned half, bool adds_bias = true) const {
      return __fmaf_rn(__fmul_rn(sum, scales[half]), Reader::kFactorOnSums, adds_bias ? biases[half] : -0.0f);
    }
  };

 public:
  __device__ Warp(const Problem& p, const Schedule& s, const GroupTable& table, const Splits& splits,
                  const Stages<Reader>& stages, uint32_t scratch)
      : p_(p), s_(s), table_(table), splits_(splits), stages_(stages), scratch_(scratch) {
    sm90::settle(scratch_);
  }

  // `is_begun` if the first step's copy is on its way.
  __device__ void start(bool is_begun) {
    step_ = next_split();
    if (!step_.is_down()) reader_.start(s_.projections[0], step_);
    if (!is_begun) stages_.begin(0, s_, step_);
  }

  // One of up's phases or, after those, of down's. There `wait` is called first, unless the warp has nothing to do.
  template <bool Down, class Callback>
  __device__ void run(unsigned phase, Callback wait) {
    if (step_.phase != phase) return;
    const Projection& own = s_.projections[Down];
    if (Down) wait(), reader_.start(own, step_);
#pragma unroll 1
    do {
      const bool ends_task = step_.ends_task(own);
      Turn next = step_;
      if (ends_task) next = next_split();
      else next.index += own.splits.value;
      const Stage stage = stages_.wait(turn_);
      stages_.begin(++turn_, s_, next);
      const bool has_inputs = next.phase == phase || !next.is_down();
      reader_.multiply(own, step_, {next, has_inputs ? next.start : kNoToken}, stage);
      if (ends_task) {
        Sums sums;
        reader_.take_sums(sums, step_.group);
        if (Down) keep(sums, stage);
        else activate_and_store(sums, stage);
      }
      step_ = next;
    } while (step_.phase == phase);
  }

  // After the block's last task: each token's slots are weighted, and added in a fixed order.
  __device__ void store_outputs(unsigned warp) const {
    const Projection& down = s_.projections[1];
    const unsigned terms = p_.top_k * down.splits.value, r = lane() % 8;
#pragma unroll 1
    for (unsigned index = warp; index < p_.tokens * down.tasks.value; index += kWarps) {
      const unsigned token = down.tasks.into(index), number = index - token * down.tasks.value;
      const unsigned first_half = blockIdx.x * down.block_halves + 2 * number;
      if (first_half >= down.end_of_halves()) continue;
      float2 total{};
#pragma unroll 2
      for (unsigned term = token * terms + lane() / 8; term < (token + 1) * terms; term += 4) {
        const unsigned slot = down.splits.into(term);
        if (!table_.has_expert[slot]) continue;
        const float2 sums = (&down_sums(0, term, number))[r];
        total.x += sums.x * table_.weights[slot], total.y += sums.y * table_.weights[slot];
      }
#pragma unroll
      for (unsigned apart = 8; apart < 32; apart *= 2) {
        total.x += __shfl_xor_sync(~0u, total.x, apart), total.y += __shfl_xor_sync(~0u, total.y, apart);
      }
      if (const unsigned half = lane() / 8; half < 2 && first_half + half < down.end_of_halves()) {
        const unsigned row = Reader::row(down, Step::of(down, {}, kPhases, number, 0), half, r);
        static_cast<T*>(p_.y)[token * down.w.n + row] = static_cast<T>(half ? total.y : total.x);
      }
    }
  }

 private:
  __device__ Turn next_split() {
    const Step step = splits_.next(table_);
    const Projection& own = s_.projections[step.is_down()];
    const unsigned member = Reader::member(step.group), slot = table_.members[step.group.first_slot()][member];
    const unsigned start = own.slots_of_input.into(slot) * own.w.k;
    return {step, member < step.group.count() ? start : kNoToken};
  }

  __device__ float2& down_sums(unsigned slot, unsigned split, unsigned task) const {
    const Projection& down = s_.projections[1];
    const unsigned first = ((slot * down.splits.value + split) * down.tasks.value + task) * fp8::kGroupRows;
    return shared_at<float2>(scratch_ + kUpSumsBytes + first * sizeof(float2));
  }

  __device__ Factors factors_of(const Projection& own, Stage stage) const {
    Factors factors;
#pragma unroll
    for (unsigned half = 0; half < 2 && own.has_factors; ++half) {
      const uint32_t at = stage.factors + (half * fp8::kGroupRows + lane() / 4) * 4;
      if (own.w.per_row) factors.scales[half] = __fmul_rn(shared_at<float>(at), own.w.tiles.global_factor);
      if (own.w.bias) {
        factors.biases[half] = shared_at<T>(at + kFactorBytes / 2 + Reader::row(own, step_, half, lane() / 4) % 2 * 2);
      }
    }
    return factors;
  }

  // A team's warps take turns to add their sums up, while the others go on.
  __device__ void activate_and_store(Sums& sums, Stage stage) {
    const Projection& up = s_.projections[0];
    const unsigned splits = up.splits.value, split = step_.split;
    const unsigned member = lane() % 4 * 2, count = step_.group.count();
    constexpr unsigned kWarpBytes = 32 * sizeof(float4);
    const uint32_t own = scratch_ + up_tasks_ % 2 * kWarps * kWarpBytes + threadIdx.x * sizeof(float4);
    const bool adds = up_tasks_ - up.splits.into(up_tasks_) * splits == split;
    ++up_tasks_;
    if (splits > 1) {
      if (member < count) sm90::store_shared(own, {sums[0], sums[1], sums[2], sums[3]});
      asm volatile("bar.sync %0, %1;" ::"r"(1 + splits_.team()), "r"(splits * 32) : "memory");
    }
    if (!adds || member >= count) return;
    if (splits > 1) {
      sums[0] = sums[1] = sums[2] = sums[3] = 0;
#pragma unroll 1
      for (unsigned other = 0; other < splits; ++other) {
        const float4 more = sm90::load_shared(own + (other - split) * kWarpBytes, true);
        sums[0] += more.x, sums[1] += more.y, sums[2] += more.z, sums[3] += more.w;
      }
    }
    const Factors factors = factors_of(up, stage);
    T* to = static_cast<T*>(p_.hidden) + (Reader::row(up, step_, 0, lane() / 4) >> (up.rows_apart - 1));
#pragma unroll 1
    for (unsigned token = 0; token < min(2, count - member); ++token, sums[0] = sums[1], sums[2] = sums[3]) {
      const float gate = factors.applied_to(sums[0], 0), other = factors.applied_to(sums[2], 1);
      to[table_.members[step_.group.first_slot()][member + token] * p_.down.k] =
          static_cast<T>(activate(p_, gate, other));
    }
  }

  __device__ void keep(const Sums& sums, Stage stage) const {
    const Projection& down = s_.projections[1];
    const unsigned split = step_.split;
    const Factors factors = factors_of(down, stage);
#pragma unroll
    for (unsigned token = 0; token < 2; ++token) {
      const unsigned member = lane() % 4 * 2 + token;
      if (member >= step_.group.count()) continue;
      (&down_sums(table_.members[step_.group.first_slot()][member], split, step_.task))[lane() / 4] = {
          factors.applied_to(sums[token], 0, split == 0),
          factors.applied_to(sums[token + 2], 1, split == 0)};
    }
  }

  const Problem& p_;
  const Schedule& s_;
  const GroupTable& table_;
  Splits splits_;
  const Stages<Reader>& stages_;
  uint32_t scratch_;
  Reader reader_;
  Turn step_;
  unsigned turn_ = 0, up_tasks_ = 0;
};

}  // namespace kernelgate::experts::persistent
