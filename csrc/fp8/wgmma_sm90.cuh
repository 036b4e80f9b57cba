// The FP8 kernel for batches on Hopper. The copy engine brings 128 columns of the weights and of x at a time into
// shared memory. Each warpgroup decodes 64 rows into registers, and wgmma multiplies them by all the block's tokens.
// The columns are split into *parts*, among the blocks of a cluster and among each block's *teams* of warps, which have
// a pipeline each. The teams send one another their sums, and add them in a fixed order.
#pragma once

#include "cuda_launch.h"
#include "fp8/decode.cuh"
#include "fp8/instructions_sm90.cuh"
#include "fp8/outputs_sm90.cuh"

namespace kernelgate::fp8 {

constexpr int kMaxStages = 16;
constexpr int kMaxSplits = 8;
constexpr int kLineBytes = 128;
constexpr int kMaxSharedBytes = 227 * 1024;

// `Warps` are one team's.
template <int Tokens, int Warps, int Teams>
struct WgmmaTile {
  static constexpr unsigned kRows = Warps * 16;
  static constexpr unsigned kWeightBytes = kRows * kLineBytes;
  static constexpr unsigned kStageBytes = kWeightBytes + 2 * Tokens * kLineBytes;  // x's 128 columns are two lines
  static constexpr unsigned kTeamBarriers = 3 * kMaxStages;
  static constexpr unsigned kBarrierBytes = (1 + Teams * kTeamBarriers) * sizeof(uint64_t);
  static constexpr unsigned kBlocksPerSm = (Tokens <= (Warps == 8 ? 80 : 64) ? 16 : Tokens <= 112 ? 12 : 8) / (Warps * Teams);
  // With few tokens, latency sets the time, and there are registers and shared memory to spend on it. A whole step is
  // decoded before x arrives, and the pieces that a block receives need not wait for its stages to be idle.
  static constexpr bool kLowLatency = Tokens <= 32;
  static_assert(kLowLatency || Teams == 1);
};

// The copy engine is slow to fill rows past x's end with zeros. So blocks share the tokens evenly, and copy only their
// share, rounded up to the 8 rows of a swizzle. What the rest of a stage holds goes into sums that are never written.
struct TokenShare {
  unsigned tokens, half_bytes;

