"""The flake, whose derivations run kernelgate's own build code, with no nixpkgs and no network."""
