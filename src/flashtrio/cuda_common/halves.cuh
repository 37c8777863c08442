// Instructions on registers that hold two 16-bit numbers, which the INT8 mode uses.
#pragma once
#include "base.cuh"

// c = a b in one warp, where a is 16 x 16 in four registers and b is 16 x 8 in two.
INLINE void multiply_in_warp(float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32." ELEMENT "." ELEMENT
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%10, %10, %10, %10};"
      : "=f"(c[0]), "=f"(c[1]), "=f"(c[2]), "=f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1), "f"(0.f));
}

// The larger magnitude in each half, with any sign. A NaN stays.
INLINE u32 larger_magnitudes(u32 a, u32 b) {
  asm("max.NaN.xorsign.abs." ELEMENT "x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

// Two float16, rounded down, with 0 for what is negative.
INLINE u32 cut_to_halves(float low, float high) {
  u32 halves;
  asm("cvt.rz.relu.f16x2.f32 %0, %2, %1;" : "=r"(halves) : "f"(low), "f"(high));
  return halves;
}
