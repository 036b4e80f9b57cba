// CUDA kernels for planted.py. Each doubles x. None checks its launch, as many extensions do not.

__global__ void through_shared_memory(const float* x, float* y, long count) {
  extern __shared__ float tile[];
  const long at = blockIdx.x * long{blockDim.x} + threadIdx.x;
  if (at >= count) return;
  tile[threadIdx.x] = x[at];
  y[at] = 2 * tile[threadIdx.x];
}

__global__ void a_block_for_each_row(const float* x, float* y, long columns) {
  for (long at = threadIdx.x; at < columns; at += blockDim.x) {
    y[blockIdx.y * columns + at] = 2 * x[blockIdx.y * columns + at];
  }
}

extern "C" void flat(const float* x, float* y, long count, long bytes, cudaStream_t stream) {
  cudaFuncSetAttribute(through_shared_memory, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes);
  through_shared_memory<<<(count + 255) / 256, 256, bytes, stream>>>(x, y, count);
}

extern "C" void by_rows(const float* x, float* y, long rows, long columns, cudaStream_t stream) {
  a_block_for_each_row<<<dim3(1, rows), 128, 0, stream>>>(x, y, columns);
}
