// The plugin's Python face. It takes addresses and a stream, and links no libtorch: kernelgate.ops checks the tensors.
#include <pybind11/pybind11.h>

#include "bf16/launch.h"
#include "fp8/problem.h"

namespace py = pybind11;
using namespace kernelgate;

namespace {

// Raise it, here and in kernelgate/ops/plugins.py, when a signature, the packed layout or a cubin's name changes.
constexpr int kInterface = 2;

using Address = uintptr_t;

void* at(Address address) { return reinterpret_cast<void*>(address); }

fp8::Problem fp8_problem(Address x, Address weight, Address scales, Address bias, Address y, int m, int n, int k) {
  if (m < 1 || m > fp8::kMaxBatch || n < 1 || k < 1 || k % fp8::kChunkColumns) {
    throw py::value_error("the FP8 kernel takes 1 to 8 rows, and a width padded to a multiple of 64");
  }
  return {at(x), static_cast<uint8_t*>(at(weight)), static_cast<float*>(at(scales)), at(bias), at(y), m, n, k};
}

}  // namespace

PYBIND11_MODULE(_native, module) {
  module.attr("INTERFACE") = kInterface;
  module.attr("ARCHITECTURES") = KERNELGATE_ARCHITECTURES;

#ifdef KERNELGATE_CUDA
  module.def("fp8_cuda", [](Address x, Address weight, Address scales, Address bias, Address y, int m, int n, int k,
                            bool prescaled, bool bfloat16, int device, Address stream) {
    fp8::run_cuda(fp8_problem(x, weight, scales, bias, y, m, n, k),
                  bfloat16 ? fp8::Dtype::kBFloat16 : fp8::Dtype::kFloat16, prescaled, device, at(stream));
  });
  module.def("bf16_load", [](const std::string& cubin_path, const std::string& name) {
    return reinterpret_cast<Address>(bf16::load(cubin_path, name));
  });
  module.def("bf16_cuda", [](Address x, Address weight, Address bias, Address y, int m, int n, int k, int device,
                             Address stream, Address kernel, int rows, int tokens, int warps, int prefetch_rows,
                             int prefetch_columns) {
    bf16::run(at(kernel), {at(x), at(weight), at(bias), at(y), m, n, k, prefetch_rows, prefetch_columns},
              {rows, tokens, warps}, device, at(stream));
  });
#else
  module.def(
      "fp8_cpu",
      [](Address x, Address weight, Address scales, Address bias, Address y, int m, int n, int k, bool prescaled,
         int threads, bool portable) {
        fp8::run_cpu(fp8_problem(x, weight, scales, bias, y, m, n, k), prescaled, threads, portable);
      },
      py::call_guard<py::gil_scoped_release>());
#endif
}
