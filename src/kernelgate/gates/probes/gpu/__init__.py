"""The probes that need a GPU."""
