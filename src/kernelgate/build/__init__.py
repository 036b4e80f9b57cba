"""Locks, toolchains, container engines and reproducible wheels."""
