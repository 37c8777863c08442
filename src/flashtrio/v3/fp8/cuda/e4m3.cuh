// Conversions, and the operands of P V in FP8.
#pragma once
#include "wgmma.cuh"

INLINE float not_a_number() { return __int_as_float(0x7fc00000); }

// Rounds four floats to e4m3, in one register. Beyond 448 they saturate, and NaN stays NaN.
INLINE u32 pack_e4m3(float a, float b, float c, float d) {
  u32 bytes;
  asm("{.reg .b16 low, high;\n"
      "cvt.rn.satfinite.e4m3x2.f32 low, %2, %1; cvt.rn.satfinite.e4m3x2.f32 high, %4, %3; mov.b32 %0, {low, high};}"
      : "=r"(bytes) : "f"(a), "f"(b), "f"(c), "f"(d));
  return bytes;
}

// Like pack(), but always with float32's range.
INLINE u32 pack_bfloat16(float low, float high) {
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// The FP8 tensor cores cannot transpose an operand, so V has a row for each channel.
using TransposedValues = SharedTile<HEAD_DIM, BLOCK_K>;

// P as a left operand. That layout gives a thread 4 adjacent keys of every 16, but of S it holds 2 of every 8. No
// value changes threads: each 16 keys are taken in the order 0 1 8 9 2 3 10 11 4 5 12 13 6 7 14 15, in V as well.
struct Weights {
  static constexpr int SIZE = BLOCK_K / 8;
  u32 at[SIZE];

  INLINE void round(const Accumulator<BLOCK_K>& p) {
    UNROLL for (int i = 0; i < SIZE; ++i) {
      const float* x = p.at + i / 2 * 8 + i % 2 * 2;
      at[i] = pack_e4m3(x[0], x[1], x[4], x[5]);
    }
  }
  INLINE void pin() { UNROLL for (int i = 0; i < SIZE; ++i) asm volatile("" : "+r"(at[i]) :: "memory"); }
};
