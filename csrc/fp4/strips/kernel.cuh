// A dense layer with one block on each SM, from sm_90 on. Decoding sets the pace, so a warp does little else: it keeps
// the inputs of a *strip* of columns in registers, and goes down the block's rows a tile at a time. fp4/linear.cuh
// loads and reorders the inputs for every tile.
//
// A block is 32 lanes by the warps of a *team*, which take turns at the strips, by the teams, which take turns at the
// tiles. Each warp keeps its sums in shared memory, and at the end they are added in a fixed order. A last tile or
// strip that would reach past the weights is moved back, and overlaps the one before.
//
// Where rows are few and long, the inputs would outweigh the weights. Then a *pair* of blocks shares twice the rows,
// and they take turns at the strips too. The second sends its totals to the first.
#pragma once

#include "fp4/strips/operands.cuh"
#include "fp8/instructions_sm90.cuh"

namespace kernelgate::fp4::strips {

constexpr unsigned kWarps = 16;

// Little is left to work out on the GPU, where it would delay the first load.
struct Layout {
  const uint8_t* scales;
  unsigned tokens, tiles, all_tiles;  // the first two of a block
  unsigned token_shift;               // the base-2 logarithm of the pairs of tokens whose sums a fragment keeps
  unsigned paired, inbox;             // 1 or 0, and where totals arrive, in bytes from the start of the sums
  unsigned row_vectors, group_vectors;
  unsigned vectors_apart, sum_bytes_apart, columns_apart;  // from one of a warp's tiles or strips to its next
};

template <Format F, class T, unsigned TokenTiles>
class Block {
  using Weights = Tile<F, T, TokenTiles>;
  static constexpr unsigned kRows = Shape{TokenTiles}.rows(), kColumns = Shape{TokenTiles}.columns();
  static constexpr unsigned kFragments = Shape{TokenTiles}.fragments();

 public:
  __device__ Block(const fp8::Problem& p, const Layout& layout, float4* sums) : p_(p), l_(layout), sums_(sums) {}

  // The last kernel may still be writing the weights, so until it ends they can only be asked into L2. Asking for more
  // than the first tiles delays those.
  __device__ void prefetch() const {
    if (warp_ == 0) fp8::prefetch_inputs(p_, blockIdx.x);
    const unsigned width = blockDim.y * kColumns, start = rank_ * width;
    if (threadIdx.x > 0) return;
    const size_t first = first_row(0) + warp_ * (kRows / kWarps);
#pragma unroll
    for (unsigned row = 0; row < kRows / kWarps; ++row) {
      fp8::prefetch(p_.weight + (first + row) * (k_ / 2) + start / 2, min(k_ - start, width) / 2);
    }
    fp8::prefetch(l_.scales + first * (k_ >> group_shift(F)) + (start >> group_shift(F)));
  }

  __device__ void open_inbox() const {
    if (warp_ == 0 && threadIdx.x == 0) {
      arrival().init(1), arrival().arrive_and_expect(in_sums(tiles_ * kFragments) * sizeof(float4));
      sm90::publish_barriers();
    }
    __syncwarp();
    sm90::arrive_in_cluster();
  }

  __device__ void multiply() const {
    const unsigned lane_vector = threadIdx.x / 4 * l_.row_vectors + threadIdx.x % 4;
    const auto vector_at = [&](unsigned row, unsigned column) {
      return row * l_.row_vectors + lane_vector + start_of(column) / kVectorCodes;
    };
    const unsigned slot = (threadIdx.x / 4 << token_shift_) + threadIdx.x % 4;
    const uint32_t first_sums = __cvta_generic_to_shared(sums_ + in_sums(warp_ * kFragments) + slot);
    const bool has_sums = threadIdx.x % 4 >> token_shift_ == 0;
    const uint16_t* inputs = static_cast<const uint16_t*>(p_.x) + size_t{first_token_} * k_;
    unsigned column = team_ < tiles_ ? (rank_ * blockDim.y + split_) * kColumns : k_;
    const unsigned first_vector = vector_at(first_row(team_), column);

    Inputs<TokenTiles> x;
    Weights weights[2];
    fp8::wait_for_previous_kernel();
    if (column < k_) weights[0].load(p_.weight, l_.scales, first_vector, l_.group_vectors);
#pragma unroll 1
    for (bool adds = false; column < k_; column += l_.columns_apart, adds = has_sums) {
      x.load(inputs, tokens_, k_, start_of(column), column);
      unsigned tile = team_, vector = vector_at(first_row(team_), column), last = vector_at(p_.n - kRows, column);
      unsigned next_strip = vector_at(first_row(team_), column + l_.columns_apart);
      unsigned has_next_strip = column + l_.columns_apart < k_, writes = has_sums, address = first_sums;
      asm volatile("" : "+r"(last), "+r"(next_strip), "+r"(has_next_strip), "+r"(writes), "+r"(address));

      const auto take_tile = [&](Weights& own, Weights& next) {
        float4* kept = static_cast<float4*>(__cvta_shared_to_generic(address));
        alignas(float4) typename Weights::Sums sums = {};
#pragma unroll
        for (unsigned i = 0; i < kFragments && adds; ++i) reinterpret_cast<float4&>(sums[i]) = kept[in_sums(i)];
        own.multiply(sums, x, [&] {
          tile += blockDim.z;
          vector = tile < tiles_ ? min(vector + l_.vectors_apart, last) : next_strip;
          if (tile < tiles_ || has_next_strip) next.load(p_.weight, l_.scales, vector, l_.group_vectors);
        });
#pragma unroll
        for (unsigned i = 0; i < kFragments && writes; ++i) kept[in_sums(i)] = reinterpret_cast<float4&>(sums[i]);
        address += l_.sum_bytes_apart;
      };
#pragma unroll 1
      do {
        take_tile(weights[0], weights[1]);
        if (tile >= tiles_) {
          weights[0].take(weights[1]);
          break;
        }
        take_tile(weights[1], weights[0]);
      } while (tile < tiles_);
    }
  }

