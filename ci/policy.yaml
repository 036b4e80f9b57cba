version: 1
gates:
  tests: {kind: tests}
channels:
  stable: {targets: [sm70, sm100]}
  hopper: {targets: [sm90]}
  rehearsal: {targets: [cpu]}
