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

#include "fp4/strips/product.cuh"
#include "fp8/instructions_sm90.cuh"

namespace kernelgate::fp4::strips {

template <class Weights>
class Block {
  using T = typename Weights::Element;
  static constexpr unsigned kRows = Weights::kRows, kTokenTiles = Weights::kTokenTiles;
  static constexpr unsigned kColumns = Shape{kRows}.columns(), kFragments = Shape{kRows, kTokenTiles}.fragments();

 public:
  __device__ Block(const fp8::Problem& p, const Layout& layout, float4* sums) : p_(p), l_(layout), sums_(sums) {}

  // The last kernel may still be writing the weights, so until it ends they can only be asked into L2. Asking for more
  // than the first tiles delays those.
  __device__ void prefetch() const {
    if (warp_ == 0) fp8::prefetch_inputs(p_, blockIdx.x);
    const unsigned width = blockDim.y * kColumns, start = rank_ * width;
    Weights::prefetch(l_, first_row(0), start, min(k_ - start, width), warp_);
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
    const auto place_of = [&](unsigned row, unsigned column) { return Weights::place(l_, row, start_of(column)); };
    const unsigned slot = (threadIdx.x / 4 << token_shift_) + threadIdx.x % 4;
    const uint32_t first_sums = __cvta_generic_to_shared(sums_ + in_sums(warp_ * kFragments) + slot);
    const bool has_sums = threadIdx.x % 4 >> token_shift_ == 0;
    const uint16_t* inputs = static_cast<const uint16_t*>(p_.x) + size_t{first_token_} * k_;
    unsigned column = team_ < tiles_ ? (rank_ * blockDim.y + split_) * kColumns : k_;
    const unsigned first_place = place_of(first_row(team_), column);

    typename Weights::Inputs x;
    Weights weights[2];
    fp8::wait_for_previous_kernel();
    if (column < k_) weights[0].load(l_, first_place);
#pragma unroll 1
    for (bool adds = false; column < k_; column += l_.columns_apart, adds = has_sums) {
      x.load(inputs, tokens_, k_, start_of(column), column);
      unsigned tile = team_, place = place_of(first_row(team_), column), last = place_of(p_.n - kRows, column);
      unsigned next_strip = place_of(first_row(team_), column + l_.columns_apart);
      unsigned has_next_strip = column + l_.columns_apart < k_, writes = has_sums, address = first_sums;
      asm volatile("" : "+r"(last), "+r"(next_strip), "+r"(has_next_strip), "+r"(writes), "+r"(address));

      const auto take_tile = [&](Weights& own, Weights& next) {
        float4* kept = static_cast<float4*>(__cvta_shared_to_generic(address));
        alignas(float4) typename Weights::Sums sums = {};
#pragma unroll
        for (unsigned i = 0; i < kFragments && adds; ++i) reinterpret_cast<float4&>(sums[i]) = kept[in_sums(i)];
        multiply_tile(sums, own, l_, x, [&] {
          tile += blockDim.z;
          place = tile < tiles_ ? min(place + l_.places_apart, last) : next_strip;
          if (tile < tiles_ || has_next_strip) next.load(l_, place);
        });
#pragma unroll
        for (unsigned i = 0; i < kFragments && writes; ++i) kept[in_sums(i)] = reinterpret_cast<float4&>(sums[i]);
        address += l_.sum_bytes_apart;
      };
#pragma unroll 1
      do {
        take_tile(weights[0], weights[1]);
        if (tile >= tiles_) {
          weights[0] = weights[1];
          weights[0].settle();  // or the compiler would copy it ahead of time, in every turn
          break;
        }
        take_tile(weights[1], weights[0]);
      } while (tile < tiles_);
    }
  }

  __device__ void add_and_write() const {
    if (l_.paired) sm90::wait_for_cluster();
    if (token_shift_ < 2) add_and_write<4>();
    else add_and_write<1>();
  }

