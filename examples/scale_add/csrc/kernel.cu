#include <cstdint>

namespace {

constexpr int kThreads = 256;

__global__ void scale_add(const float* x, const float* y, float alpha, float* out, int64_t count) {
  const int64_t index = blockIdx.x * int64_t{kThreads} + threadIdx.x;
  if (index < count) out[index] = alpha * x[index] + y[index];
}

}  // namespace

cudaError_t launch_scale_add(const float* x, const float* y, float alpha, float* out, int64_t count,
                             cudaStream_t stream) {
  if (count == 0) return cudaSuccess;  // an empty grid is an error
  scale_add<<<(count + kThreads - 1) / kThreads, kThreads, 0, stream>>>(x, y, alpha, out, count);
  return cudaGetLastError();
}
