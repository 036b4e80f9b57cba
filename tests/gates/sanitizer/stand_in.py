"""compute-sanitizer for a machine without a GPU. It runs the program, and says what the real one once said."""

import subprocess

# `launch` tells the subscriber of a launch, laid out as in NVIDIA's sanitizer_callbacks.h.
LIBRARY = """
struct launch { void *context, *stream, *handle, *module, *function; const char *name; };
struct node { void *graph; unsigned id; void *node; int type; struct launch launch; };
static void (*listener)(void *, int, unsigned, const void *);
int sanitizerSubscribe(void **handle, void *callback, void *data) { listener = callback; return 0; }
int sanitizerEnableCallback(unsigned on, void *handle, int domain, unsigned id) { return 0; }
void launch(const char *name, int in_graph) {
  struct node node = {.launch.name = name};
  if (listener) in_graph ? listener(0, 10, 4, &node) : listener(0, 5, 1, &node.launch);
}
"""
PROGRAM = """#!/bin/bash
[[ $1 == --version ]] && { echo "Version 2025.3.0.0 (build 1)"; exit; }
here=$(dirname "$0") tool=${1#--tool=}
echo "$PYTORCH_NO_CUDA_MEMORY_CACHING $*" >"$here/$tool.call"
while [[ $1 == --* ]]; do [[ $1 == --log-file=* ]] && log=${1#*=}; shift; done
[[ -e $here/$tool.hangs ]] && sleep 600
cp "$here/$tool.says" "$log"
exec "$@"
"""


def install(folder):
    folder.mkdir(parents=True)
    (folder / "compute-sanitizer").write_text(PROGRAM)
    (folder / "compute-sanitizer").chmod(0o755)
    compiler = ["gcc", "-shared", "-fPIC", "-xc", "-", "-o", folder / "libsanitizer-public.so"]
    subprocess.run(compiler, input=LIBRARY.encode(), check=True)
    return folder
