// Conversion to e4m3, the 8-bit float with four bits of exponent and three of mantissa.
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
