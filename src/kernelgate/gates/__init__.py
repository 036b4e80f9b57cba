"""Gates: they measure installed wheels and record what they saw."""
