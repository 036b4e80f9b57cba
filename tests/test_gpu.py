"""The real nvidia-ml-py, on a stand-in for the driver's library."""

import os
import subprocess
import sys

import pytest

LIBRARY = """
#include <string.h>
int nvmlInitWithFlags(unsigned flags) { return INIT; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, void** handle) { *handle = (void*)(long)index; return FIND; }
int nvmlDeviceGetCudaComputeCapability(void* gpu, int* major, int* minor) { *major = 7; return *minor = 0; }
int nvmlDeviceGetName(void* gpu, char* name, unsigned size) { strcpy(name, "Tesla V100"); return 0; }
int nvmlDeviceGetMigMode(long gpu, unsigned* now, unsigned* next) { *now = gpu == 1; return gpu ? 0 : 3; }
int nvmlSystemGetDriverVersion(char* version, unsigned size) { strcpy(version, "570.86.15"); return 0; }
"""
DRIVER_NOT_LOADED, NO_SUCH_INDEX = 9, 2


V100 = "Gpu(name='Tesla V100', capability='7.0', driver='570.86.15', mig={})"


@pytest.mark.parametrize(
    ("init", "find", "chosen", "expected"),
    [
        (0, 0, "", V100.format(False)),  # card 0 does not know MIG, card 1 is split, and card 2 is whole
        (0, 0, "1,2", V100.format(True)),
        (0, 0, "2,1", V100.format(False)),
        (0, 0, "MIG-c7384736-a75d-5afc-978f-d2f1294409fd", V100.format(True)),
        (DRIVER_NOT_LOADED, 0, "", "None"),
        (0, NO_SUCH_INDEX, "", "None"),
    ],
)
def test_the_first_gpu(tmp_path, init, find, chosen, expected):
    options = ["-shared", "-fPIC", f"-DINIT={init}", f"-DFIND={find}", "-o", tmp_path / "libnvidia-ml.so.1"]
    subprocess.run(["gcc", "-xc", "-", *options], input=LIBRARY.encode(), check=True)
    command = [sys.executable, "-c", "from kernelgate.gpu import first_gpu; print(first_gpu())"]
    variables = {"LD_LIBRARY_PATH": str(tmp_path), "CUDA_VISIBLE_DEVICES": chosen}
    assert subprocess.check_output(command, env=os.environ | variables, text=True).strip() == expected
