// For a few tokens, or a few rows: a lane holds a column, and a weight is used as it is decoded.
#pragma once

#include "fp8/cpu/operands.h"

namespace kernelgate::fp8::cpu {
namespace {

// Inlined into its caller's loops, it is slower at one token with AVX2 and AVX-512.
template <class Isa, int Tokens>
__attribute__((noinline)) void stream_group(const Batch& batch, const Task& task, int first,
                                            float (*totals)[kTaskRows]) {
  using Vector = typename Isa::Vector;
  constexpr int kVectors = kVectorColumns / Isa::kLanes;
  const Problem& p = batch.problem;
  const int rows = std::min(kGroupRows, task.rows - first);
  const size_t next_chunk = chunk_stride(p.in_place), next_row = p.in_place ? p.stride : kChunkColumns;
  const size_t ahead = p.in_place ? size_t{kGroupRows} * p.stride : 4096;

  Vector lanes[kGroupRows][Tokens] = {};
  const auto add_block = [&](int column, auto columns) {
    const float* inputs = input_at<float>(batch, task.first_token, column);
    const uint8_t* codes = code_at(p, p.in_place, task.first_row + first, column);
    float scale = scale_at(p, task.first_row + first, column);
    for (int row = 0; row < rows; ++row, codes += next_row) {
      __builtin_prefetch(codes + ahead);
      __builtin_prefetch(codes + ahead + next_chunk);
      Vector sums[Tokens] = {};
      const int end = columns;  // a constant, unless this is a partial block
#pragma GCC unroll 8
      for (int i = 0; i < end; i += kVectorColumns) {
        Vector weights[kVectors];
        Isa::decode(codes + i / kChunkColumns * next_chunk + i % kChunkColumns, weights);
        for (int token = 0; token < Tokens; ++token) {
          const auto* x = reinterpret_cast<const Vector*>(inputs + token * kScaleBlock + i);
          for (int v = 0; v < kVectors; ++v) sums[token] = Isa::fma(weights[v], x[v], sums[token]);
        }
      }
      if (p.row_scales) scale = scale_at(p, task.first_row + first + row, column);
      for (int token = 0; token < Tokens; ++token) {
        lanes[row][token] = add_scaled<Isa>(p.prescaled, sums[token], scale - Vector{}, lanes[row][token]);
      }
    }
  };
  int column = 0;
  for (; column + kScaleBlock <= p.k; column += kScaleBlock)
    add_block(column, std::integral_constant<int, kScaleBlock>{});
  if (column < p.k) add_block(column, p.k - column);

  for (int row = 0; row < rows; ++row) {
    for (int token = 0; token < Tokens; ++token) totals[token][first + row] = Isa::add_lanes(lanes[row][token]);
  }
}

}  // namespace
}  // namespace kernelgate::fp8::cpu
