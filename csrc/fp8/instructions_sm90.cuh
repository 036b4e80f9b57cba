// Hopper's instructions, by name: transaction barriers, the copy engine (TMA), clusters and wgmma.
// An address in shared memory is a 32-bit offset.
#pragma once

#include <cuda.h>
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>

namespace kernelgate::sm90 {

template <class Value>
__device__ __forceinline__ Value& shared_at(uint32_t address) {
  return *static_cast<Value*>(__cvta_shared_to_generic(address));
}

struct Barrier {
  uint32_t address;

  __device__ void init(uint32_t arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals) : "memory");
  }
  __device__ void arrive() const {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory");
  }
  __device__ void arrive_and_expect(uint32_t bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes) : "memory");
  }
  __device__ void wait(uint32_t parity) const {
    asm volatile(
        "{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra again; }" ::"r"(
            address),
        "r"(parity)
        : "memory");
  }
};

__device__ __forceinline__ void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster; fence.proxy.async.shared::cta;" ::: "memory");
}

// Between a thread's reads of shared memory and a copy that will overwrite it.
__device__ __forceinline__ void finish_reading() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// True in one lane of the warp, which the compiler then knows to be alone.
__device__ __forceinline__ bool elect_one() {
  uint32_t elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}

__device__ __forceinline__ void prefetch_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// `at` is the box's first element, with the innermost index first.
__device__ __forceinline__ void prefetch_box(const CUtensorMap& map, uint3 at) {
  asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];" ::"l"(&map), "r"(at.x), "r"(at.y),
               "r"(at.z)
               : "memory");
}

// What lies outside the tensor arrives as zeros.
__device__ __forceinline__ void copy_box(uint32_t to, const CUtensorMap& map, uint3 at, Barrier done) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4}], [%5];" ::
          "r"(to),
      "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(done.address)
      : "memory");
}

// The same, with a policy for L2.
__device__ __forceinline__ void copy_box(uint32_t to, const CUtensorMap& map, uint3 at, Barrier done, uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(to),
      "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(done.address), "l"(policy)
      : "memory");
}

// The two halves of a meeting of the cluster's threads. It does not flush their writes.
__device__ __forceinline__ void arrive_in_cluster() {
  asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
}

__device__ __forceinline__ void wait_for_cluster() { asm volatile("barrier.cluster.wait.aligned;" ::: "memory"); }

// Stores to another block of the cluster, and counts the bytes on that block's barrier.
__device__ __forceinline__ void send(uint32_t block, uint32_t to, float4 v, Barrier done) {
  asm volatile("{ .reg .b32 to, done; mapa.shared::cluster.u32 to, %0, %2; mapa.shared::cluster.u32 done, %1, %2;"
               "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [to], {%3, %4, %5, %6}, [done]; }"
               ::"r"(to), "r"(done.address), "r"(block), "f"(v.x), "f"(v.y), "f"(v.z), "f"(v.w) : "memory");
}

__device__ __forceinline__ void send(uint32_t block, uint32_t to, float value, Barrier done) {
  asm volatile("{ .reg .b32 to, done; mapa.shared::cluster.u32 to, %0, %2; mapa.shared::cluster.u32 done, %1, %2;"
               "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.f32 [to], %3, [done]; }"
               ::"r"(to), "r"(done.address), "r"(block), "f"(value) : "memory");
}

__device__ __forceinline__ void store_shared(uint32_t to, float4 v) {
  asm volatile("st.shared.v4.f32 [%0], {%1, %2, %3, %4};" ::"r"(to), "f"(v.x), "f"(v.y), "f"(v.z), "f"(v.w) : "memory");
}

// What is not wanted reads as -0, which changes no sum.
__device__ __forceinline__ float4 load_shared(uint32_t from, bool wanted) {
  float4 v = {-0.0f, -0.0f, -0.0f, -0.0f};
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %5, 0; @p ld.shared.v4.f32 {%0, %1, %2, %3}, [%4]; }"
               : "+f"(v.x), "+f"(v.y), "+f"(v.z), "+f"(v.w)
               : "r"(from), "r"(uint32_t{wanted})
               : "memory");
  return v;
}

__device__ __forceinline__ void settle(uint32_t& word) { asm volatile("" : "+r"(word)); }
__device__ __forceinline__ void settle(uint64_t& word) { asm volatile("" : "+l"(word)); }

// Describes rows of 128 bytes as the copy engine leaves them with its 128-byte swizzle.
__device__ __forceinline__ uint64_t matrix_at(uint32_t address, uint32_t offset) {
  constexpr uint32_t kSwizzle128 = 1u << 30, kEightRows = 1024 / 16;
  uint64_t descriptor;
  asm("mov.b64 %0, {%1, %2};"
      : "=l"(descriptor)
      : "r"((address & 0x3ffff) / 16 + offset / 16), "n"(kSwizzle128 | kEightRows));
  return descriptor;
}

__device__ __forceinline__ void before_wgmma() { asm volatile("wgmma.fence.sync.aligned;"); }

__device__ __forceinline__ void after_wgmma() { asm volatile("wgmma.commit_group.sync.aligned;"); }

