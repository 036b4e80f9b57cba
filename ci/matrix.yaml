version: 1
python: [3.11, 3.12, 3.13]
targets:
  sm70: {gpu: V100, capability: 7.0, runner: [self-hosted, v100]}
  sm90: {gpu: H100 or H200, capability: 9.0, runner: [self-hosted, hopper]}
  sm100: {gpu: B200, capability: 10.0, runner: [self-hosted, b200]}
  cpu: {}
