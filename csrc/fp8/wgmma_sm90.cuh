// The FP8 kernel for batches on Hopper. The copy engine brings 128 columns of the weights and of x at a time into
// shared memory. Each warpgroup decodes 64 rows into registers, and wgmma multiplies them by all the block's tokens.
// The blocks of a cluster split the columns, send one another their sums, and add them in a fixed order.
#pragma once

#include <cudaTypedefs.h>

#include "cuda_launch.h"
#include "fp8/decode.cuh"
#include "fp8/instructions_sm90.cuh"

namespace kernelgate::fp8 {

constexpr int kMaxStages = 16;
constexpr int kMaxSplits = 8;
constexpr int kLineBytes = 128;
constexpr int kMaxSharedBytes = 227 * 1024;

template <int Tokens, int Warps>
struct WgmmaTile {
  static constexpr unsigned kRows = Warps * 16;
  static constexpr unsigned kWeightBytes = kRows * kLineBytes;
  static constexpr unsigned kHalfBytes = Tokens * kLineBytes;  // x's 128 columns are two lines
  static constexpr unsigned kStageBytes = kWeightBytes + 2 * kHalfBytes;
  // A *piece* is one warp's sums for 8 tokens. Once the stages are idle, they hold the pieces that a block receives.
  static constexpr unsigned kPieceBytes = 32 * sizeof(float4);
  static constexpr unsigned kReceivedBytes = (Warps * Tokens / kTileTokens + kMaxSplits) * kPieceBytes;
  static constexpr unsigned kBarrierBytes = (2 * kMaxStages + 1) * sizeof(uint64_t);
  static constexpr unsigned kBlocksPerSm = (Tokens <= 64 ? 16 : Tokens <= 96 ? 12 : 8) / Warps;
};

// A lane's two rows of the MMA are neighbours in the weights, so that it can store both outputs at once. The upper
// half of the warp takes the odd one first, which keeps the warp's reads in different banks.
struct RowPair {
  unsigned even;
  bool odd_first;

  __device__ RowPair(unsigned warp, unsigned lane) : even(warp * 16 + lane / 4 * 2), odd_first(lane >= 16) {}
};

template <class T>
struct PieceWriter {
  const Problem& p;
  unsigned row;
  bool odd_first;
  Finisher<T> finish_even, finish_odd;

  __device__ PieceWriter(const Problem& p, unsigned first_row, RowPair rows)
      : p(p), row(first_row + rows.even), odd_first(rows.odd_first), finish_even(p, row), finish_odd(p, row + 1) {}

  __device__ void write(unsigned token, float first, float second) const {
    if (token >= p.m || row >= p.n) return;
    T* y = static_cast<T*>(p.y) + (static_cast<size_t>(token) * p.n + row);
    alignas(4) const T pair[2] = {finish_even(odd_first ? second : first), finish_odd(odd_first ? first : second)};
    if (row + 1 < p.n && reinterpret_cast<uintptr_t>(y) % 4 == 0) {
      *reinterpret_cast<uint32_t*>(y) = reinterpret_cast<const uint32_t&>(pair);
    } else {
      y[0] = pair[0];
      if (row + 1 < p.n) y[1] = pair[1];
    }
  }

  __device__ void operator()(unsigned token, float4 sums) const {
    write(token, sums.x, sums.z);
    write(token + 1, sums.y, sums.w);
  }
};

// Where a lane's codes lie in a stage. The copy engine swaps the 16-byte parts of a line by its index among eight, so
// every move from one place to another flips some bits of the offset.
struct LaneCodes {
  uint32_t first, to_other_row, to_second_chunk;

