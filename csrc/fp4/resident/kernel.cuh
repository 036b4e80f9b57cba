// A dense layer with one block on each SM, from sm_90 on. Where x fits in shared memory it is *resident* there, so a
// block reads and reorders it only once. fp4/linear.cuh does both for every few rows.
//
// Decoding sets the pace, so the warps that multiply do little else. One more warp starts the copies of the weights,
// and two add the others' sums up in a fixed order.
#pragma once

#include "fp4/resident/chunk.cuh"

namespace kernelgate::fp4::resident {

template <Format F, class T, unsigned TokenTiles>
class Block {
  using Weights = Chunk<F, T, TokenTiles>;
  static constexpr unsigned kWarps = multiplying_warps(TokenTiles), kOwnChunks = kChunks / kWarps;
  static constexpr unsigned kTokens = TokenTiles * kTileTokens, kFragments = TokenTiles * kRowTiles;

 public:
  __device__ Block(const fp8::Problem& p, const Layout& layout, uint32_t memory)
      : p_(p), layout_(layout), memory_(memory), barriers_{memory + layout.barriers} {}

  __device__ void run() const {
    const unsigned warp = fp8::uniform(threadIdx.x / 32);
    const bool copies = warp == kWarps + kRowTiles && sm90::elect_one();
    if (copies) prepare();
    fp8::prefetch_inputs(p_, blockIdx.x);
    fp8::let_next_kernel_start();
    __syncthreads();
    fp8::wait_for_previous_kernel();
    if (warp < kWarps) multiply(warp);
    else if (warp < kWarps + kRowTiles) add_and_write(warp - kWarps);
    else if (copies) copy_weights();
  }

 private:
  __device__ unsigned first_row() const { return blockIdx.x * kRows; }
  __device__ unsigned next_row(unsigned row) const { return row + gridDim.x * kRows; }
  __device__ unsigned first_token() const { return blockIdx.y * kTokens; }
  __device__ unsigned tokens() const { return min(kTokens, p_.m - first_token()); }

  __device__ float4& fragment(unsigned warp, unsigned number) const {
    return (&sm90::shared_at<float4>(memory_ + layout_.sums))[(warp * kFragments + number) * 32 + threadIdx.x % 32];
  }

  // The last kernel may still be writing the weights, so until it ends they can only be asked into L2.
  __device__ void prepare() const {
    for (unsigned stage = 0; stage < kMostStages; ++stage) {
      barriers_.filled(stage).init(1), barriers_.emptied(stage).init(kWarps);
    }
    barriers_.sums_written().init(kWarps), barriers_.sums_read().init(kRowTiles);
    sm90::publish_barriers();
    sm90::prefetch_box(layout_.scales, {0, first_row(), 0});
#pragma unroll 1
    for (unsigned column = 0; column < min(p_.k, kTurnColumns); column += kBoxColumns) {
      sm90::prefetch_box(layout_.codes, {column / 2, first_row(), 0});
    }
  }

  __device__ void copy_weights() const {
    const uint64_t policy = gridDim.y == 1 ? fp8::kEvictFirst : fp8::kEvictNormal;
    Cursor at;
    for (unsigned row = first_row(); row < p_.n; row = next_row(row)) {
#pragma unroll 1
      for (unsigned column = 0; column < p_.k; column += kTurnColumns, at.advance(layout_.stages)) {
        const unsigned boxes = min(p_.k - column, kTurnColumns) / kBoxColumns;
        const uint32_t stage = memory_ + at.place * stage_bytes(F);
        const sm90::Barrier filled = barriers_.filled(at.place);
        barriers_.emptied(at.place).wait(at.parity ^ 1);  // which a new barrier passes
        filled.arrive_and_expect(boxes * kBoxBytes + scale_bytes(F));
        sm90::copy_box(stage + kCodeBytes, layout_.scales, {column >> group_shift(F), row, 0}, filled, policy);
#pragma unroll 1
        for (unsigned box = 0; box < boxes; ++box) {
          const uint3 first = {column / 2 + box * kLineBytes, row, 0};
          sm90::copy_box(stage + box * kBoxBytes, layout_.codes, first, filled, policy);
        }
      }
    }
  }

