"""Reproducible builds, GPU gates and evidence-bound releases for PyTorch CUDA extensions."""