template <int Count>
__device__ __forceinline__ void wait_for_wgmma(float (&sums)[Count]) {
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
#pragma unroll
  for (float& sum : sums) asm volatile("" : "+f"(sum));  // or the compiler could read it before the wait
}

// PTX wants every register of an operand spelled out.
#define KERNELGATE_NAMES_16 "%0, %1, %2, %3, %4, %5, %6, %7"
#define KERNELGATE_NAMES_32 KERNELGATE_NAMES_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define KERNELGATE_NAMES_48 KERNELGATE_NAMES_32 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define KERNELGATE_NAMES_64 KERNELGATE_NAMES_48 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define KERNELGATE_NAMES_80 KERNELGATE_NAMES_64 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define KERNELGATE_NAMES_96 KERNELGATE_NAMES_80 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define KERNELGATE_NAMES_112 KERNELGATE_NAMES_96 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define KERNELGATE_NAMES_128 KERNELGATE_NAMES_112 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define KERNELGATE_NAMES_144 KERNELGATE_NAMES_128 ", %64, %65, %66, %67, %68, %69, %70, %71"
#define KERNELGATE_NAMES_160 KERNELGATE_NAMES_144 ", %72, %73, %74, %75, %76, %77, %78, %79"
#define KERNELGATE_NAMES_176 KERNELGATE_NAMES_160 ", %80, %81, %82, %83, %84, %85, %86, %87"
#define KERNELGATE_NAMES_192 KERNELGATE_NAMES_176 ", %88, %89, %90, %91, %92, %93, %94, %95"
#define KERNELGATE_EIGHT(i)                                                                                   \
  "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), \
      "+f"(d[i + 7])
#define KERNELGATE_SUMS_16 KERNELGATE_EIGHT(0)
#define KERNELGATE_SUMS_32 KERNELGATE_SUMS_16, KERNELGATE_EIGHT(8)
#define KERNELGATE_SUMS_48 KERNELGATE_SUMS_32, KERNELGATE_EIGHT(16)
#define KERNELGATE_SUMS_64 KERNELGATE_SUMS_48, KERNELGATE_EIGHT(24)
#define KERNELGATE_SUMS_80 KERNELGATE_SUMS_64, KERNELGATE_EIGHT(32)
#define KERNELGATE_SUMS_96 KERNELGATE_SUMS_80, KERNELGATE_EIGHT(40)
#define KERNELGATE_SUMS_112 KERNELGATE_SUMS_96, KERNELGATE_EIGHT(48)
#define KERNELGATE_SUMS_128 KERNELGATE_SUMS_112, KERNELGATE_EIGHT(56)
#define KERNELGATE_SUMS_144 KERNELGATE_SUMS_128, KERNELGATE_EIGHT(64)
#define KERNELGATE_SUMS_160 KERNELGATE_SUMS_144, KERNELGATE_EIGHT(72)
#define KERNELGATE_SUMS_176 KERNELGATE_SUMS_160, KERNELGATE_EIGHT(80)
#define KERNELGATE_SUMS_192 KERNELGATE_SUMS_176, KERNELGATE_EIGHT(88)
#define KERNELGATE_WGMMA_OF(type, n, a_and_b, keep)                                          \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type               \
               " {" KERNELGATE_NAMES_##n "}, " a_and_b ", " keep ", 1, 1, 0;"                \
               : KERNELGATE_SUMS_##n                                                         \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int{Add}))
#define KERNELGATE_WGMMA(n, a_and_b, keep)                                                   \
  if constexpr (Columns == n && std::is_same_v<T, __half>) KERNELGATE_WGMMA_OF("f16", n, a_and_b, keep); \
  if constexpr (Columns == n && std::is_same_v<T, __nv_bfloat16>) KERNELGATE_WGMMA_OF("bf16", n, a_and_b, keep);

// d = a * b, or d += a * b, for a warpgroup: 64 rows from registers by `Columns` from shared memory, 16 deep.
template <class T, int Columns, bool Add>
__device__ __forceinline__ void wgmma(float (&d)[Columns / 2], const uint32_t (&a)[4], uint64_t b) {
  static_assert(Columns % 16 == 0 && Columns <= 192);
  KERNELGATE_WGMMA(16, "{%8, %9, %10, %11}, %12", "%13")
  KERNELGATE_WGMMA(32, "{%16, %17, %18, %19}, %20", "%21")
  KERNELGATE_WGMMA(48, "{%24, %25, %26, %27}, %28", "%29")
  KERNELGATE_WGMMA(64, "{%32, %33, %34, %35}, %36", "%37")
  KERNELGATE_WGMMA(80, "{%40, %41, %42, %43}, %44", "%45")
  KERNELGATE_WGMMA(96, "{%48, %49, %50, %51}, %52", "%53")
  KERNELGATE_WGMMA(112, "{%56, %57, %58, %59}, %60", "%61")
  KERNELGATE_WGMMA(128, "{%64, %65, %66, %67}, %68", "%69")
  KERNELGATE_WGMMA(160, "{%80, %81, %82, %83}, %84", "%85")
  KERNELGATE_WGMMA(192, "{%96, %97, %98, %99}, %100", "%101")
}

}  // namespace kernelgate::sm90
