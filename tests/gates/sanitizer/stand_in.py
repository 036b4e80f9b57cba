"""compute-sanitizer and CUPTI for a machine without a GPU.

The tool runs the program, and says what the real one once said: logs/ is from version 2025.3.1 on an H200.
"""

import subprocess

# `launch` tells the subscriber of a launch, laid out as in NVIDIA's cupti_callbacks.h.
CUPTI = """
struct call { int site; const char *function; void *parameters; int *status; const char *kernel; };
static void (*listener)(void *, int, unsigned, const void *);
int cuptiSubscribe(void **handle, void *callback, void *data) { listener = callback; return 0; }
int cuptiUnsubscribe(void *handle) { listener = 0; return 0; }
int cuptiEnableCallback(unsigned on, void *handle, int domain, unsigned id) { return 0; }
void launch(const char *kernel, int status) {
  for (int site = 0; listener && site < 2; site++)
    listener(0, 1, 307, &(struct call){site, "cuLaunchKernel", 0, site ? &status : 0, kernel});
}
"""
PROGRAM = """#!/bin/bash
[[ $1 == --version ]] && { echo "Version 2025.3.0.0 (build 1)"; exit; }
here=$(dirname "$0") tool=${1#--tool=}
echo "$PYTORCH_NO_CUDA_MEMORY_CACHING $*" >"$here/$tool.call"
while [[ $1 == --* ]]; do [[ $1 == --log-file=* ]] && log=${1#*=} log=${log//%%/%}; shift; done
[[ -e $here/$tool.hangs ]] && sleep 600
cp "$here/$tool.says" "$log"
exec "$@"
"""


def install(folder):
    folder.mkdir(parents=True)
    (folder / "compute-sanitizer").write_text(PROGRAM)
    (folder / "compute-sanitizer").chmod(0o755)
    return folder


def install_cupti(packages):
    (folder := packages / "nvidia/cu13/lib").mkdir(parents=True)
    compiler = ["gcc", "-shared", "-fPIC", "-xc", "-", "-o", folder / "libcupti.so.13"]
    subprocess.run(compiler, input=CUPTI.encode(), check=True)
