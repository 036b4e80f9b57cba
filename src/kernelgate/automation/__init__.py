"""nox sessions and GitHub workflows, generated from the matrix and the policy."""
