{
  description = "Reproducible wheels, one output for each variant of ci/matrix.yaml";
  outputs = { self }: { packages.x86_64-linux = import ./ci/nix/wheels.nix self; };
}
