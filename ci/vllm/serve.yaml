# `vllm serve` in the policy's gates. It compiles and captures as by default, but only for the batches that they send.
host: 127.0.0.1
served-model-name: gated
dtype: bfloat16
max-model-len: 2048
max-num-batched-tokens: 2048
max-num-seqs: 8
cudagraph-capture-sizes: [1, 2, 4, 8]
# Two servers start at once, so neither can size its cache by what is free.
kv-cache-memory-bytes: 1073741824
gpu-memory-utilization: 0.01
disable-uvicorn-access-log: true
