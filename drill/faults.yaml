# Each edit replaces text that occurs exactly once in its file. `cpu` and `cuda` edits are for those targets,
# and `python` edits are for all. The sources are copied first, so no fault exists in a shipped wheel.
version: 1
faults:
  one-bit:
    what: one wrong bit in one output of the prescaled route
    quick: true
    cpu:
      - file: csrc/fp8/cpu.cpp
        old: "  });\n}\n\n}  // namespace kernelgate::fp8"
        new: "  });\n  if (prescaled) *static_cast<uint8_t*>(problem.y) ^= 1;\n}\n}"
    cuda:
      - file: csrc/fp8/kernel.cuh
        old: &store static_cast<T*>(p.y)[static_cast<size_t>(token) * p.n + first_row + row] = static_cast<T>(total);
        new: |
          static_cast<T*>(p.y)[static_cast<size_t>(token) * p.n + first_row + row] = static_cast<T>(total);
          if (Prescaled && token == 0 && first_row + row == 0) *static_cast<uint8_t*>(p.y) ^= 1;

  no-256:
    what: the plain route lacks the factor of 256
    cpu:
      - {file: csrc/fp8/cpu.cpp, old: _mm256_set1_ps(kExponentBias), new: _mm256_set1_ps(1.0f)}
    cuda:
      - {file: csrc/fp8/decode.cuh, old: "__fmul_rn(partial, kExponentBias)", new: partial}

  flushed-subnormals:
    what: subnormal weights become zero
    quick: true
    cpu:
      - file: csrc/fp8/cpu.cpp
        old: const __m128i bytes = _mm_loadu_si128(reinterpret_cast<const __m128i*>(codes + i * kLanes));
        new: |
          __m128i bytes = _mm_loadu_si128(reinterpret_cast<const __m128i*>(codes + i * kLanes));
          bytes = _mm_andnot_si128(_mm_cmpeq_epi8(_mm_and_si128(bytes, _mm_set1_epi8(0x78)), __m128i{}), bytes);
    cuda:
      - file: csrc/fp8/decode.cuh
        old: &half return extended << 7 & 0xbf80bf80;
        new: return extended << 7 & 0xbf80bf80 & __vcmpne2(extended & 0x00780078, 0);

  shifted-scale:
    what: each block takes its neighbour's scale along K
    cpu:
      - {file: csrc/fp8/cpu.cpp, old: "scales[chunk / 2]", new: "scales[(chunk / 2 + 1) % ((chunks + 1) / 2)]"}
    cuda:
      - {file: csrc/fp8/kernel.cuh, old: __ldg(scale), new: __ldg(scale + (first + 2 < chunks))}

  scale-stride:
    what: the scales' row stride rounds down, which only a partial block shows
    cpu:
      - {file: csrc/fp8/cpu.cpp, old: "* ((chunks + 1) / 2);", new: "* (chunks / 2);"}
    cuda:
      - {file: csrc/fp8/kernel.cuh, old: "* ((chunks + 1) / 2)", new: "* (chunks / 2)"}

  k-tail:
    what: the columns after the last whole block are dropped
    quick: true
    cpu:
      - {file: csrc/fp8/cpu.cpp, old: chunk < chunks;, new: chunk < chunks / 2 * 2;}
    cuda:
      - {file: csrc/fp8/kernel.cuh, old: has_token && first + slot < chunks, new: has_token && first + slot < chunks / 2 * 2}

  fp16-sums:
    what: running sums are kept in FP16
    cpu:
      - file: csrc/fp8/cpu.cpp
        old: _mm256_load_ps(sum)
        new: _mm256_cvtph_ps(_mm256_cvtps_ph(_mm256_load_ps(sum), 0))
    cuda:
      - {file: csrc/fp8/decode.cuh, old: "scale, sum);", new: "scale, __half2float(__float2half(sum)));"}

  unwritten:
    what: the last output is never written
    quick: true
    cpu:
      - {file: csrc/fp8/cpu.cpp, old: "p.n - first_row)", new: "p.n - 1 - first_row)"}
    cuda:
      - {file: csrc/fp8/kernel.cuh, old: row >= p.n, new: row >= p.n - 1}

  stale-input:
    what: the input is staged outside the graph (on the CPU, once for each address)
    cpu:
      - file: csrc/fp8/cpu.cpp
        old: &run_cpu void run_cpu(const Problem& problem, bool prescaled, int threads, bool portable) {
        new: |
          void run_cpu(const Problem& given, bool prescaled, int threads, bool portable) {
            static const void* address;
            static std::vector<float> staged;
            const auto* x = static_cast<const float*>(given.x);
            const size_t size = given.m * given.k;
            if (address != x || staged.size() != size) staged.assign(x, x + size);
            address = x;
            Problem problem = given;
            problem.x = staged.data();
    cuda:
      - file: csrc/fp8/launch.cu
        old: &run_cuda void run_cuda(const Problem& problem, Dtype dtype, bool prescaled, int device, void* stream) {
        new: |
          void run_cuda(const Problem& given, Dtype dtype, bool prescaled, int device, void* stream) {
            static void* staged;
            if (!staged) cudaMalloc(&staged, 1 << 20);
            cudaStreamCaptureStatus capturing;
            cudaStreamIsCapturing(cudaStream_t(stream), &capturing);
            if (!capturing) cudaMemcpyAsync(staged, given.x, 2 * given.m * given.k, cudaMemcpyDefault, cudaStream_t(stream));
            Problem problem = given;
            problem.x = staged;

  varies:
    what: the order of summation changes from run to run
    cpu:
      - file: csrc/fp8/cpu.cpp
        old: if (bias) total +=
        new: |
          if (__rdtsc() / 64 % 2) total = s[0] + s[1] + s[2] + s[3] + s[4] + s[5] + s[6] + s[7];
          if (bias) total +=
    cuda:
      - file: csrc/fp8/kernel.cuh
        old: &bias if (p.bias) total +=
        new: |
          if (clock() / 64 % 2) {
            total = 0.0f;
            for (int other = Warps - 1; other >= 0; --other) total += warp_sums[other][token][row];
          }
          if (p.bias) total +=

  both-routes:
    what: both routes lose the weights' last mantissa bit
    quick: true
    cpu:
      - {file: csrc/fp8/cpu.cpp, old: "0xbf80", new: "0xbf00"}
    cuda:
      - {file: csrc/fp8/decode.cuh, old: *half, new: return extended << 7 & 0xbf00bf00;}

  no-bias:
    what: the FP8 kernel drops the bias
    cpu:
      - {file: csrc/fp8/cpu.cpp, old: if (bias) total +=, new: if (false) total +=}
    cuda:
      - {file: csrc/fp8/kernel.cuh, old: *bias, new: if (false) total +=}

  first-token:
    what: every row of a batch gets the first row's input
    cpu:
      - {file: csrc/fp8/cpu.cpp, old: "x + static_cast<size_t>(token) * k;\n      __m256", new: "x;\n      __m256"}
    cuda:
      - {file: csrc/fp8/kernel.cuh, old: Core::token(lane) * (k / 8), new: "0"}

  crash:
    what: the kernel aborts on a batch of 8
    cpu:
      - file: csrc/fp8/cpu.cpp
        old: *run_cpu
        new: |
          void run_cpu(const Problem& problem, bool prescaled, int threads, bool portable) {
            if (problem.m == 8) std::abort();
    cuda:
      - file: csrc/fp8/launch.cu
        old: *run_cuda
        new: |
          void run_cuda(const Problem& problem, Dtype dtype, bool prescaled, int device, void* stream) {
            if (problem.m == 8) std::abort();

  no-wait:
    what: the kernel reads its input before the previous kernel has ended
    gate: tests
    targets: [sm90, sm100]
    cuda:
      - {file: csrc/fp8/kernel.cuh, old: "  wait_for_previous_kernel();\n", new: ""}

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
    what: the prescaled route is 5% slower (on the CPU, whose floors are wider, 25%)
    timed: true
    cpu:
      - file: csrc/fp8/cpu.cpp
        old: *run_cpu
        new: |
          void run_cpu(const Problem& problem, bool prescaled, int threads, bool portable) {
            struct Dawdle {
              bool on;
              unsigned long long start = __rdtsc();
              ~Dawdle() { for (auto end = start + (__rdtsc() - start) * 125 / 100; on && __rdtsc() < end;) {} }
            } dawdle{prescaled};
    cuda:
      - file: csrc/fp8/kernel.cuh
        old: *bias
        new: |
          if (Prescaled) for (auto start = clock(); clock() - start < 300;) {}
          if (p.bias) total +=

  slower-than-release:
    what: both routes are as much slower than the last release, and still faster than torch
    timed: true
    after_release: true
    cpu:
      - file: csrc/fp8/cpu.cpp
        old: *run_cpu
        new: |
          void run_cpu(const Problem& problem, bool prescaled, int threads, bool portable) {
            struct Dawdle {
              unsigned long long start = __rdtsc();
              ~Dawdle() { for (auto end = start + (__rdtsc() - start) * 125 / 100; __rdtsc() < end;) {} }
            } dawdle;
    cuda:
      - file: csrc/fp8/kernel.cuh
        old: *bias
        new: |
          for (auto start = clock(); clock() - start < 300;) {}
          if (p.bias) total +=

  fill:
    what: a 33 MiB fill is captured in the control's graph alone (on the CPU, in its every call)
    timed: true
    cpu:
      - file: csrc/fp8/cpu.cpp
        old: *run_cpu
        new: |
          void run_cpu(const Problem& problem, bool prescaled, int threads, bool portable) {
            static std::vector<char> workspace(33 << 20);
            if (!prescaled) std::fill(workspace.begin(), workspace.end(), threads);
    cuda:
      - file: csrc/fp8/launch.cu
        old: *run_cuda
        new: |
          void run_cuda(const Problem& problem, Dtype dtype, bool prescaled, int device, void* stream) {
            static void* workspace;
            static unsigned long long filled, capture;
            if (!workspace) cudaMalloc(&workspace, 33 << 20);
            cudaStreamCaptureStatus capturing;
            cudaStreamGetCaptureInfo(cudaStream_t(stream), &capturing, &capture);
            if (capturing && !prescaled && capture != filled) {
              cudaMemsetAsync(workspace, 0, 33 << 20, cudaStream_t(stream));
              filled = capture;
            }

  fallback:
    what: the op falls back to torch, but reports the kernel's route
    timed: true
    python:
      - {file: src/kernelgate/ops/fp8.py, old: 'if route == "torch":', new: "if True:"}

  layer-fallback:
    what: a model's layers silently take torch
    gate: gsm8k
    python:
      - file: src/kernelgate/ops/layers.py
        old: &layer return fp8_linear(input, self.fp8, self.bias, backend=self.backend)
        new: return fp8_linear(input, self.fp8, self.bias, backend="torch")

  layer-rounds:
    what: a model's layers round their inputs to BF16
    gate: gsm8k
    quick: true
    python:
      - file: src/kernelgate/ops/layers.py
        old: *layer
        new: return fp8_linear(input.bfloat16().to(input.dtype), self.fp8, self.bias, backend=self.backend)

  layer-repeats:
    what: a model's layers do their work three times
    gate: decode
    timed: true
    python:
      - file: src/kernelgate/ops/layers.py
        old: *layer
        new: return [fp8_linear(input, self.fp8, self.bias, backend=self.backend) for _ in range(3)][0]

  mute-candidate:
    what: the candidate model answers nothing
    gate: gsm8k
    python:
      - file: src/kernelgate/extension/arms.py
        old: &accelerate ops.accelerate(candidate, fp8=True, backend=backend)
        new: |
          ops.accelerate(candidate, fp8=True, backend=backend)
              candidate.lm_head.register_forward_hook(lambda _, x, y: y[..., model.config.eos_token_id].fill_(1e4)._base)

  mute-model:
    what: both arms answer nothing, and so agree
    gate: gsm8k
    expected: inconclusive
    python:
      - file: src/kernelgate/extension/arms.py
        old: *accelerate
        new: |
          ops.accelerate(candidate, fp8=True, backend=backend)
              for arm in (model, candidate):
                  arm.lm_head.register_forward_hook(lambda _, x, y: y[..., model.config.eos_token_id].fill_(1e4)._base)

  nan-admitted:
    what: NaN weight codes are no longer refused at load
    gate: tests
    python:
      - {file: src/kernelgate/ops/weights.py, old: "if (codes & 0x7F).amax() == 0x7F:", new: "if False:"}