  __device__ LaneCodes(bool in_place, unsigned row) {
    if (in_place) {
      first = row * kLineBytes + row % 8 * 16, to_other_row = kLineBytes + 16, to_second_chunk = 64;
    } else {  // a line holds two rows of a chunk
      const unsigned line = row % 8 / 2;
      first = (row - row % 8 + line) * kLineBytes + row % 2 * 64 + line * 16, to_other_row = 64,
      to_second_chunk = 4 * kLineBytes + 64;
    }
  }
  __device__ uint32_t offset(uint32_t stage, int row, int step) const {
    return (stage + first) ^ (row * to_other_row ^ step / 4 * to_second_chunk) ^ step % 4 * 16;
  }
};

// The product of one stage, without its scale. wgmma wants columns 2t, 2t + 1, 2t + 8 and 2t + 9 of each 16 in lane t
// of a row's four. So all four lanes read the same 16 codes, and each decodes its own.
template <class T, int Tokens, int Warps>
__device__ __forceinline__ void multiply_stage(float (&product)[Tokens / 2], const uint8_t* shared,
                                               LaneCodes lane_codes, uint32_t stage_offset, uint32_t x_address,
                                               unsigned lane) {
  using Tile = WgmmaTile<Tokens, Warps>;
  constexpr int kSteps = kScaleBlock / kVectorColumns, kTogether = 2;
  uint32_t a[kSteps][4];
  const auto decode = [&](int first) {
#pragma unroll
    for (int step = first; step < first + kTogether; ++step) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const uint4 codes = *reinterpret_cast<const uint4*>(shared + lane_codes.offset(stage_offset, i, step));
        a[step][i] = decode_pair<T>(codes.x, codes.y, lane % 4);
        a[step][i + 2] = decode_pair<T>(codes.z, codes.w, lane % 4);
      }
    }
  };
#pragma unroll
  for (int first = 0; first < kSteps; first += kTogether) {
    decode(first);
#pragma unroll
    for (int step = first; step < first + kTogether; ++step) {
#pragma unroll
      for (uint32_t& pair : a[step]) asm volatile("" : "+r"(pair));  // decoded before the fence
    }
    sm90::before_wgmma();
#pragma unroll
    for (int step = first; step < first + kTogether; ++step) {
      const uint64_t b = sm90::matrix_at(x_address, step / 4 * Tile::kHalfBytes + step % 4 * 32);
      step ? sm90::wgmma<T, Tokens, true>(product, a[step], b) : sm90::wgmma<T, Tokens, false>(product, a[step], b);
    }
  }
  sm90::after_wgmma();
}

