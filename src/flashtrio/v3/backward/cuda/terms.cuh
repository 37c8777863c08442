// The two numbers of each query that the backward subtracts: its LSE from S, and delta = rowsum(dO * O) - dLSE from dP.
//
// In transposed scores a query is a column, and fetching a number for every column would take a twelfth of shared
// memory's time. So the tensor cores subtract them, in one more step of the product.
#pragma once
#include "wgmma.cuh"
#include "wgmma_bfloat16.cuh"  // written by v3/backward/source.py

constexpr float HUGE_LSE = 1024.f;
enum Term { LSE, DELTA };

// A float as the exact sum of three bfloat16, and a zero.
struct alignas(8) Split {
  u32 upper, lower;

  static INLINE Split of(float x) {
    const float first = head(x), second = head(x - first);
    return {bits(first) | bits(second) << 16, bits(x - first - second)};
  }
  INLINE float sum() const { return __int_as_float(upper << 16) + head(__int_as_float(upper)) + __int_as_float(lower << 16); }

 private:
  static INLINE float head(float x) { return __int_as_float(__float_as_int(x) & 0xffff0000); }
  static INLINE u32 bits(float x) { return u32(__float_as_int(x)) >> 16; }
};

struct alignas(128) PlainTerms {
  float of[2][BLOCK_Q];  // the LSE is +inf for a row without weights

  INLINE int unusual_in_one_lane() const { return 0; }
  INLINE const PlainTerms& plain(const PlainTerms&) const { return *this; }
};

struct alignas(128) Terms {
  Split minus[BLOCK_Q][2];  // -LSE / scale and -delta. This is an unswizzled operand, with rows of 16 bytes
  // Some LSE is beyond HUGE_LSE, or some term is not finite and would spoil the other. Then all of the above are zero,
  // and threads subtract PlainTerms.
  int unusual;

  // Zero in the other lanes. That lane is the one which releases a buffer for its warp.
  INLINE int unusual_in_one_lane() const {
    u32 flag = 0;
    asm volatile("{.reg .pred chosen; elect.sync _|chosen, 0xffffffff; @chosen ld.shared.u32 %0, [%1];}"
                 : "+r"(flag) : "r"(shared_address(&unusual)) : "memory");
    return flag;
  }
  INLINE const PlainTerms& plain(const PlainTerms& in_hbm) const { return in_hbm; }
};

// A cap comes between S and its term, and dropout between dP and its. With READS_TERMS threads subtract both, and
// PlainTerms travel with Q.
template <bool PLAIN> struct Travelling { using Type = Terms; };
template <> struct Travelling<true> { using Type = PlainTerms; };
using SharedTerms = Travelling<READS_TERMS>::Type;

// A huge score's base-2 exponent. It is scaled and rounded before the LSE is taken from it, as the LSE itself was: the
// usual fused multiply-add would leave a residue that overflows.
INLINE float exponent_of_huge(float score, float scale, float lse) { return (__fmul_rn(score, scale) - lse) * LOG2_E; }

// A left operand with ones that meet one of the terms, and zeros elsewhere.
struct Picker : Packed<16> {
  INLINE explicit Picker(Term term) { at[0] = at[1] = lane() / 2 % 2 == term ? 0x3f803f80 : 0, at[2] = at[3] = 0; }
};

// Starts c = a b, less a term in each column. The picker must stay pinned until that has finished.
template <class C, class A, class B> INLINE void start_product_less(C& c, A a, B b, const SharedTerms& terms, Picker& picker) {
  if (READS_TERMS) return start_product<HEAD_DIM>(c, a, b);
  picker.pin();
  begin_product<HEAD_DIM>(c, a, b);
  // Groups of eight rows are 128 bytes apart. The second half of a row, which meets zeros, is the first again.
  bfloat16::mma_registers<0>(c.at, picker.at, descriptor_of(shared_address(&terms), 0, 128, 0), true);
  commit_matmul();
}
