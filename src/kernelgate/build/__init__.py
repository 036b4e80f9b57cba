"""From sources to reproducible wheels."""