template <class T, int Tokens, int Warps>
__global__ void __launch_bounds__(Warps * 32, WgmmaTile<Tokens, Warps>::kBlocksPerSm)
    wgmma_linear(const __grid_constant__ CUtensorMap weight_map, const __grid_constant__ CUtensorMap x_map,
                 const __grid_constant__ Problem p, const unsigned stages, const unsigned barriers_offset) {
  using Tile = WgmmaTile<Tokens, Warps>;
  extern __shared__ __align__(1024) uint8_t shared[];
  const uint32_t base = __cvta_generic_to_shared(shared), barriers = base + barriers_offset;
  const auto filled = [&](unsigned stage) { return sm90::Barrier{barriers + 8 * stage}; };
  const auto emptied = [&](unsigned stage) { return filled(kMaxStages + stage); };
  const sm90::Barrier received = filled(2 * kMaxStages);

  const unsigned lane = threadIdx.x % 32, warp = uniform(threadIdx.x / 32);
  const unsigned split = blockIdx.x, splits = gridDim.x, first_token = blockIdx.y * Tokens,
                 first_row = blockIdx.z * Tile::kRows;
  const unsigned blocks = ceil_div(p.k, kScaleBlock), begin = uniform(blocks * split / splits),
                 end = uniform(blocks * (split + 1) / splits);
  const unsigned ahead = min(stages, end - begin);

  const auto weight_box = [&](unsigned block) {
    return p.in_place ? uint3{block * kScaleBlock, first_row, 0} : uint3{0, block * kGroupRows, first_row / kGroupRows};
  };
  const auto copy_weights = [&](unsigned block, unsigned stage) {
    filled(stage).arrive_and_expect(Tile::kStageBytes);
    sm90::copy_box(base + stage * Tile::kStageBytes, weight_map, weight_box(block), filled(stage));
  };
  const auto copy_x = [&](unsigned block, unsigned stage) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      sm90::copy_box(base + stage * Tile::kStageBytes + Tile::kWeightBytes + half * Tile::kHalfBytes, x_map,
                     {block * kScaleBlock + half * kChunkColumns, first_token, 0}, filled(stage));
    }
  };
  // Each lane holds one of the next 32 scales.
  const float* scales = p.block_scales + min(first_row + warp * 16, p.n - 1) / kScaleBlock * blocks;
  const auto load_scales = [&](unsigned block) {
    return p.block_scales && block + lane < end ? load_scale(scales + block + lane) : 1.0f;
  };

  if (warp == 0 && sm90::elect_one()) {
    sm90::prefetch_map(weight_map);
    sm90::prefetch_map(x_map);
    for (unsigned stage = 0; stage < ahead; ++stage) filled(stage).init(1), emptied(stage).init(Warps);
    received.init(1);
    sm90::publish_barriers();
    for (unsigned stage = 0; stage < ahead; ++stage) {
      p.in_place ? sm90::prefetch_box(weight_map, weight_box(begin + stage)) : copy_weights(begin + stage, stage);
    }
  }
  float lane_scale = p.in_place ? 0.0f : load_scales(begin);
  __syncthreads();
  wait_for_previous_kernel();
  if (warp == 0 && sm90::elect_one()) {
    for (unsigned stage = 0; stage < ahead; ++stage) {
      if (p.in_place) copy_weights(begin + stage, stage);
      copy_x(begin + stage, stage);
    }
  }
  if (p.in_place) lane_scale = load_scales(begin);

  const RowPair rows(warp, lane);
  const LaneCodes lane_codes(p.in_place, rows.even + rows.odd_first);
  float sums[Tokens / 2] = {}, product[Tokens / 2];
  for (unsigned block = begin, stage = 0, parity = 0; block < end; ++block) {
    // Any sooner, and the next kernel's loads would compete with this one's.
    if (block + ahead == end) let_next_kernel_start();
    const uint32_t offset = uniform(stage * Tile::kStageBytes);
    filled(stage).wait(parity);
    multiply_stage<T, Tokens, Warps>(product, shared, lane_codes, offset, base + offset + Tile::kWeightBytes, lane);
    const float scale = __shfl_sync(~0u, lane_scale, block - begin);
    if ((block - begin) % 32 == 31) lane_scale = load_scales(block + 1);
    __syncwarp();
    sm90::wait_for_wgmma(product);
    if (lane == 0) emptied(stage).arrive();
#pragma unroll
    for (int i = 0; i < Tokens / 2; ++i) sums[i] = add_scaled<true>(sums[i], product[i], scale);
    if (warp == 0 && block + stages < end && sm90::elect_one()) {
      emptied(stage).wait(parity);
      copy_weights(block + stages, stage);
      copy_x(block + stages, stage);
    }
    __syncwarp();
    if (++stage == stages) stage = 0, parity ^= 1;
  }

  const unsigned token_tiles = ceil_div(min(Tokens, p.m - first_token), kTileTokens),
                 lane_token = first_token + lane % 4 * 2;
  const auto piece = [&](int tile) {
    return float4{sums[4 * tile], sums[4 * tile + 1], sums[4 * tile + 2], sums[4 * tile + 3]};
  };
  if (splits == 1) {
    const PieceWriter<T> write(p, first_row, rows);
#pragma unroll
    for (int tile = 0; tile < Tokens / kTileTokens; ++tile) write(lane_token + tile * kTileTokens, piece(tile));
    return;
  }

  // Piece i belongs to block i % splits, which keeps the copy from block s in slot i / splits * splits + s.
  const unsigned own_pieces = (token_tiles * Warps + splits - 1 - split) / splits, reciprocal = 65536 / splits + 1;
  if (threadIdx.x == 0) received.arrive_and_expect(own_pieces * splits * Tile::kPieceBytes);
  __syncwarp();
  sm90::meet_cluster();
