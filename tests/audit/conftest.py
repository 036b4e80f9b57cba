import base64
import hashlib
import zipfile

import pytest

from tests.extensions import toolchain

SOURCES = {
    "common.cu": "namespace demo { __global__ void common(float* x) { x[threadIdx.x] += 1; } }",
    "ampere.cu": "template <int N> __global__ void ampere(float* x) { *x = N; }\n"
    "template __global__ void ampere<3>(float*);",
    "stub.cu": "__global__ void stub(float* x) {\n#if __CUDA_ARCH__ >= 900\n*x = 1;\n#endif\n}\n"
    "__global__ void idle() {}",
    "spill.cu": "__global__ void spill(float* x, int n) {\n"
    "float a[64]; for (int i = 0; i < n; i++) a[i % 64] = x[i]; *x = a[n % 64]; }",
    "asserts.cu": "#include <cassert>\n__global__ void checked(int n) { assert(n > 0); }",
    "own.cpp": "#include <stdexcept>\n#include <string>\n"
    "void own(const std::string& text) { throw std::runtime_error(text); }",
    "abi.cpp": "#include <string>\nnamespace c10 { void fail(const std::string&); }\n"
    "const char* f() { c10::fail(__FILE__); return __FILE__; }",
}
SCRIPT = """
cu() { nvcc -w -Wno-deprecated-gpu-targets -Xcompiler -fPIC "${@:1:3}" $(printf -- '-gencode %s ' "${@:4}"); }
for_() { for code in "$@"; do echo "arch=compute_${code#*_},code=$code"; done; }
cu -c common.cu -o=common.o $(for_ sm_70 sm_90)
cu -c common.cu -o=ptx.o $(for_ sm_70 compute_70)
cu -c ampere.cu -o=ampere.o $(for_ sm_80 sm_90a compute_90a)
cu -c stub.cu -o=stub.o $(for_ sm_70 sm_90)
cu -fatbin common.cu -o=family.fatbin $(for_ sm_100f)
cu -fatbin common.cu -o=specific.fatbin $(for_ sm_100a compute_100a)
cu -cubin spill.cu -o=hopper.cubin $(for_ sm_90a)
cu -cubin spill.cu -o=blackwell.cubin $(for_ sm_100)
g++ -shared common.o ampere.o -o mixed.so
g++ -shared ptx.o -o ptx.so
g++ -shared stub.o -o stub.so
echo 'int torch;' | gcc -shared -xc - -Wl,-soname,libtorch_cpu.so -o libtorch_cpu.so
g++ -shared -fPIC -D_GLIBCXX_USE_CXX11_ABI=0 "$PWD/abi.cpp" libtorch_cpu.so -o old_abi.so
g++ -shared -fPIC abi.cpp -o new_abi.so
for abi in 0 1; do g++ -shared -fPIC -static-libstdc++ -D_GLIBCXX_USE_CXX11_ABI=$abi own.cpp -o static_$abi.so; done
mkdir "my sources" && cp asserts.cu "my sources"
nvcc -ptx -arch=sm_90 "$PWD/my sources/asserts.cu" -o asserts.ptx
ptxas -arch=sm_90 asserts.ptx -o asserts.cubin
fatbinary -64 --compress-all --create=assert_in_ptx.fatbin --image3=kind=ptx,sm=90,file=asserts.ptx
fatbinary -64 --compress-all --create=assert_in_cubin.fatbin --image3=kind=elf,sm=90,file=asserts.cubin
nvcc -cubin -arch=sm_90 -lineinfo "$PWD/common.cu" -o lines.cubin
nvcc -fatbin -rdc=true -gencode arch=compute_90,code=lto_90 common.cu -o ir.fatbin
ptxas -arch=sm_100f asserts.ptx -o family.cubin
ar rc static.a common.o ampere.o
for file in family.fatbin hopper.cubin; do
  g++ -shared -Wl,-z,noexecstack,-b,binary,$file,-b,elf64-x86-64 -o $file.so
done
"""


@pytest.fixture(scope="session")
def compiled(tmp_path_factory):
    """A folder of real libraries, fatbins and cubins."""
    folder = tmp_path_factory.mktemp("compiled")
    for name, text in SOURCES.items():
        (folder / name).write_text(text)
    assert toolchain().run(["bash", "-ec", SCRIPT], cwd=folder) == 0
    return folder


@pytest.fixture
def wheel(tmp_path):
    """Packs files into a wheel. Its RECORD describes `recorded`, which is those files unless given."""

    def pack(files, name="demo-1.0-cp311-cp311-manylinux_2_28_x86_64.whl", recorded=None):
        metadata = {"demo-1.0.dist-info/WHEEL": b"Wheel-Version: 1.0\nTag: py3-none-any\n"}
        rows = [
            f"{path},sha256={base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip('=')},{len(data)}"
            for path, data in ((recorded or files) | metadata).items()
        ]
        with zipfile.ZipFile(tmp_path / name, "w", zipfile.ZIP_DEFLATED) as archive:
            for path, data in (files | metadata).items():
                archive.writestr(path, data)
            archive.writestr("demo-1.0.dist-info/RECORD", "\r\n".join(rows))
        return tmp_path / name

    return pack
