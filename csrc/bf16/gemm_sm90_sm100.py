"""y = x·Wᵀ + bias in BF16 for decode batches, in CuTe DSL, from instructions that Hopper and Blackwell share.

The weights take the MMA's 16-row side and the tokens its 8-column side. No weight is used twice, so weights go
straight to registers, with no stage in shared memory. A block's warps split K, and their FP32 sums are added in
a fixed order.

The kernel starts while the one before it still runs, and that one may be writing the weights. So until it has
ended, this one only has the TMA unit prefetch them into L2, where a later write replaces what was fetched.
"""

from dataclasses import dataclass

import cuda.bindings.driver as cuda
import cutlass
from cutlass import BFloat16, Float32, Int32, Int64, cute

VECTOR = 8  # elements in a lane's 16-byte load
STEP = 4 * VECTOR  # columns that the four lanes of a row load together: two MMAs' worth
LINE = 64  # elements in a cache line


@dataclass(frozen=True)
class Gemm:
    rows: int  # of the weights, for each block
    tokens: int
    warps: int
    steps: int  # in flight, for each warp
    ahead: bool = False

    @cute.jit
    def __call__(
        self,
        x: cute.Pointer,
        weight: cute.Pointer,
        bias: cute.Pointer,
        y: cute.Pointer,
        m: Int32,
        n: Int32,
        k: Int32,
        has_bias: Int32,
        prefetch_columns: Int32,
        lead_columns: Int32,
        stream: cuda.CUstream,
    ) -> None:
        """Only compiled, never run: launch.cpp launches the cubin, in this shape."""
        self.bf16_gemm(x, weight, bias, y, m, n, k, has_bias, prefetch_columns, lead_columns).launch(
            grid=(cute.ceil_div(n, self.rows), cute.ceil_div(m, self.tokens), 1),
            block=(32 * self.warps, 1, 1),
            smem=4 * self.warps * self.rows * self.tokens,
            min_blocks_per_mp=max(1, 16 // self.warps),
            preferred_smem_carveout=0,  # left unset, the DSL asks the driver
            stream=stream,
            use_pdl=True,
        )

    @cute.kernel
    def bf16_gemm(
        self,
        x: cute.Pointer,
        weight: cute.Pointer,
        bias: cute.Pointer,
        y: cute.Pointer,
        m: Int32,
        n: Int32,
        k: Int32,
        has_bias: Int32,
        prefetch_columns: Int32,
        lead_columns: Int32,
    ) -> None:
        thread = cute.arch.thread_idx()[0]
        warp, lane = thread // 32, thread % 32
        first_row = cute.arch.block_idx()[0] * self.rows
        first_token = cute.arch.block_idx()[1] * self.tokens

        self.prefetch(weight, first_row, n, k, Int32(0), prefetch_columns)
        cute.arch.griddepcontrol_wait()

        sums = cute.make_rmem_tensor((4, self.rows // 16, self.tokens // 8), Float32)
        sums.fill(0.0)
        stride = self.warps * self.steps * STEP
        for start in cutlass.range(0, k, stride, unroll=1):
            column = start + warp * self.steps * STEP + lane % 4 * VECTOR
            weights = self.load(weight, self.rows, first_row + lane // 4, n, column, k, True)
            inputs = self.load(x, self.tokens, first_token + lane // 4, m, column, k, False)
            if cutlass.const_expr(self.ahead):
                self.prefetch(
                    weight,
                    first_row,
                    n,
                    k,
                    start + stride + prefetch_columns - stride * (prefetch_columns >= stride),
                    Int32(stride),
                )
            if k - start - stride <= lead_columns:
                cute.arch.griddepcontrol_launch_dependents()
            self.multiply(weights, inputs, sums)

        layout = cute.make_layout((self.rows, self.tokens, self.warps))
        shared = cute.make_tensor(cute.arch.get_dyn_smem(Float32, 16), layout)
        for index in cutlass.range_constexpr(cute.size(sums)):
            value, tile, batch = index % 4, index // 4 % (self.rows // 16), index // (self.rows // 4)
            row, token = 16 * tile + value // 2 * 8 + lane // 4, 8 * batch + lane % 4 * 2 + value % 2
            if first_token + token < m:
                shared[row, token, warp] = sums[index]
        cute.arch.sync_threads()

        for output in cutlass.range(
            thread, self.rows * min(self.tokens, m - first_token), 32 * self.warps, unroll=1
        ):
            tile_row, tile_token = output % self.rows, output // self.rows
            if first_row + tile_row < n:
                total = Float32(0.0)
                for source in cutlass.range_constexpr(self.warps):
                    total += shared[tile_row, tile_token, source]
                if has_bias != 0:
                    total += cute.make_tensor(bias, n)[first_row + tile_row].to(Float32)
                outputs = cute.make_tensor(y + Int64(first_token + tile_token) * n, n)
                outputs[first_row + tile_row] = total.to(BFloat16)

    @cute.jit
    def prefetch(
        self, weight: cute.Pointer, first_row: Int32, n: Int32, k: Int32, column: Int32, columns: Int32
    ) -> None:
        thread = cute.arch.thread_idx()[0]
        count = min(columns, k - column)
        if (thread < self.rows) & (first_row + thread < n) & (count > 0):
            address = (weight + (Int64(first_row + thread) * k + column)).toint()
            cute.arch.inline_ptx(
                "cp.async.bulk.prefetch.L2.global [{$r0}], {$r1};", read_only_args=[address, 2 * count]
            )

    @cute.jit
    def load(
        self,
        matrix: cute.Pointer,
        rows: cutlass.Constexpr[int],
        row: Int32,
        height: Int32,
        column: Int32,
        k: Int32,
        once: cutlass.Constexpr[bool],
    ) -> cute.Tensor:
        """A lane's share, as (vector, step, every eighth row), with zeros beyond the matrix."""
        priority = cute.nvgpu.CacheEvictionPriority
        atom = cute.make_copy_atom(
            cute.nvgpu.CopyG2ROp(),
            Int32,
            num_bits_per_copy=128,
            l1c_evict_priority=priority.NO_ALLOCATE if once else priority.EVICT_NORMAL,
        )
        pairs = cute.make_rmem_tensor((VECTOR // 2, self.steps, rows // 8), Int32)
        pairs.fill(0)
        for group in cutlass.range_constexpr(rows // 8):
            start = matrix + (Int64(row + 8 * group) * k + column)
            for step in cutlass.range_constexpr(self.steps):
                address = cute.make_ptr(
                    Int32, (start + step * STEP).toint(), cute.AddressSpace.gmem, assumed_align=16
                )
                if (row + 8 * group < height) & (column + step * STEP < k):
                    cute.copy(atom, cute.make_tensor(address, VECTOR // 2), pairs[None, step, group])
        return pairs

    @cute.jit
    def multiply(self, weights: cute.Tensor, inputs: cute.Tensor, sums: cute.Tensor) -> None:
        """Both operands ignore the MMA's order of columns, in the same way, so the sum is the same."""
        mma = cute.make_tiled_mma(cute.nvgpu.warp.MmaF16BF16Op(BFloat16, Float32, (16, 8, 16)))
        a = cute.make_rmem_tensor((4, self.rows // 16), Int32)
        b = cute.make_rmem_tensor((2, self.tokens // 8), Int32)
        for index in cutlass.range_constexpr(2 * self.steps):
            step, pair = index // 2, index % 2 * 2
            for i in cutlass.range_constexpr(cute.size(a)):
                a[i] = weights[pair + i // 2 % 2, step, i // 4 * 2 + i % 2]
            for i in cutlass.range_constexpr(cute.size(b)):
                b[i] = inputs[pair + i % 2, step, i // 2]
            cute.gemm(mma, sums, cute.recast_tensor(a, BFloat16), cute.recast_tensor(b, BFloat16), sums)