  TokenShare(unsigned m, unsigned blocks) : tokens(ceil_div(m, blocks)), half_bytes(copied() * kLineBytes) {}
  unsigned copied() const { return ceil_div(tokens, kTileTokens) * kTileTokens; }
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
template <class T, int Tokens, class Tile, class WaitForX>
__device__ __forceinline__ void multiply_stage(float (&product)[Tokens / 2], const uint8_t* shared,
                                               LaneCodes lane_codes, uint32_t stage_offset, uint32_t x_address,
                                               uint32_t half_bytes, unsigned lane, WaitForX wait_for_x) {
  constexpr int kSteps = kScaleBlock / kVectorColumns, kTogether = Tile::kLowLatency ? kSteps : 2;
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
    if (first == 0) wait_for_x();
    sm90::before_wgmma();
#pragma unroll
    for (int step = first; step < first + kTogether; ++step) {
      const uint64_t b = sm90::matrix_at(x_address, step / 4 * half_bytes + step % 4 * 32);
      step ? sm90::wgmma<T, Tokens, true>(product, a[step], b) : sm90::wgmma<T, Tokens, false>(product, a[step], b);
    }
  }
  sm90::after_wgmma();
}

template <class T, int Tokens, int Warps, int Teams>
__global__ void __launch_bounds__(Teams * Warps * 32, WgmmaTile<Tokens, Warps, Teams>::kBlocksPerSm)
    wgmma_linear(const __grid_constant__ CUtensorMap weight_map, const __grid_constant__ CUtensorMap x_map,
                 const __grid_constant__ Problem p, const TokenShare share, const unsigned stages,
                 const unsigned barriers_offset) {
  using Tile = WgmmaTile<Tokens, Warps, Teams>;
  extern __shared__ __align__(1024) uint8_t shared[];
  const unsigned lane = threadIdx.x % 32, warp_in_block = uniform(threadIdx.x / 32);
  const unsigned warp = warp_in_block % Warps, team = Teams > 1 ? warp_in_block / Warps : 0;
  const unsigned first_token = blockIdx.y * share.tokens, first_row = blockIdx.z * Tile::kRows;
  const unsigned blocks = ceil_div(p.k, kScaleBlock), part = blockIdx.x * Teams + team, parts = gridDim.x * Teams;
  const unsigned begin = uniform(blocks * part / parts), end = uniform(blocks * (part + 1) / parts);
  const unsigned ahead = min(stages, end - begin), early = p.in_place ? p.early_stages : ahead;

  const uint32_t base = __cvta_generic_to_shared(shared), barriers = base + barriers_offset;
  const auto stage_offset = [&](unsigned stage) { return (team * stages + stage) * Tile::kStageBytes; };
  const auto has_weights = [&](unsigned stage) {
    return sm90::Barrier{barriers + 8 * (1 + team * Tile::kTeamBarriers + stage)};
  };
  const auto has_x = [&](unsigned stage) { return has_weights(kMaxStages + stage); };
  const auto emptied = [&](unsigned stage) { return has_weights(2 * kMaxStages + stage); };
  using Output = Outputs<T, Tokens, Warps, Teams>;
  const sm90::Barrier received{barriers};

  const auto weight_box = [&](unsigned block) {
    return p.in_place ? uint3{block * kScaleBlock, first_row, 0} : uint3{0, block * kGroupRows, first_row / kGroupRows};
  };
  const auto expect = [&](unsigned stage) {
    has_weights(stage).arrive_and_expect(Tile::kWeightBytes);
    has_x(stage).arrive_and_expect(2 * share.half_bytes);
  };
  const auto copy_weights = [&](unsigned block, unsigned stage) {
    sm90::copy_box(base + stage_offset(stage), weight_map, weight_box(block), has_weights(stage), p.l2_policy);
  };
  const bool whole_lines = p.k % kChunkColumns == 0;
  const auto copy_x = [&](unsigned block, unsigned stage) {
    const uint32_t to = base + stage_offset(stage) + Tile::kWeightBytes;
    const unsigned column = whole_lines ? 0 : block * kScaleBlock;
    sm90::copy_box(to, x_map, {column, first_token, whole_lines ? 2 * block : 0}, has_x(stage));
    if (whole_lines) return;
    sm90::copy_box(to + share.half_bytes, x_map, {column + kChunkColumns, first_token, 0}, has_x(stage));
  };
  // Each lane holds one of the next 32 scales.
  const float* scales = p.block_scales + min(first_row + warp * 16, p.n - 1) / kScaleBlock * blocks;
  const auto load_scales = [&](unsigned block) {
    return p.block_scales && block + lane < end ? load_scale(scales + block + lane) : 1.0f;
  };

  prefetch_inputs(p, block_index());
  if (warp == 0 && sm90::elect_one()) {
    sm90::prefetch_map(weight_map);
    sm90::prefetch_map(x_map);
#pragma unroll 1
    for (unsigned stage = 0; stage < ahead; ++stage) {
      has_weights(stage).init(1), has_x(stage).init(1), emptied(stage).init(Warps);
    }
    if (team == 0) received.init(1);
    sm90::publish_barriers();
#pragma unroll 1
    for (unsigned stage = 0; stage < ahead; ++stage) {
      expect(stage);
      if (stage < early) {
        copy_weights(begin + stage, stage);
      } else if (block_index() < p.early_blocks) {
        sm90::prefetch_box(weight_map, weight_box(begin + stage));
      }
    }
    if (team == 0 && gridDim.x > 1) received.arrive_and_expect(Output::expected_bytes());
  }
  if (const unsigned row = first_row + warp * 16; team == 0 && lane == 0 && row < p.n) {
    if (p.row_scales) prefetch(p.row_scales + row);
    if (p.bias) prefetch(static_cast<const T*>(p.bias) + row);
  }
  float lane_scale = early ? load_scales(begin) : 0.0f;
  const auto locate_output = [&] {
    const uint32_t inbox = base + (Tile::kLowLatency ? Teams * stages * Tile::kStageBytes : 0);
    return Output(p, share.tokens, inbox, received, team, warp, lane);
  };
  Output output = locate_output();
  if (Tile::kLowLatency) output.settle_addresses();
  const RowPair rows(warp, lane);
  const LaneCodes lane_codes(p.in_place, rows.even + rows.odd_first);
  __syncthreads();
  if (Tile::kLowLatency && gridDim.x > 1) sm90::arrive_in_cluster();
  // The next kernel's loads would compete with this one's, and its blocks may crowd onto a few SMs. Neither can
  // happen once all of these are in flight, and each fills an SM.
  if (Teams * Warps == 16 && ahead == end - begin) let_next_kernel_start();
  wait_for_previous_kernel();
  // A short block would otherwise end before the next kernel has its weights.
  if (Tile::kLowLatency && !p.in_place && end - begin <= ahead + 1) let_next_kernel_start();
  // Two warps share the first copies, so that neither kind waits for the other.
  if (warp == 0 && sm90::elect_one()) {
#pragma unroll 1
    for (unsigned stage = 0; stage < ahead; ++stage) copy_x(begin + stage, stage);
  }
  if (warp == 1 && early < ahead && sm90::elect_one()) {
#pragma unroll 1
    for (unsigned stage = early; stage < ahead; ++stage) copy_weights(begin + stage, stage);
  }
  if (!early) lane_scale = load_scales(begin);
  __syncwarp();
  if (Tile::kLowLatency) output.load_factors(p);

  float sums[Tokens / 2] = {}, product[Tokens / 2];
  for (unsigned block = begin, stage = 0, parity = 0; block < end; ++block) {
    if (block + ahead == end) let_next_kernel_start();
    const uint32_t offset = uniform(stage_offset(stage));
    has_weights(stage).wait(parity);
    multiply_stage<T, Tokens, Tile>(product, shared, lane_codes, offset, base + offset + Tile::kWeightBytes,
                                    share.half_bytes, lane, [&] { has_x(stage).wait(parity); });
    const float scale = __shfl_sync(~0u, lane_scale, block - begin);
    if ((block - begin) % 32 == 31) lane_scale = load_scales(block + 1);
    __syncwarp();
    sm90::wait_for_wgmma(product);
    const bool refills = block + stages < end;
    if (refills && lane == 0) emptied(stage).arrive();
#pragma unroll
    for (int i = 0; i < Tokens / 2; ++i) sums[i] = add_scaled<true>(sums[i], product[i], scale);
    if (refills && warp == 0 && sm90::elect_one()) {
      emptied(stage).wait(parity);
      expect(stage);
      copy_weights(block + stages, stage);
      copy_x(block + stages, stage);
    }
    __syncwarp();
    if (++stage == stages) stage = 0, parity ^= 1;
  }
  if (!Tile::kLowLatency) {
    if (gridDim.x > 1) sm90::arrive_in_cluster();
    output = locate_output();
    output.load_factors(p);
  }
  output.add_and_write(sums);
  if (p.in_place) p.lookahead.prefetch();
}

// As `describe_tensor`. A box is one line wide, and `lines` in the others.
inline CUtensorMap tensor_map(const void* address, uint32_t element_bytes, const uint64_t (&shape)[3],
                              const uint64_t (&byte_strides)[2], const uint32_t (&lines)[2]) {
  const uint32_t box[] = {kLineBytes / element_bytes, lines[0], lines[1]};
  CUtensorMap map;
  require(describe_tensor(map, address, element_bytes, shape, byte_strides, box, CU_TENSOR_MAP_SWIZZLE_128B),
          "cuTensorMapEncodeTiled refused a tensor");
  return map;
}

template <class T, int Tokens, int Warps, int Teams>
void launch_wgmma(Problem p, Plan plan, Queue queue) {
  using Tile = WgmmaTile<Tokens, Warps, Teams>;
  const OnDevice on_device(queue.device);
  const auto kernel = reinterpret_cast<const void*>(wgmma_linear<T, Tokens, Warps, Teams>);
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kMaxSharedBytes));
  const uint64_t m = p.m, n = p.n, k = p.k, stride = p.stride;
  CUtensorMap weight_map =
      p.in_place ? tensor_map(p.weight, 1, {k, n, 1}, {stride, n * stride}, {Tile::kRows, 1})
                 : tensor_map(p.weight, 1, {kLineBytes, stride * kGroupRows / kLineBytes, ceil_div(n, kGroupRows)},
                              {kLineBytes, stride * kGroupRows}, {kGroupRows, Tile::kRows / kGroupRows});
  const dim3 grid(plan.splits, ceil_div(p.m, Tokens), ceil_div(p.n, Tile::kRows));
  TokenShare share(p.m, grid.y);
  const uint32_t copied = share.copied();
  // One box takes both of a step's lines, unless the copy engine must fill part of a line with zeros.
  CUtensorMap x_map =
      k % kChunkColumns == 0
          ? tensor_map(p.x, sizeof(T), {kChunkColumns, m, k / kChunkColumns}, {k * sizeof(T), kLineBytes}, {copied, 2})
          : tensor_map(p.x, sizeof(T), {k, m, 1}, {k * sizeof(T), m * k * sizeof(T)}, {copied, 1});
  const unsigned stage_bytes = Teams * plan.stages * Tile::kStageBytes;
  const unsigned inbox_bytes = Outputs<T, Tokens, Warps, Teams>::inbox_bytes(plan.splits);
  unsigned barriers_offset = Tile::kLowLatency ? stage_bytes + inbox_bytes : std::max(stage_bytes, inbox_bytes);
  p.fit_to_grid(grid.x * grid.y * grid.z, grid.y == 1);
  void* arguments[] = {&weight_map, &x_map, &p, &share, &plan.stages, &barriers_offset};
  launch(kernel, {grid, Teams * Warps, barriers_offset + Tile::kBarrierBytes, true, plan.splits}, arguments,
         queue.device, queue.stream);
}

}  // namespace kernelgate::fp8
