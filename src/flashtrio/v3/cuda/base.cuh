// Types and the warp-level instructions. NVRTC compiles these sources without any CUDA header.
#pragma once
#include "variant.cuh"  // written by v3/codegen.py: HEAD_DIM, BLOCK_K, CONSUMERS and the other choices

using u8 = unsigned char;
using u32 = unsigned;
using u64 = unsigned long long;
#define INLINE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")

// In shared memory a tile is cut into slabs, whose rows have up to 128 bytes. TMA counts in 16-bit words.
constexpr int SLAB_ROW_BYTES = 128, SLAB_WORDS = SLAB_ROW_BYTES / 2;
constexpr int CONSUMER_ROWS = 64;

constexpr float LN_2 = 0.6931471806f, LOG2_E = 1.4426950409f;

INLINE float minus_infinity() { return __int_as_float(0xff800000); }
INLINE int lane() { return threadIdx.x % 32; }
INLINE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

// Tells the compiler that a value is the same across the warp, so that it can live in a uniform register.
INLINE int uniform(int value) { return __shfl_sync(~0u, value, 0); }

INLINE bool in_any_lane(bool holds) { return __any_sync(~0u, holds); }

// True in one lane of a converged warp, the same lane each time.
INLINE bool elected() {
  u32 chosen;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}" : "=r"(chosen));
  return chosen;
}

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

// The same, with zero for a negative number.
INLINE u32 pack_positive(float low, float high) {
  u32 pair;
  asm("cvt.rn.relu." ELEMENT "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// The inverse of pack().
INLINE void unpack(u32 pair, float& low, float& high) {
  asm("{.reg .b16 a, b; mov.b32 {a, b}, %2; cvt.f32." ELEMENT " %0, a; cvt.f32." ELEMENT " %1, b;}"
      : "=f"(low), "=f"(high) : "r"(pair));
}

// Stores four 8 x 8 matrices from the accumulator layout. Lane i gives the address of row i % 8 of matrix i / 8.
INLINE void store_matrices(u32 address, const u32* pairs) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
               :: "r"(address), "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3]) : "memory");
}

// The same with each matrix transposed, and its inverse.
INLINE void store_matrices_transposed(u32 address, const u32* pairs) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};"
               :: "r"(address), "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3]) : "memory");
}
INLINE void load_matrices_transposed(u32 address, u32* pairs) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3]) : "r"(address) : "memory");
}

template <int COUNT> INLINE void shrink_registers_to() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" :: "n"(COUNT)); }
template <int COUNT> INLINE void grow_registers_to() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" :: "n"(COUNT)); }