#pragma unroll
  for (int tile = 0; tile < Tokens / kTileTokens; ++tile) {
    const unsigned index = tile * Warps + warp, slots = (index * reciprocal >> 16) * splits;
    if (tile < token_tiles)
      sm90::send(index - slots, base + (slots + split) * Tile::kPieceBytes + lane * 16, piece(tile), received);
  }
  received.wait(0);
  for (unsigned own = warp; own < own_pieces; own += Warps) {
    const unsigned index = own * splits + split;
    const PieceWriter<T> write(p, first_row, RowPair(index % Warps, lane));
    const float4* copies = reinterpret_cast<const float4*>(shared + own * splits * Tile::kPieceBytes) + lane;
    float4 total = copies[0];
#pragma unroll
    for (unsigned other = 1; other < kMaxSplits; ++other) {
      if (other >= splits) break;
      const float4 more = copies[other * 32];
      total = {total.x + more.x, total.y + more.y, total.z + more.z, total.w + more.w};
    }
    write(lane_token + index / Warps * kTileTokens, total);
  }
}

// Describes a tensor to the copy engine, innermost dimension first. A box is one line wide, and `lines` in the others.
inline CUtensorMap tensor_map(const void* address, uint32_t element_bytes, const uint64_t (&shape)[3],
                              const uint64_t (&byte_strides)[2], const uint32_t (&lines)[2]) {
  static const auto encode = [] {
    void* function;
    check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault));
    return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
  }();
  const uint32_t box[] = {kLineBytes / element_bytes, lines[0], lines[1]}, steps[] = {1, 1, 1};
  CUtensorMap map;
  const CUresult status =
      encode(&map, element_bytes == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_UINT16, 3,
             const_cast<void*>(address), shape, byte_strides, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
             CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS)
    throw std::runtime_error("CUDA error " + std::to_string(status) + " in cuTensorMapEncodeTiled");
  return map;
}

template <class T, int Tokens, int Warps>
void launch_wgmma(Problem p, Plan plan, Queue queue) {
  using Tile = WgmmaTile<Tokens, Warps>;
  const OnDevice on_device(queue.device);
  const auto kernel = reinterpret_cast<const void*>(wgmma_linear<T, Tokens, Warps>);
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kMaxSharedBytes));
  const uint64_t m = p.m, n = p.n, k = p.k, stride = p.stride;
  CUtensorMap weight_map =
      p.in_place ? tensor_map(p.weight, 1, {k, n, 1}, {stride, n * stride}, {Tile::kRows, 1})
                 : tensor_map(p.weight, 1, {kLineBytes, stride * kGroupRows / kLineBytes, ceil_div(n, kGroupRows)},
                              {kLineBytes, stride * kGroupRows}, {kGroupRows, Tile::kRows / kGroupRows});
  CUtensorMap x_map = tensor_map(p.x, sizeof(T), {k, m, 1}, {k * sizeof(T), m * k * sizeof(T)}, {Tokens, 1});
  unsigned barriers_offset = std::max(plan.stages * Tile::kStageBytes, plan.splits > 1 ? Tile::kReceivedBytes : 0);
  const dim3 grid(plan.splits, ceil_div(p.m, Tokens), ceil_div(p.n, Tile::kRows));
  void* arguments[] = {&weight_map, &x_map, &p, &plan.stages, &barriers_offset};
  launch(kernel, {grid, Warps, barriers_offset + Tile::kBarrierBytes, true, plan.splits}, arguments, queue.device,
         queue.stream);
}

}  // namespace kernelgate::fp8
