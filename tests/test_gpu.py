"""The real nvidia-ml-py, on a stand-in for the driver's library."""

import os
import subprocess
import sys

import pytest

LIBRARY = """
#include <string.h>
int nvmlInitWithFlags(unsigned flags) { return INIT; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, void** handle) { return FIND; }
int nvmlDeviceGetCudaComputeCapability(void* gpu, int* major, int* minor) { *major = 7; return *minor = 0; }
int nvmlDeviceGetName(void* gpu, char* name, unsigned size) { strcpy(name, "Tesla V100"); return 0; }
int nvmlSystemGetDriverVersion(char* version, unsigned size) { strcpy(version, "570.86.15"); return 0; }
"""
DRIVER_NOT_LOADED, NO_SUCH_INDEX = 9, 2


@pytest.mark.parametrize(
    ("init", "find", "expected"),
    [
        (0, 0, "Gpu(name='Tesla V100', capability='7.0', driver='570.86.15')"),
        (DRIVER_NOT_LOADED, 0, "None"),
        (0, NO_SUCH_INDEX, "None"),
    ],
)
def test_the_first_gpu(tmp_path, init, find, expected):
    options = ["-shared", "-fPIC", f"-DINIT={init}", f"-DFIND={find}", "-o", tmp_path / "libnvidia-ml.so.1"]
    subprocess.run(["gcc", "-xc", "-", *options], input=LIBRARY.encode(), check=True)
    command = [sys.executable, "-c", "from kernelgate.gpu import first_gpu; print(first_gpu())"]
    found = subprocess.check_output(command, env=os.environ | {"LD_LIBRARY_PATH": str(tmp_path)}, text=True)
    assert found.strip() == expected
