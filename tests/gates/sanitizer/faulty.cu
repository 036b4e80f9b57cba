// Kernels with one fault each, and a right one. The files in logs/ are what compute-sanitizer said of them.
#include <cuda_runtime.h>

__global__ void right(const float* x, float* y, int n) {
  __shared__ float tile[64];
  const int i = threadIdx.x;
  tile[i] = i < n ? x[i] : 0;
  __syncthreads();
  if (i < n) y[i] = tile[63 - i];
}

__device__ __noinline__ void store(float* y, int i, float value) { y[i] = value; }

__global__ void writes_past_end(const float* x, float* y, int n) {
  if (threadIdx.x == 0) store(y, n + 24, x[0]);
}

__global__ void reads_its_output(const float* x, float* y, int n) {
  if (threadIdx.x < 2) y[threadIdx.x] += x[threadIdx.x];
}

__global__ void races_in_block(const float* x, float* y, int n) {
  __shared__ float tile[64];
  tile[threadIdx.x] = x[threadIdx.x];
  y[threadIdx.x] = tile[63 - threadIdx.x];
}

__global__ void races_in_warp(const float* x, float* y, int n) {
  __shared__ float tile[64];
  tile[threadIdx.x] = x[threadIdx.x];
  y[threadIdx.x] = tile[threadIdx.x ^ 1];
}

__global__ void syncs_wrong_lanes(const float* x, float* y, int n) {
  const unsigned mask = __ballot_sync(~0u, threadIdx.x < n / 4);
  if (threadIdx.x <= n / 4) {
    y[threadIdx.x] = x[threadIdx.x];
    __syncwarp(mask);
    y[threadIdx.x] += 1;
  }
}

__global__ void crashes(const float* x, float* y, int n) {
  if (threadIdx.x == 0) y[size_t(n) << 30] = x[0];
}

// x and y hold 64 numbers.
extern "C" void launch(int number, const float* x, float* y, cudaStream_t stream) {
  void (*kernels[])(const float*, float*, int) = {
      right, reads_its_output, races_in_block, races_in_warp, syncs_wrong_lanes, writes_past_end, crashes};
  kernels[number]<<<1, 64, 0, stream>>>(x, y, 64);
}
