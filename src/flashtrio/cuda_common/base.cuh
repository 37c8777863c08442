// Types and warp-level instructions for the Hopper kernels. NVRTC compiles these sources without any CUDA header.
#pragma once
#include "variant.cuh"  // Generated for each kernel. It defines ELEMENT (the 16-bit type), HEAD_DIM, BLOCK_K and so on.

using u8 = unsigned char;
using u32 = unsigned;
using u64 = unsigned long long;
#define INLINE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")

// NVRTC has no standard library, so this is std::conditional_t.
template <bool FIRST, class A, class B>
struct Choice {
  using Type = A;
};
template <class A, class B>
struct Choice<false, A, B> {
  using Type = B;
};
template <bool FIRST, class A, class B>
using Either = typename Choice<FIRST, A, B>::Type;

// This is std::bool_constant, with which a lambda takes a flag at compile time.
template <bool VALUE>
struct Flag {
  static constexpr bool HOLDS = VALUE;
};

// A warpgroup is four warps. A consumer is a warpgroup that computes, and each of its matmuls covers this many rows.
constexpr int CONSUMER_ROWS = 64;

constexpr bool IS_BFLOAT16 = ELEMENT[0] == 'b';
constexpr float LN_2 = 0.6931471806f;
constexpr float LOG2_E = 1.4426950409f;

INLINE float minus_infinity() { return __int_as_float(0xff800000); }
INLINE float not_a_number() { return __int_as_float(0x7fc00000); }
INLINE int lane() { return threadIdx.x % 32; }
INLINE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

// Tells the compiler that a value is the same across the warp, so that it can live in a uniform register.
INLINE int uniform(int value) { return __shfl_sync(~0u, value, 0); }

INLINE bool in_any_lane(bool holds) { return __any_sync(~0u, holds); }

INLINE u32 warp_sum(u32 x) {
  asm volatile("redux.sync.add.u32 %0, %0, 0xffffffff;" : "+r"(x));
  return x;
}

INLINE int warp_max(int x) {
  asm volatile("redux.sync.max.s32 %0, %0, 0xffffffff;" : "+r"(x));
  return x;
}

INLINE u32 warp_or(u32 x) {
  asm volatile("redux.sync.or.b32 %0, %0, 0xffffffff;" : "+r"(x));
  return x;
}

// Returns true in one lane of a converged warp. It is the same lane each time.
INLINE bool elected() {
  u32 chosen;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}" : "=r"(chosen));
  return chosen;
}

// These emit no instruction. They keep the compiler from moving any use of the register across this point.
INLINE void pin_register(float& x) { asm volatile("" : "+f"(x)::"memory"); }
INLINE void pin_register(u32& x) { asm volatile("" : "+r"(x)::"memory"); }

// A warpgroup gives registers back to the SM, or takes those that another has given back.
template <int COUNT>
INLINE void shrink_registers_to() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}
template <int COUNT>
INLINE void grow_registers_to() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}

// A programmatic dependent launch lets a kernel start while the one before it still runs. It starts once every thread
// block of that one has called allow_next_kernel().
INLINE void allow_next_kernel() { asm volatile("griddepcontrol.launch_dependents;"); }
INLINE void wait_for_previous_kernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

// Arithmetic

INLINE float exp2_fast(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

INLINE float tanh_fast(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

// Under fast math, a * b takes subnormal numbers for zero. This keeps them, at the same speed.
INLINE float product_with_subnormals(float a, float b) {
  asm("mul.rn.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// This is one instruction. Written in C++, it becomes two.
INLINE u64 wide_product(u32 a, u32 b) {
  u64 product;
  asm("mul.wide.u32 %0, %1, %2;" : "=l"(product) : "r"(a), "r"(b));
  return product;
}

// sum + factor * byte `index` of `word`, in one instruction. The byte is signed, and the factor has 15 bits.
INLINE int add_multiple_of_byte(int sum, int factor, u32 word, int index) {
  const u32 factors = factor << index % 2 * 16;
  if (index < 2) {
    asm("dp2a.lo.s32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(factors), "r"(word));
  } else {
    asm("dp2a.hi.s32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(factors), "r"(word));
  }
  return sum;
}

// Conversions

// Rounds two floats to the 16-bit type ELEMENT, and returns both in one register.
INLINE u32 pack(float low, float high) {
  u32 pair;
  asm("cvt.rn." ELEMENT "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// Like pack(), but a negative number becomes zero.
INLINE u32 pack_positive(float low, float high) {
  u32 pair;
  asm("cvt.rn.relu." ELEMENT "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// Like pack(), but always to bfloat16, which has the range of float32.
INLINE u32 pack_bfloat16(float low, float high) {
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

INLINE void unpack_float16(u32 pair, float& low, float& high) {
  asm("{.reg .b16 a, b; mov.b32 {a, b}, %2; cvt.f32.f16 %0, a; cvt.f32.f16 %1, b;}"
      : "=f"(low), "=f"(high)
      : "r"(pair));
}

// The inverse of pack().
INLINE void unpack(u32 pair, float& low, float& high) {
  if constexpr (IS_BFLOAT16) {  // The conversion would take two instructions for the high half.
    low = __int_as_float(pair << 16);
    high = __int_as_float(pair & 0xffff0000);
  } else {
    unpack_float16(pair, low, high);
  }
}

// Widens a run of 8 numbers.
INLINE void unpack(uint4 run, float (&x)[8]) {
  unpack(run.x, x[0], x[1]);
  unpack(run.y, x[2], x[3]);
  unpack(run.z, x[4], x[5]);
  unpack(run.w, x[6], x[7]);
}

// Rounds a run of 8 floats.
INLINE uint4 pack_run(const float* x) {
  return {pack(x[0], x[1]), pack(x[2], x[3]), pack(x[4], x[5]), pack(x[6], x[7])};
}

// Loads and stores

// Loads from global memory. It is volatile so that the load starts where it is written, long before its use.
INLINE float start_loading(const float* address) {
  float value;
  asm volatile("ld.global.nc.f32 %0, [%1];" : "=f"(value) : "l"(address));
  return value;
}

// Adds to a float in global memory, with no branch.
INLINE void atomic_add_if(bool adds, float* sum, float x) {
  asm volatile("{.reg .pred adds; setp.ne.b32 adds, %2, 0; @adds red.global.add.f32 [%0], %1;}" ::"l"(sum), "f"(x),
               "r"(int(adds)));
}

// Loads from shared memory in the elected lane, and returns zero in the other lanes.
INLINE u32 load_in_elected_lane(const int* address) {
  u32 value = 0;
  asm volatile("{.reg .pred chosen; elect.sync _|chosen, 0xffffffff; @chosen ld.shared.u32 %0, [%1];}"
               : "+r"(value)
               : "r"(shared_address(address))
               : "memory");
  return value;
}

// Stores four 8 x 8 matrices from the accumulator layout. Lane i gives the address of row i % 8 of matrix i / 8.
INLINE void store_matrices(u32 address, const u32* pairs) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
               :
               : "r"(address), "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3])
               : "memory");
}

// Like store_matrices(), but it transposes each matrix.
INLINE void store_matrices_transposed(u32 address, const u32* pairs) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};"
               :
               : "r"(address), "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3])
               : "memory");
}

// The inverse of store_matrices().
INLINE void load_matrices(u32 address, u32* pairs) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
               : "r"(address)
               : "memory");
}

// The inverse of store_matrices_transposed().
INLINE void load_matrices_transposed(u32 address, u32* pairs) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
               : "r"(address)
               : "memory");
}
