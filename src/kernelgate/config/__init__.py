"""The formats of ci/matrix.yaml and ci/policy.yaml."""
