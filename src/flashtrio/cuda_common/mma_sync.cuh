// The PTX of the decoding kernel and of v2's ablation: mma.sync, ldmatrix and cp.async, which every card has from
// Ampere on. NVRTC compiles these sources without any CUDA header.
#pragma once

// The PTX name of the 16-bit dtype. A kernel's variant.cuh may define it first.
#ifndef ELEMENT
#define ELEMENT "bf16"
#endif

using u32 = unsigned;
using u64 = unsigned long long;
#define INLINE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")

// The accumulator of one mma: a 16 x 8 block of floats, spread over a warp. A lane holds two neighbouring columns of
// row lane / 4, and then the same two of row lane / 4 + 8.
struct alignas(16) Fragment {
  float at[4];
};

INLINE u32 lane() { return threadIdx.x % 32; }
// The shuffle tells the compiler that all lanes agree, so that the index can live in a uniform register.
INLINE u32 warp() { return __shfl_sync(~0u, threadIdx.x / 32, 0); }
INLINE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

INLINE float exp2_fast(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

INLINE float tanh_fast(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

// Rounds two floats to the 16-bit dtype, in one register.
INLINE u32 pack(float low, float high) {
  u32 pair;
  asm("cvt.rn." ELEMENT "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// Starts to copy 16 bytes from HBM to shared memory, without passing through registers.
INLINE void start_copy(u32 address, const void* from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(address), "l"(from) : "memory");
}

// The same with an L2 eviction policy. If `copies` is false, it reads nothing and writes zeros.
// The last operation that computes `address` must not be a sum: where ptxas can fold a uniform register into the
// address, it emits an invalid descriptor for the policy.
INLINE void start_copy_or_zero(u32 address, const void* from, bool copies, u64 policy) {
  asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;" ::"r"(address), "l"(from),
               "r"(copies ? 16 : 0), "l"(policy)
               : "memory");
}

// Closes a group of copies.
INLINE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until only this thread's LATEST groups of copies are still in flight.
template <int LATEST>
INLINE void await_copies_but() {
  asm volatile("cp.async.wait_group %0;" ::"n"(LATEST) : "memory");
}

INLINE void await_own_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// A programmatic dependent launch starts once every thread block of the kernel before it has allowed that.
INLINE void allow_next_kernel() { asm volatile("griddepcontrol.launch_dependents;"); }
INLINE void wait_for_previous_kernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

INLINE void prefetch(const void* line) { asm volatile("prefetch.global.L2 [%0];" ::"l"(line)); }

INLINE u64 eviction_policy(bool evict_first) {
  u64 policy;
  if (evict_first) {
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  } else {
    asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(policy));
  }
  return policy;
}

// Loads four 8 x 8 matrices from shared memory. Lane i gives the address of row i % 8 of matrix i / 8.
INLINE void load_matrices(u32 (&pairs)[4], u32 address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
               : "r"(address)
               : "memory");
}

INLINE void load_matrices_transposed(u32 (&pairs)[4], u32 address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
               : "r"(address)
               : "memory");
}

// c += a b, where a is 16 x 16 in four registers and b is 16 x 8 in two.
INLINE void mma(Fragment& c, const u32* a, const u32* b) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32." ELEMENT "." ELEMENT
      ".f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(c.at[0]), "+f"(c.at[1]), "+f"(c.at[2]), "+f"(c.at[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}
