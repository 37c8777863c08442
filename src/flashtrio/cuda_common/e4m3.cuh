// Conversion to and from e4m3, the 8-bit float with four bits of exponent and three of mantissa.
#pragma once
#include "base.cuh"

// Rounds four floats to e4m3, and returns them in one register. Beyond 448 they saturate, and NaN stays NaN.
INLINE u32 pack_e4m3(float a, float b, float c, float d) {
  u32 bytes;
  asm("{.reg .b16 low, high;\n"
      "cvt.rn.satfinite.e4m3x2.f32 low, %2, %1; cvt.rn.satfinite.e4m3x2.f32 high, %4, %3; mov.b32 %0, {low, high};}"
      : "=r"(bytes)
      : "f"(a), "f"(b), "f"(c), "f"(d));
  return bytes;
}

// Widens eight e4m3 numbers to float16, which holds each of them exactly.
INLINE uint4 widen_e4m3(u32 first, u32 second) {
  auto widen = [](u32 bytes, u32& low, u32& high) {
    asm("{.reg .b16 a, b; mov.b32 {a, b}, %2; cvt.rn.f16x2.e4m3x2 %0, a; cvt.rn.f16x2.e4m3x2 %1, b;}"
        : "=r"(low), "=r"(high)
        : "r"(bytes));
  };
  uint4 run;
  widen(first, run.x, run.y);
  widen(second, run.z, run.w);
  return run;
}