 private:
  // A thread adds up one float4 of a fragment. With few tokens there are few of those, so four lanes, 8 apart, share
  // one, and each then writes one of its numbers. The order of the sums is the same. What can be worked out or loaded
  // before the other warps finish is.
  template <unsigned Lanes>
  __device__ void add_and_write() const {
    constexpr unsigned kNumbers = 4 / Lanes, kAtOnce = 32 / Lanes;
    const float factor = Weights::global_scale(l_) * (Weights::kFormat == Format::kNvfp4 ? kRestOfE4m3Scale : 1.0f);
    const unsigned part = Lanes > 1 ? threadIdx.x / kAtOnce : 0;
#pragma unroll 1
    for (unsigned turn = warp_;; turn += blockDim.y * blockDim.z) {
      const unsigned slot = turn * kAtOnce + threadIdx.x % kAtOnce & in_sums(1) - 1;
      const unsigned fragment = turn * kAtOnce / kGroupRows >> token_shift_;
      const unsigned tile = fragment / kFragments, own = fragment % kFragments;
      const unsigned row = first_row(tile) + (own / kTokenTiles * 2 + part / 2) * kGroupRows + (slot >> token_shift_);
      const unsigned token = own % kTokenTiles * kTileTokens + (slot & (1 << token_shift_) - 1) * 2 + part % 2;
      const unsigned true_row = tile < tiles_ ? Weights::true_row(row) : p_.n;
      const fp8::Finisher<T> finish[] = {{p_, true_row}, {p_, Lanes > 1 ? ~0u : true_row + kGroupRows}};
      T* y = static_cast<T*>(p_.y) + (size_t{first_token_ + token} * p_.n + true_row);
      const float4* from = sums_ + in_sums((tile * blockDim.y + part) * kFragments + own) + slot;
      unsigned written = 0;  // a bit for each number
#pragma unroll
      for (unsigned i = 0; i < kNumbers; ++i) {
        written |= (token + i % 2 < tokens_ && row + i / 2 * kGroupRows >= (first_tile_ + tile) * kRows) << i;
      }
      if (turn == warp_) __syncthreads();
      if (tile >= tiles_) return;

      float parts[kNumbers][4] = {}, totals[kNumbers];
#pragma unroll
      for (unsigned split = 0; split < kWarps; split += Lanes) {
        const float4 sums = part + split < blockDim.y ? from[in_sums(split * kFragments)] : float4{};
        float (&to)[4] = parts[split % kNumbers];
        to[0] += sums.x, to[1] += sums.y, to[2] += sums.z, to[3] += sums.w;
      }
#pragma unroll
      for (unsigned i = 0; i < kNumbers; ++i) {
        if constexpr (Lanes == 1) totals[i] = (parts[0][i] + parts[1][i]) + (parts[2][i] + parts[3][i]);
        else totals[i] = trade(trade(parts[0][0], parts[0][1], 8), trade(parts[0][2], parts[0][3], 8), 16);
      }
      if (l_.paired) {
        const uint32_t inbox = arrival().address + sizeof(float4) + (turn * 32 + threadIdx.x) * sizeof(totals);
        if (rank_) {
          if constexpr (Lanes == 1) sm90::send(0, inbox, {totals[0], totals[1], totals[2], totals[3]}, arrival());
          else sm90::send(0, inbox, totals[0], arrival());
          continue;
        }
        arrival().wait(0);
#pragma unroll
        for (unsigned i = 0; i < kNumbers; ++i) totals[i] += sm90::shared_at<float>(inbox + i * sizeof(float));
      }
#pragma unroll
      for (unsigned i = 0; i < kNumbers; ++i) {
        if (written >> i & 1) y[i % 2 * p_.n + i / 2 * kGroupRows] = finish[i / 2](totals[i], factor);
      }
    }
  }

  // Of two lanes so far apart, the first gets the sum of their `first`s, and the other that of their `second`s.
  static __device__ float trade(float first, float second, unsigned apart) {
    const bool is_second = threadIdx.x & apart;
    return (is_second ? second : first) + __shfl_xor_sync(~0u, is_second ? first : second, apart);
  }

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
  const unsigned k_ = p_.k, token_shift_ = kTokenTiles > 1 ? 2 : l_.token_shift;
  const unsigned rank_ = blockIdx.x & l_.paired, first_tile_ = (blockIdx.x >> l_.paired) * l_.tiles;
  const unsigned tiles_ = min(l_.tiles, l_.all_tiles - first_tile_);
  const unsigned first_token_ = blockIdx.y * l_.tokens, tokens_ = min(l_.tokens, p_.m - first_token_);
  const unsigned split_ = fp8::uniform(threadIdx.y), team_ = fp8::uniform(threadIdx.z);
  const unsigned warp_ = team_ * blockDim.y + split_;
};

template <class Weights>
__global__ void __launch_bounds__(kWarps * 32, 1)
    linear(const __grid_constant__ fp8::Problem p, const __grid_constant__ Layout layout) {
  extern __shared__ float4 warp_sums[];
  const Block<Weights> block(p, layout, warp_sums);
  fp8::let_next_kernel_start();
  block.prefetch();
  if (layout.paired) block.open_inbox();
  block.multiply();
  block.add_and_write();
}

}  // namespace kernelgate::fp4::strips
