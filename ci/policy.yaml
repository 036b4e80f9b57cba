# yaml-language-server: $schema=../schemas/policy.schema.json
version: 1

# docs/shipping/gates.md explains each setting, and docs/reference/drill.md the measured noise behind the limits.
gates:
  audit: {kind: audit}

  tests:
    kind: tests
    paths: [tests/ops]
    emulated_paths: [tests/ops/test_fp8_cpu.py]
    args: [--confcutdir=tests/ops, --import-mode=importlib]
    env: {USE_HUB_KERNELS: "0"}  # or transformers would fetch kernels of its own for a model on a GPU
    may_skip: ["mark:on(cpu)"]
    overrides:
      sm70: {may_skip: ["mark:on(cpu)", "mark:on(bfloat16)", "mark:on(cutedsl)"]}
      sm80: {may_skip: ["mark:on(cpu)", "mark:on(cutedsl)"]}
      cpu: {may_skip: ["mark:on(cuda)", "mark:on(cutedsl)"]}

  hunt:
    kind: hunt
    paths:
      - &rows tests/ops/test_fp8.py::test_leading_dimensions_count_as_rows
      - &strides tests/ops/test_fp8.py::test_strided_misaligned_and_aliased_operands
      - &gradients tests/ops/test_fp8.py::test_gradients_reach_x
      - &four_bits tests/ops/test_fp4.py::test_linear_takes_fp8_and_any_leading_axes
      - &routed tests/ops/test_moe.py::test_results_repeat
    args: [--confcutdir=tests/ops, --import-mode=importlib]
    env: {OMP_NUM_THREADS: "1"}
    budget_seconds: 180  # a GPU has more probes, and each process starts CUDA anew
    overrides:
      cpu:  # on a GPU the last test would go first, and it reaches no kernel of ours
        paths: [*rows, *strides, *gradients, *four_bits, *routed,
          tests/ops/test_moe.py::test_gradients_reach_x_the_routing_weights_and_the_biases]
        budget_seconds: 40

  screen:
    kind: screen
    probe_seconds: 0  # the hunt probes these kernels
    cases: kernel_checks.fp8_screen:cases
    speed:
      prescaled against plain: {total: 0.97, ceiling: 1.5, same_nodes: true}
      FP8 against dense: {total: 1.2}
    overrides:
      sm90:
        speed:
          prescaled against plain: {total: 0.97, ceiling: 1.5, same_nodes: true}
          FP8 against dense: {total: 2.2}
      cpu:  # often a shared virtual machine: one thread, and wider floors
        env: &one_thread {OMP_NUM_THREADS: "1"}
        rounds: 40
        release_floor: 0.9
        speed:
          prescaled against plain: {total: 0.9, ceiling: 1.5}
          FP8 against dense: {total: 1.2}

  screen-batches:
    kind: screen
    probe_seconds: 0
    cases: kernel_checks.fp8_batches:cases
    trials: 8
    speed:  # for chips that have not been measured
      up to 16 tokens: {each: 0.9}
      17 to 64 tokens: {each: 0.5}
      65 to 256 tokens: {each: 0.25}
      prefill: {each: 0.4}
      one more token: {each: 0.5}
    overrides:
      sm90:
        speed:
          up to 16 tokens: {each: 1.3}
          17 to 64 tokens: {each: 0.8}
          65 to 256 tokens: {each: 0.6}
          prefill: {each: 0.5}
          one more token: {each: 0.667}
      cpu:
        env: *one_thread
        trials: 2
        release_floor: 0.9
        speed:
          up to 16 tokens: {each: 0.5}
          17 to 64 tokens: {each: 0.5}
          65 to 256 tokens: {each: 0.5}
          prefill: {each: 0.5}
          one more token: {each: 0.4}

  screen-experts:
    kind: screen
    probe_seconds: 0
    cases: kernel_checks.experts_screen:cases
    trials: 8
    speed:  # it fails a call that falls back to torch. The last release sets the real limit.
      experts against torch: {each: 1.5}
    overrides:
      cpu: {env: *one_thread, trials: 2, release_floor: 0.9}

  screen-fp4:
    kind: screen
    probe_seconds: 0
    cases: kernel_checks.fp4_screen:cases
    trials: 4
    speed:  # as for the experts
      4 bits against torch: {each: 1.5}
    overrides:
      cpu: {env: *one_thread, speed: {}}

  gsm8k:
    kind: gsm8k
    model: &large
      repo: HuggingFaceTB/SmolLM2-1.7B-Instruct
      revision: 31b70e2e869a7173562077fd711b654946d38674
      sha256: 8eac69446b948e55fda314718e5866b7d5aedc6f96a68ddb75e387c14dad27d1
    arms: kernel_checks.arms:fp8
    routes: [prescaled, plain]
    min_score: 0.25
    overrides:
      # The small model gets about 1 of 64 right, so its verdict rests on KL and on parseable answers.
      sm90:
        model: &small
          repo: HuggingFaceTB/SmolLM2-135M-Instruct
          revision: 12fd25f77366fa6b3b4b768ec3050bf629380bac
          sha256: 326d66cd386d0d10fb16cea2a6b5f95c9de0c6b470e58351a0f99c59715bfa7c
        batch: 8
        min_score: 0
        max_kl: 1e-4
      cpu:
        model: *small
        dtype: float32
        questions: 16
        batch: 8
        env: {OMP_WAIT_POLICY: passive}
        kl_tokens: 128
        min_score: 0
        max_kl: 1e-7

  decode:
    kind: decode
    model: *large
    arms: kernel_checks.arms:fp8
    routes: [prescaled, plain]
    overrides:
      sm90: {model: *small, floor: 1.05}
      cpu:
        model: *small
        dtype: float32
        env: *one_thread
        prompt_tokens: 128
        new_tokens: 64
        release_floor: 0.9

  decode-batch:
    kind: decode
    targets: [sm70, sm80, sm90, sm100]
    model: *large
    arms: kernel_checks.arms:fp8
    routes: [prescaled, plain]
    batch: 16
    prompt_tokens: 128
    new_tokens: 128
    floor: 0.9
    first_token_floor: 0.5
    overrides:
      sm90: {model: *small, floor: 1.0}

  # The small model as a mixture of experts, on every target: the control copies an expert for each token that chose it.
  gsm8k-experts: &mixtures_answers
    kind: gsm8k
    <<: &mixture
      model: *small
      arms: kernel_checks.arms:experts
      routes: [experts]
      min_share: 0.195  # all 30 mixtures, beside 120 projections
    questions: 16
    shots: 1
    new_tokens: 128
    batch: 8
    min_score: 0
    overrides:
      sm90: {max_kl: 2e-4}  # twice gsm8k's, as this control also rounds each expert's output
      cpu:
        dtype: float32
        questions: 4
        new_tokens: 48
        batch: 4
        env: {OMP_WAIT_POLICY: passive}
        kl_tokens: 64
        max_kl: 1e-7

  gsm8k-fp4:
    <<: *mixtures_answers
    arms: kernel_checks.arms:fp4
    routes: [experts, fp4]
    min_share: 0.99

  decode-experts:
    kind: decode
    <<: *mixture
    prompt_tokens: 128
    new_tokens: 128
    overrides:
      sm90: {floor: 1.05}  # as for decode
      cpu:
        dtype: float32
        env: *one_thread
        prompt_tokens: 16
        new_tokens: 17
        floor: 0.9  # both arms spend much of a step in Python
        release_floor: 0.9

  screen-bf16:
    kind: screen
    probe_seconds: 0
    targets: [sm90, sm100]
    cases: kernel_checks.bf16_screen:cases
    trials: 32  # it has about 100 cases, which share ten kernels
    speed:
      admitted against cuBLAS: {each: 0.98}
    overrides:
      sm90:
        speed:
          admitted against cuBLAS: {each: 1.0}
          admitted in a model: {each: 0.95}  # timed alone, where these only tie

  gsm8k-bf16:
    kind: gsm8k
    targets: [sm90, sm100]
    model: *large
    dtype: bfloat16
    arms: kernel_checks.arms:bf16
    options: {backend: cutedsl}  # every layer, whatever the table admits
    routes: [cutedsl]
    min_score: 0.25
    max_kl: 1e-2
    min_top1: 0.9
    overrides:
      sm90: {model: *small, batch: 8, min_score: 0, max_kl: 6e-3}

  decode-bf16:
    kind: decode
    targets: [sm90, sm100]
    model: *large
    dtype: bfloat16
    arms: kernel_checks.arms:bf16
    routes: [cutedsl]
    min_share: 0.5  # the table leaves some layers to cuBLAS
    floor: 0.98
    overrides:
      sm90: {model: *small, floor: 1.03}

  # vLLM with our plugin, against the same with both switches off.
  gsm8k-vllm:
    kind: gsm8k
    targets: [sm90]
    model: *small
    routes: [cutedsl]
    min_share: 0.9  # the table leaves steps of 17 to 32 tokens, which hold a prompt's end, to cuBLAS
    min_score: 0
    max_kl: 1e-2  # five times gsm8k-bf16's noise, as the two compiled graphs may also round differently
    min_top1: 0.9
    env: &vllm_offline
      GLOO_SOCKET_IFNAME: lo
      NCCL_SOCKET_IFNAME: lo
      VLLM_HOST_IP: 127.0.0.1
      VLLM_NO_USAGE_STATS: "1"
      # These three would compile with nvcc, which the environment lacks.
      VLLM_BLOCKSCALE_FP8_GEMM_FLASHINFER: "0"
      VLLM_USE_DEEP_GEMM: "0"
      VLLM_USE_FLASHINFER_SAMPLER: "0"
    endpoints:
      environment: vllm
      start_together: true
      wheels_in_control: true
      counter: kernel_checks.routes:report_to
      min_calls: 60  # half of the 120 layers: a step that holds a whole prompt is vLLM's
      control:
        url: http://127.0.0.1:18100/v1
        command: &vllm_small [python, -m, vllm.entrypoints.cli.main, serve, "{model}", --config, ci/vllm/serve.yaml,
          "--port={port}"]
        contract: &eight_at_once {model: gated, concurrency: 8}
        env: &stock {KERNELGATE_FP8_BACKEND: torch, KERNELGATE_BF16_BACKEND: torch}
      candidate: {url: "http://127.0.0.1:18101/v1", command: *vllm_small, contract: *eight_at_once}

  # The model in block FP8, against the same values in BF16. No step holds over 32 tokens, so all are our kernel's.
  # The arms differ only in the order of their sums, so the limits are gsm8k-bf16's. vLLM's own FP8 would round the
  # activations, and hide a fault of that size.
  gsm8k-vllm-fp8:
    kind: gsm8k
    targets: [sm90]
    model: *small
    routes: [plain]
    min_score: 0
    max_kl: 6e-3
    min_top1: 0.9
    env: *vllm_offline
    endpoints:
      environment: vllm
      start_together: true
      wheels_in_control: true
      counter: kernel_checks.routes:report_to
      min_calls: 120  # every layer, in every step
      control:
        url: http://127.0.0.1:18104/v1
        command: [python, -m, kernel_checks.fp8_checkpoint, bf16, "{model}", --config, ci/vllm/serve.yaml,
          "--port={port}", --max-num-batched-tokens=32]
        contract: *eight_at_once
        env: *stock
      candidate:
        url: http://127.0.0.1:18105/v1
        command: [python, -m, kernel_checks.fp8_checkpoint, fp8, "{model}", --config, ci/vllm/serve.yaml,
          "--port={port}", --max-num-batched-tokens=32]
        contract: *eight_at_once

  decode-vllm:  # a Llama-8B's layers in FP8 with random weights, since a small model's step is the host's time
    kind: decode
    targets: [sm90]
    model: *small  # for its tokenizer
    routes: [plain]
    new_tokens: 128
    repeats: 15
    floor: 1.15  # half of the 30% gain that the plugin is meant to give
    env: *vllm_offline
    endpoints:
      environment: vllm
      start_together: true
      wheels_in_control: true
      counter: kernel_checks.routes:report_to
      min_calls: 128  # every layer, in every step
      control:
        url: http://127.0.0.1:18102/v1
        command: &vllm_large [python, -m, vllm.entrypoints.cli.main, serve, ci/vllm, --config, ci/vllm/serve.yaml,
          "--port={port}", "--tokenizer={model}", --load-format=dummy]
        contract: {model: gated}
        env: *stock
      candidate: {url: "http://127.0.0.1:18103/v1", command: *vllm_large, contract: {model: gated}}

  sanitizer:
    kind: sanitizer
    targets: [sm70, sm80, sm90, sm100]
    cases:
      - &every_kernel kernel_checks.fp8_batches:every_kernel
      - &fp8 kernel_checks.fp8_screen:cases
      - &fp8_batches kernel_checks.fp8_batches:cases
      - &every_experts_kernel kernel_checks.experts_screen:every_kernel
      - &experts kernel_checks.experts_screen:cases
      - &every_fp4_kernel kernel_checks.fp4_screen:every_kernel
      - &fp4 kernel_checks.fp4_screen:cases
      - kernel_checks.bf16_screen:cases
    # cuBLAS writes their sums with the copy engine, which initcheck does not see. Its false reports take minutes.
    skip: ["*FP4 256×4096×4096*"]
    cases_per_kernel: {racecheck: 2}  # it is by far the slowest tool
    minutes: 15
    overrides:
      sm70: &no_bf16
        cases: [*every_kernel, *fp8, *fp8_batches, *every_experts_kernel, *experts, *every_fp4_kernel, *fp4]
      sm80: *no_bf16

# The keys that may vouch for each target. `kernelgate keygen` prints an entry.
keys: {}

pypi: {}  # all of the stable channel: each target has a wheel name of its own

# One native wheel serves every Python, so a GPU gates it under one. Pull requests gate cpu under each.
hotfix_branches: ["release/*"]

channels:
  stable:
    targets: [sm70, sm100]
    platforms: [x86_64]
    python: [3.12]
    container_build: true
    container_gates: true
    verified_build: true
    pages: true
  ampere: {targets: [sm80], python: [3.12]}
  hopper: {targets: [sm90], python: [3.12], platforms: [x86_64]}
  # We have no Arm machine. Each wheel is audited, and must not fail under the emulator. The x86-64 builds are listed so
  # that the same sources must pass on an H100 and a CPU.
  arm:
    targets: [sm90, sm100, cpu]
    python: [3.12]
    platforms: [x86_64, aarch64]
    audit_only: [aarch64, sm100]
  rehearsal: {targets: [cpu], platforms: [x86_64]}
  rehearsal-arm: {targets: [cpu], python: [3.12], platforms: [aarch64]}  # on GitHub's Arm runner
