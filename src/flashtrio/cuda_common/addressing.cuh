// Finding a token in a strided tensor. Include this after base.cuh or mma_sync.cuh. addressing.py packs both structs.
#pragma once

// A true division takes 20 instructions, and a short kernel pays for fetching each from HBM. So the host works out a
// multiplier and a shift, which divide any number below 2^31.
struct Divisor {
  u32 value, multiplier, shift;

  INLINE friend u32 operator/(u32 n, const Divisor& d) { return u64(n) * d.multiplier >> d.shift; }
  INLINE friend u32 operator%(u32 n, const Divisor& d) { return n - n / d * d.value; }
};

// A (batch, seqlen, heads, channels) tensor and its strides in bytes.
struct Strided {
  const char* base;
  u64 batch, row, head;

  INLINE const char* at(u32 b, u32 r, u32 h) const { return base + b * batch + r * row + h * head; }
};
