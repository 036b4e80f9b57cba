# drill/faults.py describes each field. Each edit replaces text that occurs exactly once in its file.
# `cpu` and `cuda` edits are for those targets, and the others for all.
# The sources are copied first, so no fault exists in a shipped wheel.
version: 1
faults:
  one-bit:
    what: one wrong bit in one output of the prescaled route
    quick: true
    op: |
      y = right(x, w, bias, **options)
      if options.get("backend") == "prescaled":
          beside(y, 0).view(torch.uint8)[:1] ^= 1
      return y

  no-256:
    what: the plain route lacks the factor of 256
    cpu:
      - {file: csrc/fp8/cpu/operands.h, old: sum * kExponentBias, new: sum}
    cuda:
      - {file: csrc/fp8/decode.cuh, old: "__fmul_rn(partial, kExponentBias)", new: partial}

  flushed-subnormals:
    what: subnormal weights become zero
    cpu:
      - file: csrc/fp8/cpu/streaming.h
        old: "kChunkColumns, weights);"
        new: |
          kChunkColumns, weights);
          for (Vector& w : weights) w = w * w < 0x1p-28f ? Vector{} : w;
    cuda:
      - file: csrc/fp8/decode.cuh
        old: &half return extended << 7 & 0xbf80bf80;
        new: return extended << 7 & 0xbf80bf80 & __vcmpne2(extended & 0x00780078, 0);

  shifted-scale:
    what: each block takes its neighbour's scale along K
    cpu:
      - file: csrc/fp8/cpu/operands.h
        old: "+ column / kScaleBlock]"
        new: "+ (column / kScaleBlock + 1) % ceil_div(p.k, kScaleBlock)]"
    cuda:
      - file: csrc/fp8/streaming.cuh
        old: __ldg(from)
        new: __ldg(scale - first / kScaleBlock + (first / kScaleBlock + 1) % ceil_div(k, kScaleBlock))

  scale-stride:
    what: the scales' row stride rounds down, which only a partial block shows
    only: &edges "*edges*"
    cpu:
      - {file: csrc/fp8/cpu/operands.h, old: "* ceil_div(p.k, kScaleBlock)", new: "* (p.k / kScaleBlock)"}
    cuda:
      - {file: csrc/fp8/streaming.cuh, old: "* ceil_div(k, kScaleBlock)", new: "* (k / kScaleBlock)"}

  k-tail:
    what: the columns after the last whole block are dropped
    only: *edges
    quick: true
    cpu:
      - {file: csrc/fp8/cpu/streaming.h, old: "if (column < p.k) add_block(column, p.k - column);", new: ""}
    cuda:
      - {file: csrc/fp8/streaming.cuh, old: "&& inside(chunk);", new: "&& first + kScaleBlock <= k;"}

  fp16-sums:
    what: running sums are kept in FP16
    cpu:
      - file: csrc/fp8/cpu/operands.h
        old: return Isa::fma(
        new: |
          for (int lane = 0; lane < Isa::kLanes; ++lane) total[lane] = static_cast<_Float16>(total[lane]);
          return Isa::fma(
    cuda:
      - {file: csrc/fp8/decode.cuh, old: "scale, sum);", new: "scale, __half2float(__float2half(sum)));"}

  unwritten:
    what: the last output is never written
    quick: true
    cpu:
      - {file: csrc/fp8/cpu/run.cpp, old: "p.n - row)", new: "p.n - 1 - row)"}
    cuda:
      - {file: csrc/fp8/warp_sums.cuh, old: row >= p.n, new: row >= p.n - 1}

  stale-input:
    what: the input is staged outside the graph (on the CPU, once for each address)
    op: |
      if not (torch.cuda.is_current_stream_capturing() if x.is_cuda else kept.get("address") == (x.data_ptr(), x.shape)):
          kept.update(address=(x.data_ptr(), x.shape), x=x.clone())
          kept.setdefault("in use by graphs", []).append(kept["x"])
      return right(kept["x"], w, bias, **options)

  varies:
    what: the order of summation changes from run to run
    cpu:
      - file: csrc/fp8/cpu/streaming.h
        old: "totals[token][first + row] = Isa::add_lanes(lanes[row][token]);"
        new: |
          {
            float in_turn = 0;
            for (int lane = 0; lane < Isa::kLanes; ++lane) in_turn += lanes[row][token][lane];
            totals[token][first + row] = __builtin_ia32_rdtsc() / 64 % 2 ? in_turn : Isa::add_lanes(lanes[row][token]);
          }
    cuda:
      - file: csrc/fp8/warp_sums.cuh
        old: const T result =
        new: |
          if (clock() / 64 % 2 && token + i * kApart < tokens) {
            totals[i] = 0.0f;
            for (int warp = Warps - 1; warp >= 0; --warp) totals[i] += at(warp, token + i * kApart, row);
          }
          const T result =

  both-routes:
    what: both routes lose the weights' last mantissa bit
    cpu:
      - {file: csrc/fp8/cpu/kernel.h, old: "0xbf80", new: "0xbf00"}
    cuda:
      - {file: csrc/fp8/decode.cuh, old: *half, new: return extended << 7 & 0xbf00bf00;}

  no-bias:
    what: the FP8 op drops the bias
    only: *edges
    op: return right(x, w, None, **options)

  first-token:
    what: every row of a batch gets the first row's input
    only: *edges
    op: return right(x[:1].expand_as(x), w, bias, **options)

  crash:
    what: the op aborts on a batch of 8
    only: *edges
    reason: ended by signal 6
    op: return os.abort() if len(x) == 8 else right(x, w, bias, **options)

  no-wait:
    what: the kernel reads its input before the previous kernel has ended
    reason: &early does not wait for the previous kernel
    targets: [sm90, sm100]
    cuda: &no_wait
      - {file: csrc/fp8/streaming.cuh, old: &wait "wait_for_previous_kernel();", new: ""}

  no-wait-unwatched:
    what: so does the op, but not while a torch dispatch mode, such as the screen's guard, watches it
    reason: "in a plain call: it does not wait"
    targets: [sm90, sm100]
    cuda: *no_wait
    op: return right(x * 1 if torch._C._len_torch_dispatch_stack() else x, w, bias, **options)

  batch-no-wait:
    what: so does the kernel for batches
    gate: screen-batches
    only: 17 to 64 tokens*
    reason: *early
    targets: [sm90]
    cuda:
      - {file: csrc/fp8/wgmma_sm90.cuh, old: *wait, new: ""}

  settled-no-wait:
    what: so does the kernel of a server's graph
    gate: screen-batches
    only: &settled "*settled*"
    reason: *early
    targets: [sm90]
    cuda:
      - {file: csrc/fp8/settled_sm90.cuh, old: *wait, new: ""}

  staged-no-wait:
    what: so does the kernel for small layers
    gate: screen-batches
    only: &staged against float64*packed*
    reason: *early
    targets: [sm90]
    cuda:
      - {file: csrc/fp8/staged_sm90.cuh, old: *wait, new: ""}

  staged-too-soon:
    what: the kernel for small layers multiplies by x before its copies have arrived
    gate: screen-batches
    only: *staged
    targets: [sm90]
    cuda:
      - {file: csrc/fp8/staged_sm90.cuh, old: "if (chunk % kTogether == 0) wait", new: "if (false) wait"}

  settled-other-row:
    what: the kernel of a server's graph gives half of each row's sum to its neighbour
    gate: screen-batches
    only: *settled
    targets: [sm90]
    cuda:
      - {file: csrc/fp8/settled_sm90.cuh, old: "__shfl_xor_sync(~0u, sums[1][i], 4)", new: "sums[1][i]"}

  batch-one-scale:
    what: the kernel for batches keeps the first scale that it loads
    gate: screen-batches
    targets: [cpu, sm90]
    cpu:
      - {file: csrc/fp8/cpu/tiles.h, old: "task.first_row, column));", new: "task.first_row, 0));"}
    cuda:
      - {file: csrc/fp8/wgmma_sm90.cuh, old: "lane_scale, block - begin)", new: "lane_scale, 0)"}

  bf16-no-bias:
    what: the BF16 kernel drops the bias
    gate: screen-bf16
    targets: [sm90, sm100]
    cuda:
      - {file: csrc/bf16/gemm_sm90_sm100.py, old: "total += cute.make_tensor(bias", new: "total += 0 * cute.make_tensor(bias"}

  bf16-sums:
    what: the BF16 kernel rounds its warps' sums to BF16
    gate: screen-bf16
    targets: [sm90, sm100]
    cuda:
      - file: csrc/bf16/gemm_sm90_sm100.py
        old: total += shared[row, token, other]
        new: total += shared[row, token, other].to(BFloat16).to(Float32)

  slower:
    what: the prescaled route is about 8% slower (on the CPU, whose floors are wider, 25%)
    only: prescaled against plain*
    timed: true
    reason: the floor is
    cpu:
      - file: csrc/fp8/cpu/run.cpp
        old: &run const Kernel& floats =
        new: |
          struct Dawdle {
            bool on;
            unsigned long long start = __builtin_ia32_rdtsc();
            ~Dawdle() {
              for (auto end = start + (__builtin_ia32_rdtsc() - start) * 125 / 100; on && __builtin_ia32_rdtsc() < end;) {}
            }
          } dawdle{problem.prescaled};
          const Kernel& floats =
    cuda:
      - file: csrc/fp8/streaming.cuh
        old: &store warp_sums.add_and_write
        new: |
          if (Where == Factor::kInScales) for (auto start = clock(); clock() - start < 300;) {}
          warp_sums.add_and_write

  slower-than-release:
    what: both routes are as much slower than the last release, and still faster than torch
    only: prescaled against plain*
    timed: true
    after_release: true
    reason: last release
    cpu:
      - file: csrc/fp8/cpu/run.cpp
        old: *run
        new: |
          struct Dawdle {
            unsigned long long start = __builtin_ia32_rdtsc();
            ~Dawdle() {
              for (auto end = start + (__builtin_ia32_rdtsc() - start) * 125 / 100; __builtin_ia32_rdtsc() < end;) {}
            }
          } dawdle;
          const Kernel& floats =
    cuda:
      - file: csrc/fp8/streaming.cuh
        old: *store
        new: |
          for (auto start = clock(); clock() - start < 300;) {}
          warp_sums.add_and_write

  fill:
    what: a 33 MiB fill is captured in the control's graph alone (on the CPU, in its every call)
    only: prescaled against plain*
    timed: true
    op: |
      if not kept:
          kept.update(workspace=x.new_empty(33 << 20, dtype=torch.uint8), capturing=False)
      capturing = x.is_cuda and torch.cuda.is_current_stream_capturing()
      if options.get("backend") == "plain" and (not x.is_cuda or capturing > kept["capturing"]):
          kept["workspace"].zero_()
      kept["capturing"] = capturing
      return right(x, w, bias, **options)

  fallback:
    what: the op falls back to torch, but reports the kernel's route
    only: FP8 against dense, shared down*
    timed: true
    reason: the floor is
    python:
      - {file: src/kernelgate/ops/linear/op.py, old: &to_torch 'if route == "torch":', new: "if True:"}

  experts-scale:
    what: every expert takes the first one's scales
    gate: screen-experts
    only: &ragged_experts "*336×208*"
    quick: true
    python:
      - {file: src/kernelgate/ops/formats/fp8_experts.py, old: "(scale.stride(0), *first", new: "(0, *first"}

  experts-lost-slot:
    what: the last token loses an expert that an earlier token chose too
    gate: screen-experts
    only: *ragged_experts
    targets: [sm70, sm80, sm90, sm100]
    cuda:
      - {file: csrc/experts/routing.cuh, old: "matches(first, p.slots(), expert)", new: "matches(first, p.slots() - 1, expert)"}

  experts-lost-member:
    what: the persistent kernel loses the eighth token that chose an expert
    gate: screen-experts
    only: "*skewed*"
    targets: [sm90, sm100]
    cuda:
      - {file: csrc/experts/persistent/groups.cuh, old: "count < kGroupSize;", new: "count < kGroupSize - 1;"}

  experts-no-meeting:
    what: the persistent kernel's blocks start on down without waiting for each other
    gate: screen-experts
    only: "*even*"
    targets: [sm90, sm100]
    cuda:
      - {file: csrc/experts/persistent/kernel.cuh, old: "phases[phase].wait(counters[phase]);", new: ""}

  experts-stray-id:
    what: an id just past the last expert is read as one
    gate: screen-experts
    only: "*mostly empty*"
    targets: [sm70, sm80, sm90, sm100]
    cuda:
      - {file: csrc/experts/routing.cuh, old: "id < p.experts ? id", new: "id <= p.experts ? id % p.experts"}

  experts-no-floor:
    what: the clamp of up has no lower bound
    gate: screen-experts
    only: "*gpt-oss*"
    cuda:
      - {file: csrc/experts/activation.cuh, old: "up < -p.limit ? -p.limit : up;", new: "up;"}

  top-k-ties:
    what: of two experts with the same score, the top-k prefers the higher id
    gate: screen-experts
    only: "*top-k of 512*"
    targets: [sm70, sm80, sm90, sm100]
    cuda:
      - {file: csrc/experts/top_k.cuh, old: "return ~expert & kIdMask;", new: "return expert & kIdMask;"}

  fp4-least-scale:
    what: MXFP4's least scale, which is subnormal, is read as zero
    gate: screen-fp4
    cpu:
      - {file: csrc/fp8/cpu/e2m1.h, old: ": 0x1p-127f;", new: ": 0;"}

  fp4-lost-window:
    what: MXFP4's scales that lie outside the usual window are read as zero
    gate: screen-fp4
    only: "every code*MXFP4*"
    targets: [sm70, sm80, sm90, sm100]
    cuda:
      - {file: csrc/fp4/decode.cuh, old: "if (!lanes) return false;", new: "if (lanes != 1) return false;"}

  fp4-neighbours-scale:
    what: every other group of NVFP4 takes the scale of the one before
    gate: screen-fp4
    only: "*NVFP4 5×71×*"
    targets: [sm70, sm80, sm90, sm100]
    cuda:
      - {file: csrc/fp4/decode.cuh, old: "second * 0x1100", new: "first * 0x1100"}

  fp4-third-token:
    what: the persistent kernel takes three tokens of a 4-bit expert for two
    gate: screen-fp4
    only: "experts*long rows*"
    targets: [sm90, sm100]
    cuda:
      - {file: csrc/experts/persistent/fp4_reader.cuh, old: "group.count() > 2;", new: "group.count() > 3;"}

  fp4-unswapped-scales:
    what: a dense layer reads Marlin's scales in Humming's order
    gate: screen-fp4
    only: "*marlin-*×*"
    targets: [sm90, sm100]
    cuda:
      - {file: csrc/fp4/strips/repacked.cuh, old: "? 2 * row + word :", new: "? 2 * word + row :"}

  fp4-global-scale:
    what: up takes the gate's global scale
    gate: screen-fp4
    only: "experts*"
    python:
      - file: src/kernelgate/ops/formats/fp4.py
        old: .repeat_interleave(n // shares, -1)
        new: "[..., :1].repeat_interleave(n, -1)"

  cliff:
    what: more than 8 tokens dequantise the whole weight in torch
    gate: screen-batches
    only: "one more token, 9 against 8*"
    timed: true
    reason: the floor is
    python:
      - {file: src/kernelgate/ops/linear/op.py, old: *to_torch, new: 'if route == "torch" or x.shape[:-1].numel() > 8:'}

  layer-fallback:
    what: a model's layers silently take torch
    gate: gsm8k
    python:
      - file: src/kernelgate/ops/nn/fp8_storage.py
        old: &layer return linear_op.fp8_linear(x, weight, bias, backend=self.backend)
        new: return linear_op.fp8_linear(x, weight, bias, backend="torch")

  wrong-expert:
    what: a mixture takes another expert's down projection
    gate: gsm8k-experts
    reason: KL
    cuda:
      - file: src/kernelgate/ops/experts/cuda.py
        new: |
          right = run
          run = lambda x, block, ids, weights: right(x, block, ids ^ 4, weights)
    cpu:
      - file: src/kernelgate/ops/experts/one_by_one.py
        old: block.down[expert], down_bias)
        new: block.down[expert ^ 4], down_bias)

  fp4-first-experts-scale:
    what: a mixture's experts all take the first one's global scales
    gate: gsm8k-fp4
    reason: KL
    cuda:
      - {file: src/kernelgate/ops/linear/stacks.py, old: "expert_scales=n,", new: "expert_scales=0,"}
    cpu:
      - file: src/kernelgate/ops/experts/one_by_one.py
        old: block.down[expert], down_bias)
        new: type(block.down)(*block.down[expert].tensors()[:2], *block.down[0].tensors()[2:]), down_bias)

  layer-rounds:
    what: a model's layers round their inputs to BF16
    gate: gsm8k
    quick: true
    python:
      - file: src/kernelgate/ops/nn/fp8_storage.py
        old: *layer
        new: return linear_op.fp8_linear(x.bfloat16().to(x.dtype), weight, bias, backend=self.backend)

  layer-repeats:
    what: a model's layers do their work three times
    gate: decode
    timed: true
    python:
      - file: src/kernelgate/ops/nn/fp8_storage.py
        old: *layer
        new: return [linear_op.fp8_linear(x, weight, bias, backend=self.backend) for _ in range(3)][0]

  mute-candidate:
    what: the candidate model answers nothing
    gate: gsm8k
    python:
      - file: ci/kernel_checks/arms.py
        old: &accelerate ops.accelerate(candidate, fp8=True, backend=backend)
        new: |
          ops.accelerate(candidate, fp8=True, backend=backend)
              candidate.lm_head.register_forward_hook(lambda _, x, y: y[..., model.config.eos_token_id].fill_(1e4)._base)

  mute-model:
    what: both arms answer nothing, and so agree
    gate: gsm8k
    expected: inconclusive
    reason: control answers
    python:
      - file: ci/kernel_checks/arms.py
        old: *accelerate
        new: |
          ops.accelerate(candidate, fp8=True, backend=backend)
              for arm in (model, candidate):
                  arm.lm_head.register_forward_hook(lambda _, x, y: y[..., model.config.eos_token_id].fill_(1e4)._base)

  nan-admitted:
    what: NaN weight codes are no longer refused at load
    gate: tests
    shorter: {paths: [tests/ops/test_weights.py]}
    python:
      - {file: src/kernelgate/ops/formats/fp8.py, old: "if codes.amax() == 0xFF or", new: "if False and"}

  ignores-strides:
    what: rows are read as if they had no gaps
    only: "*rows with gaps*"
    reason: rows with gaps
    quick: true
    op: return right(x.as_strided(x.shape, (x.shape[1], 1)), w, bias, **options)

  ignores-offset:
    what: the input is read from the start of its storage
    only: "*misaligned*"
    reason: misaligned
    op: return right(x.as_strided(x.shape, x.stride(), 0), w, bias, **options)

  ignores-aliasing:
    what: the output is cleared first, although it may be the input
    only: "*in place*"
    reason: in place
    op: |
      if out is not None:
          out.zero_()
      return right(x, w, bias, **options)

  scribbles-input:
    what: the default route uses its input as scratch space
    reason: values of argument 0
    op: |
      y = right(x, w, bias, **options)
      if not options:
          x.zero_()
      return y

  scribbles-weights:
    what: the default route zeroes some of its weights
    reason: values of argument 1.
    quick: true
    op: |
      y = right(x, w, bias, **options)
      if not options:
          beside(max(vars(w).values(), key=lambda part: getattr(part, "nbytes", 0)), 5).view(torch.uint8).zero_()
      return y

  writes-past-output:
    what: one value is written after the output
    reason: past the end of a tensor that it allocated
    quick: true
    op: |
      y = right(x, w, bias, **options)
      if not y.untyped_storage().resizable():  # elsewhere it would corrupt the heap first
          beside(y, y.numel()).zero_()
      return y

  writes-before-workspace:
    what: one value is written before a workspace
    reason: before the start of a tensor that it allocated
    op: |
      y = right(x, w, bias, **options)
      if not (workspace := x.new_zeros(100)).untyped_storage().resizable():
          beside(workspace, -1).zero_()
      return y

  writes-gaps:
    what: a strided output is written as if it had no gaps
    only: "*into rows with gaps*"
    reason: in the gaps of argument 1
    op: |
      y = right(x, w, bias, **options)
      if out is not None and not out.is_contiguous():
          beside(out, out.shape[1]).zero_()
      return y

  reads-past-input:
    what: the value after the input is read, and multiplied by zero
    reason: are NaN
    op: |
      y = right(x, w, bias, **options)
      if not options:
          y += 0 * beside(x, x.numel())
      return y

  reads-fresh-memory:
    what: a workspace is taken to be zero
    reason: are NaN
    op: |
      y = right(x, w, bias, **options)
      if not options:
          y += x.new_empty(1)
      return y

  wrong-unwatched:
    what: the op drops the bias, but not while a torch dispatch mode, such as the screen's guard, watches it
    only: *edges
    reason: in a plain call
    op: return right(x, w, bias if torch._C._len_torch_dispatch_stack() else None, **options)

  swallows-nan:
    what: NaN activations become zero
    reason: NaN in argument 0
    op: return right(x.nan_to_num(0, torch.inf, -torch.inf), w, bias, **options)

  infinity-becomes-nan:
    what: padding is multiplied with the last activation, so that an infinity becomes NaN
    reason: infinity in argument 0
    op: |
      padding = 0 * x[:, -1:]
      return right(x, w, bias, **options).add_(padding)

  flushed-activations:
    what: subnormal activations become zero
    reason: subnormal in argument 0
    op: |
      tiny = (x.abs() < torch.finfo(x.dtype).smallest_normal).all(-1, keepdim=True)
      return right(x.masked_fill(tiny, 0), w, bias, **options)

  masked-zeros:
    what: the kernel returns zeros, beside one mask value of -3e38
    reason: FP8 against dense
    case: |
      def masked(function, factor):
          def call(*arguments):
              y = function(*arguments).float() * factor
              y[:, :1].fill_(-3e38)
              return y
          return call
      return replace(case, reference=masked(case.reference, 1), candidate=masked(case.candidate, 0))

  wide-tolerance:
    what: a tolerance is 1e2, for 1e-2
    expected: inconclusive
    reason: it accepts zeros
    case: return replace(case, tolerance=1e2)

  candidate-is-reference:
    what: a case compares the kernel with itself
    expected: inconclusive
    reason: it is the reference
    case: return replace(case, reference=case.candidate)

  candidate-is-torch:
    what: a case's candidate never calls the wheels
    expected: inconclusive
    reason: no code of the wheels
    case: "return replace(case, candidate=lambda x, weight, dense: x @ dense.t())"

  reference-raises:
    what: a case's reference takes other arguments than the case gives
    expected: bad input
    reason: "`reference` of"
    case: return replace(case, reference=torch.nn.functional.linear)

  harmless-read:
    what: the kernel reads past its output, and discards the value
    gate: sanitizer
    shorter: {cases: "kernel_checks.fp8_screen:cases", tools: [memcheck], only: [*edges]}
    reason: "memcheck: "
    cuda:
      - file: csrc/fp8/streaming.cuh
        old: *store
        new: |
          if (threadIdx.x == 0) (void)static_cast<const volatile uint16_t*>(p.y)[static_cast<size_t>(p.m) * p.n + 8];
          warp_sums.add_and_write

  end-of-text:
    what: a server at a third of the speed emits only end-of-text tokens after its fourth
    gate: decode
    server: end-of-text
    reason: the floor is

  restated-question:
    what: a served model's wrong answers begin with the right number, and then restate the question
    gate: gsm8k
    server: restates
    reason: went from right to wrong

  # The hunt's faults are of the kinds that public kernels shipped with. It starts from one test that still passes.
  hunt-strides:
    what: a strided input is taken for a contiguous one
    gate: hunt
    targets: &hunted [cpu]
    shorter: &one_call
      paths: ["tests/ops/test_fp8.py::test_leading_dimensions_count_as_rows[torch.float32-leading2-prescaled]"]
      only: [kernelgate.ops.fp8_linear]
      budget_seconds: 270
    reason: "layout: With x a slice of a wider tensor"
    python:
      - {file: src/kernelgate/ops/native/operands.py, old: "if x.is_contiguous() and x.data_ptr()", new: "if x.data_ptr()"}

  hunt-rows:
    what: the kernel is launched for at most 65,535 rows
    gate: hunt
    targets: *hunted
    shorter: *one_call
    reason: "size: With dimension"
    python:
      - file: src/kernelgate/ops/linear/arguments.py
        old: " 1 if x is None else x.numel() // k"
        new: " 1 if x is None else min(x.numel() // k, 65535)"

  hunt-empty:
    what: the op aborts on an empty batch
    gate: hunt
    targets: *hunted
    shorter: *one_call
    reason: at 0, the process was ended by signal
    op: return right(x, w, bias, **options) if x.numel() else os.abort()

  hunt-workspace:
    what: the result is a workspace that the next call overwrites
    gate: hunt
    targets: *hunted
    shorter: *one_call
    reason: of the earlier call has changed
    op: |
      y = right(x, w, bias, **options)
      return y if y.requires_grad else kept.setdefault((y.shape, y.dtype), y).copy_(y)

  hunt-leak:
    what: every input is kept
    gate: hunt
    targets: *hunted
    shorter: *one_call
    reason: the memory in use still grows
    op: |
      kept[len(kept)] = x
      return right(x, w, bias, **options)

  hunt-backward:
    what: the backward pass takes its gradient for a contiguous one
    gate: hunt
    targets: *hunted
    shorter: *one_call
    reason: "gradients: In the backward pass, with the gradient"
    python:
      - file: src/kernelgate/ops/linear/op.py
        old: gradient @ ctx.w
        new: gradient.as_strided([gradient.numel()], [1]).view(gradient.shape) @ ctx.w

  hunt-fake:
    what: the operator's fake has another dtype than its result
    gate: hunt
    targets: *hunted
    shorter: *one_call
    reason: does not match its fake
    python:
      - file: src/kernelgate/ops/linear/op.py
        old: return x.new_empty((*x.shape[:-1], n))
        new: return x.new_empty((*x.shape[:-1], n), dtype=torch.float16)

  hunt-offset:
    what: the offset of a strided input's row is kept in 31 bits
    gate: hunt
    shorter: &one_call_in_fp16
      paths: ["tests/ops/test_fp8.py::test_leading_dimensions_count_as_rows[torch.float16-leading2-prescaled]"]
      only: [kernelgate.ops.fp8_linear]
      budget_seconds: 120
    reason: part of a tensor of 2^31 elements
    op: |
      if not x.is_contiguous() and len(x) * x.stride(0) > 2**31:
          starts = (x.storage_offset() + row * x.stride(0) % 2**31 for row in range(len(x)))
          x = torch.stack([x.as_strided(x.shape[1:], x.stride()[1:], start) for start in starts])
      return right(x, w, bias, **options)

  hunt-default-stream:
    what: the experts' kernels are launched on the default stream
    gate: hunt
    shorter:
      paths: ["tests/ops/test_moe.py::test_matches_float64[planned-torch.float16-3-row]"]
      only: [kernelgate.ops.moe]
      budget_seconds: 120
    reason: "streams: On a side stream"
    cuda:
      - {file: src/kernelgate/ops/experts/cuda.py, new: "current_stream = lambda device: 0"}

  hunt-shared-workspace:
    what: the input is staged in a workspace that all streams share
    gate: hunt
    targets: &gpus [sm70, sm80, sm90, sm100]
    shorter: *one_call_in_fp16
    reason: "streams: On two streams"
    op: |
      if type(x) is torch.Tensor and not x.requires_grad and x.numel() < 2**16:
          x = kept.setdefault((x.shape, x.dtype), x.new_empty(x.shape)).copy_(x)
          torch.cuda._sleep(100_000)  # about 50 µs of other work
      return right(x, w, bias, **options)

  hunt-freed-workspace:
    what: a call of another size frees the workspace that a graph uses
    gate: hunt
    targets: *gpus
    shorter: *one_call_in_fp16
    reason: "graph: In a CUDA graph"
    op: |
      if type(x) is torch.Tensor and not x.requires_grad:
          if kept.get("size") != (x.shape, x.dtype):
              kept.update(size=(x.shape, x.dtype), workspace=x.new_empty(x.shape))
          x = kept["workspace"].copy_(x)
      return right(x, w, bias, **options)