  // A thread takes one float4 of a fragment. The first one's scales and biases load while the other warps finish.
  __device__ void add_and_write() const {
    const unsigned first = warp_ * 32 + threadIdx.x;
    if (l_.paired) sm90::wait_for_cluster();
#pragma unroll 1
    for (unsigned index = first;; index += blockDim.y * blockDim.z * 32) {
      const unsigned slot = index & in_sums(1) - 1, fragment = index >> token_shift_ >> 3;
      const unsigned tile = fragment / kFragments, own = fragment % kFragments;
      const unsigned row = first_row(tile) + own / TokenTiles * 2 * kGroupRows + (slot >> token_shift_);
      const unsigned token = own % TokenTiles * kTileTokens + (slot & (1 << token_shift_) - 1) * 2;
      const fp8::Finisher<T> finish[] = {{p_, tile < tiles_ ? row : ~0u}, {p_, tile < tiles_ ? row + kGroupRows : ~0u}};
      if (index == first) __syncthreads();
      if (tile >= tiles_) return;

      const float4* from = sums_ + in_sums(tile * blockDim.y * kFragments + own) + slot;
      float totals[4] = {};
#pragma unroll
      for (unsigned split = 0; split < kWarps; ++split) {
        const float4 sums = split < blockDim.y ? from[in_sums(split * kFragments)] : float4{};
        totals[0] += sums.x, totals[1] += sums.y, totals[2] += sums.z, totals[3] += sums.w;
      }
      if (l_.paired) {
        const uint32_t address = arrival().address + (1 + index) * sizeof(float4);
        if (rank_) {
          sm90::send(0, address, {totals[0], totals[1], totals[2], totals[3]}, arrival());
          continue;
        }
        arrival().wait(0);
        const float4 sent = sm90::shared_at<float4>(address);
        totals[0] += sent.x, totals[1] += sent.y, totals[2] += sent.z, totals[3] += sent.w;
      }
      T* y = static_cast<T*>(p_.y) + (size_t{first_token_ + token} * p_.n + row);
#pragma unroll
      for (unsigned i = 0; i < 4; ++i) {
        if (token + i % 2 >= tokens_ || row + i / 2 * kGroupRows < (first_tile_ + tile) * kRows) continue;
        y[i % 2 * p_.n + i / 2 * kGroupRows] = finish[i / 2](totals[i], Weights::kFactorOnSums);
      }
    }
  }

 private:
  __device__ sm90::Barrier arrival() const {
    return {static_cast<uint32_t>(__cvta_generic_to_shared(sums_)) + l_.inbox};
  }
  __device__ unsigned first_row(unsigned tile) const { return min((first_tile_ + tile) * kRows, p_.n - kRows); }
  __device__ unsigned start_of(unsigned column) const { return min(column, k_ - kColumns); }
  // A fragment has a float4 for each of 8 rows and each pair of tokens.
  __device__ unsigned in_sums(unsigned fragments) const { return fragments * kGroupRows << token_shift_; }

  const fp8::Problem& p_;
  const Layout& l_;
  float4* const sums_;  // [tiles][a team's warps][fragments]
  const unsigned k_ = p_.k, token_shift_ = TokenTiles > 1 ? 2 : l_.token_shift;
  const unsigned rank_ = blockIdx.x & l_.paired, first_tile_ = (blockIdx.x >> l_.paired) * l_.tiles;
  const unsigned tiles_ = min(l_.tiles, l_.all_tiles - first_tile_);
  const unsigned first_token_ = blockIdx.y * l_.tokens, tokens_ = min(l_.tokens, p_.m - first_token_);
  const unsigned split_ = fp8::uniform(threadIdx.y), team_ = fp8::uniform(threadIdx.z);
  const unsigned warp_ = team_ * blockDim.y + split_;
};

template <Format F, class T, unsigned TokenTiles>
__global__ void __launch_bounds__(kWarps * 32, 1)
    linear(const __grid_constant__ fp8::Problem p, const __grid_constant__ Layout layout) {
  extern __shared__ float4 warp_sums[];
  const Block<F, T, TokenTiles> block(p, layout, warp_sums);
  fp8::let_next_kernel_start();
  block.prefetch();
  if (layout.paired) block.open_inbox();
  block.multiply();
  block.add_and_write();
}

}  // namespace kernelgate::fp4::strips