  __device__ void multiply(unsigned warp) const {
    const unsigned k = p_.k, turns = ceil_div(k, kTurnColumns), first_chunk = warp * kOwnChunks;
    const bool x_stays = layout_.slots == turns;
    const uint16_t* inputs = static_cast<const uint16_t*>(p_.x) + size_t{first_token()} * k;
    const Inputs<TokenTiles> x(memory_ + layout_.inputs, inputs, tokens(), k, first_chunk);
#pragma unroll 1
    for (unsigned turn = 0; turn < (x_stays ? turns : 1); ++turn) x.begin_copy(turn, turn);
    Places<F> places[kOwnChunks];
#pragma unroll
    for (unsigned chunk = 0; chunk < kOwnChunks; ++chunk) places[chunk] = {memory_, first_chunk + chunk};

    Cursor weights_at, x_at;
    unsigned sums_parity = 1;
#pragma unroll 1
    for (unsigned row = first_row(); row < p_.n; row = next_row(row), sums_parity ^= 1) {
      typename Weights::Sums sums = {};
#pragma unroll 1
      for (unsigned turn = 0; turn < turns; ++turn, weights_at.advance(layout_.stages), x_at.advance(layout_.slots)) {
        const bool has_columns = turn * kTurnColumns + first_chunk * kChunkColumns < k, is_last = turn + 1 == turns;
        if (has_columns && (!x_stays || row == first_row())) x.end_copy(x_at.place);
        Weights weights[kOwnChunks];
        barriers_.filled(weights_at.place).wait(weights_at.parity);
#pragma unroll
        for (unsigned chunk = 0; chunk < kOwnChunks; ++chunk) {
          weights[chunk].load(places[chunk], weights_at.place * stage_bytes(F));
        }
        sm90::finish_reading();  // it may wait for copies of x too, so the next ones start after it
        arrive_as_warp(barriers_.emptied(weights_at.place));
        if (!x_stays && (!is_last || next_row(row) < p_.n)) x.begin_copy(x_at.place ^ 1, is_last ? 0 : turn + 1);
#pragma unroll
        for (unsigned chunk = 0; chunk < kOwnChunks && has_columns; ++chunk) {
          const auto read = [&](unsigned tile, unsigned word) { return x.of_word(x_at.place, chunk, tile, word); };
          weights[chunk].multiply(sums, read, p_.n - row);
        }
      }
      barriers_.sums_read().wait(sums_parity);
#pragma unroll
      for (unsigned i = 0; i < kFragments; ++i) fragment(warp, i) = {sums[i][0], sums[i][1], sums[i][2], sums[i][3]};
      arrive_as_warp(barriers_.sums_written());
    }
  }

  __device__ void add_and_write(unsigned row_tile) const {
    unsigned parity = 0;
#pragma unroll 1
    for (unsigned band = first_row(); band < p_.n; band = next_row(band), parity ^= 1) {
      const unsigned row = band + row_tile * 2 * kGroupRows + row_of_lane();
      const fp8::Finisher<T> finish[] = {{p_, row}, {p_, row + kGroupRows}};
      float totals[TokenTiles][4] = {};
      barriers_.sums_written().wait(parity);
#pragma unroll
      for (unsigned i = 0; i < kWarps * TokenTiles; ++i) {
        const float4 sums = fragment(i / TokenTiles, i % TokenTiles * kRowTiles + row_tile);
        float* total = totals[i % TokenTiles];
        total[0] += sums.x, total[1] += sums.y, total[2] += sums.z, total[3] += sums.w;
      }
      arrive_as_warp(barriers_.sums_read());
#pragma unroll
      for (unsigned i = 0; i < TokenTiles * 4; ++i) {
        const unsigned token = i / 4 * kTileTokens + threadIdx.x % 4 * 2 + i % 2, own = row + i / 2 % 2 * kGroupRows;
        if (token >= tokens() || own >= p_.n) continue;
        const T result = finish[i / 2 % 2](totals[i / 4][i % 4], 1.0f);
        static_cast<T*>(p_.y)[size_t{first_token() + token} * p_.n + own] = result;
      }
    }
  }

  const fp8::Problem& p_;
  const Layout& layout_;
  const uint32_t memory_;
  const Barriers barriers_;
};

template <Format F, class T, unsigned TokenTiles>
__global__ void __launch_bounds__(all_warps(TokenTiles) * 32, 1)
    linear(const __grid_constant__ fp8::Problem p, const __grid_constant__ Layout layout) {
  extern __shared__ __align__(1024) uint4 stages_and_more[];
  Block<F, T, TokenTiles>(p, layout, __cvta_generic_to_shared(stages_and_more)).run();
}

}  // namespace kernelgate::fp4::resident
