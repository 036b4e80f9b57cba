from setuptools import setup
from torch.utils.cpp_extension import BuildExtension, CUDAExtension

setup(
    name="scale-add",
    version="0.1.0",
    description="alpha * x + y in one CUDA kernel",
    packages=["scale_add"],
    python_requires=">=3.11",
    install_requires=["torch"],
    ext_modules=[CUDAExtension("scale_add._C", ["csrc/binding.cpp", "csrc/kernel.cu"])],
    cmdclass={"build_ext": BuildExtension},
)
