# One command of the nix engine. Its output is a tar file of what the command wrote.
{ image, inputs }:
let
  prefix = "${builtins.storePath image}/opt/env";
  libc = "${prefix}/x86_64-conda-linux-gnu/sysroot/lib64";
in derivation {
  name = "kernelgate-job";
  system = "x86_64-linux";
  builder = "${libc}/ld-linux-x86-64.so.2";
  args = [ "--library-path" libc "${prefix}/bin/python" "-IB" "-Xutf8" "${builtins.storePath inputs}/nix_job.py" ];
  allowSubstitutes = false;
  preferLocalBuild = true;
}
