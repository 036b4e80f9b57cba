"""Locks, the environments and images made from them, and the engines that run commands in those."""
