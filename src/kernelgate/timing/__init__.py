"""The one timer of the tuner, the gates and the benchmarks. It needs torch, and nothing of the pipeline."""
