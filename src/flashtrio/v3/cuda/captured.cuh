// What the generated code of a score_mod or a mask_mod calls. v3/mods.py writes that code, and packs these structs.
#pragma once
#include "base.cuh"

using i64 = long long;
struct Float16 {
  unsigned short bits;
};
struct Bfloat16 {
  unsigned short bits;
};

// A tensor that threads read an element at a time.
struct Captured {
  const u8* data;
  u64 strides[6];  // in bytes
  u32 sizes[6];

  // A negative index counts from the end, and any other outside the tensor gives the last.
  INLINE u32 index(int axis, int i) const { return min(min(u32(i), u32(i) + sizes[axis]), sizes[axis] - 1); }
  INLINE u32 index(int axis, i64 i) const { return index(axis, i == int(i) ? int(i) : -1); }

  // The indices come from index().
  template <class Element, class... Index>
  INLINE auto load(Index... indices) const {
    const u8* address = data;
    int axis = 0;
    ((address += indices * strides[axis++]), ...);
    return widened(address, static_cast<Element*>(nullptr));
  }

  // The same, for a tensor that broadcasts to (batch, heads, queries, keys). No index is negative.
  template <class Element>
  INLINE auto load_pair(u32 batch, u32 head, u32 query, u32 key) const {
    return load<Element>(batch, head, min(query, sizes[2] - 1), min(key, sizes[3] - 1));
  }

  // An element's place in a contiguous tensor of the same shape.
  template <class... Index>
  INLINE u32 place(Index... indices) const {
    u32 at = 0;
    int axis = 0;
    ((at = at * sizes[axis++] + indices), ...);
    return at;
  }

 private:
  template <class Element>
  static INLINE Element widened(const u8* address, Element*) {
    return __ldg(reinterpret_cast<const Element*>(address));
  }
  static INLINE float widened(const u8* address, Bfloat16*) {
    return __int_as_float(__ldg(reinterpret_cast<const unsigned short*>(address)) << 16);
  }
  static INLINE float widened(const u8* address, Float16*) {
    float x, unused;
    unpack_float16(__ldg(reinterpret_cast<const unsigned short*>(address)), x, unused);
    return x;
  }
};

// A Python int, with what it takes to divide by it in five instructions (Granlund and Montgomery, 1994).
struct Integer {
  u64 value;
  int sign;
  u32 multiplier;  // 2^(31 + shift) / |value|, rounded up
  u32 shift;

  INLINE int divide(int numerator) const {
    const int flip = numerator * sign >> 31;  // For a negative n, n // d is ~(~n // d).
    return int(__umulhi(u32(numerator * sign ^ flip) * 2, multiplier) >> shift) ^ flip;
  }
};

// Python's //.
template <class Int>
INLINE Int floor_divide(Int a, Int b) {
  return a / b - (a % b != 0 && (a < 0) != (b < 0));
}

// Fast math replaces logf and its kin with approximations. Where a formula of the indices is rounded to a bucket, the
// last bit matters, so such formulas call the exact functions by their names in libdevice.
extern "C" __device__ float __nv_logf(float), __nv_log2f(float), __nv_expf(float), __nv_exp2f(float), __nv_tanhf(float),
    __nv_sinf(float), __nv_cosf(float), __nv_erff(float);

struct Captures {
  Captured tensors[12];
  Integer integers[48];
  float reals[48];
  u32 gradient_starts[12];  // by tensor
};

// What a score_mod gives for one pair. The forward reads only the score, so the rest is compiled out of it.
template <int LOADS>
struct Modified {
  float score;
  float slope;
  // For each load from a trained tensor: the score's derivative in it, and where its gradient goes. One is spare.
  float factors[LOADS + 1];
  u32 places[LOADS + 1];
};
