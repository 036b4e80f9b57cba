# Written by `kernelgate lock`, as are the files beside it. Do not edit.
# The wheels of every variant. Each input is known by its digest alone, and `kernelgate flake` puts it in the store.
project:
let
  inherit (builtins) concatMap fromJSON listToAttrs mapAttrs readFile toJSON;
  plan = fromJSON (readFile ./plan.json);

  wheels = name: variant:
    let
      absent = what: "${what} is not in Nix's store. Run `${variant.command}`, and then this command again.";

      # Nix calls the filter only if the store has no folder of that name and digest.
      folder = name: sha256: builtins.path { inherit name sha256; path = ./.; filter = _: _: throw (absent name); };
      runner = folder "kernelgate-runner" plan.runner.sha256;
      code =
        if plan.code == null then builtins.path { name = "kernelgate-code"; path = project + "/src/kernelgate"; }
        else folder "kernelgate-code" plan.code;

      # The sandbox has no /lib64, so the runner's own loader starts its Python.
      libc = "${runner}/opt/env/x86_64-conda-linux-gnu/sysroot/lib64";
      python = "${runner}/opt/env/bin/python";
      inPython = name: arguments: attributes: derivation (attributes // {
        inherit name;
        system = "x86_64-linux";
        builder = "${libc}/ld-linux-x86-64.so.2";
        args = [ "--library-path" libc python "-IB" ] ++ arguments;
        allowSubstitutes = false;
        preferLocalBuild = true;
      });

      # Its builder runs only if the store has no file of that name and digest.
      locked = package: sha256: {
        name = sha256;
        value = inPython "${package.name}-locked" [ "-c" "import sys; sys.exit(sys.argv[1])" (absent package.name) ]
          { outputHash = sha256; outputHashAlgo = "sha256"; outputHashMode = "flat"; };
      };

      step = name: root: action: job: inPython name
        [ "${code}/sandbox/inside/nix_enter.py" root code "/code/kernelgate" "--" python "-m" "kernelgate.build.flake.steps" action ]
        {
          PYTHONPATH = "/code";
          PYTHONUTF8 = "1";
          job = toJSON (job // { inherit (variant) python torch; });
          passAsFile = [ "job" ];
        };

      lock = fromJSON (readFile (project + "/${variant.lock}"));
      image = step "kernelgate-image" runner "image" {
        inherit lock;
        inherit (variant) environment;
        files = listToAttrs (
          map (package: locked package package.sha256) lock.conda
          ++ concatMap (package: map (locked package) package.sha256) (lock.pip or [ ]));
      };
    in step name image "wheels" { inherit (variant) target lock; project = "${project}"; };
in mapAttrs wheels plan.variants
