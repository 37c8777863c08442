// Rounding to 8-bit integers, whose range is -127 to 127 here.
#pragma once
#include "base.cuh"

constexpr float INT8_MAX_VALUE = 127.f;
constexpr float SMALLEST_SCALE = 0x1p-90f;  // This keeps the forward's quotients of scales within float32.

// fmaxf passes over NaN, so this does too.
template <int COUNT>
INLINE float largest_magnitude(const float (&x)[COUNT]) {
  float largest = 0.f;
  UNROLL
  for (float each : x) {
    largest = fmaxf(largest, fabsf(each));
  }
  return largest;
}

// The scale that takes `largest` to `top`. Zeros get the scale 0, and what is not finite gets NaN.
INLINE float scale_for(float largest, float norm, float top) {
  return largest == 0.f ? 0.f : __fmaf_rn(largest, 0.f, fmaxf(largest * (norm / top), SMALLEST_SCALE));
}

// Adding 1.5 * 2^23 rounds a float to an integer, which its lowest bits then hold.
INLINE float with_integer_in_low_bits(float x, float factor) { return __fmaf_rn(x, factor, 0x1.8p23f); }
INLINE float rounded_to_integer(float x, float factor) {
  return __fsub_rn(with_integer_in_low_bits(x, factor), 0x1.8p23f);
}

// Rounds four floats times `factor`, and returns them in one register.
INLINE u32 pack_int8(const float* x, float factor) {
  auto bits = [&](int i) { return __float_as_int(with_integer_in_low_bits(x[i], factor)); };
  return __byte_perm(__byte_perm(bits(0), bits(1), 0x40), __byte_perm(bits(2), bits(3), 0x40), 0x5410);
}

// The FP8 forward must rescale O whenever V's scale changes. So that is rounded up to a power of two, which
// neighbouring blocks mostly share.
INLINE float scale_of_values(float largest) {
  const float power = __int_as_float(__float_as_int(scale_for(largest, 1.f, 448.f)) + 0x7fffffu & 0x7f800000);
  return __fmaf_rn(largest, 0.f, power);  // What is not finite gets NaN.
}
