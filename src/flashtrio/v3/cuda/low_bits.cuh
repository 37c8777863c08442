// The bits of O that rounding removes, which the forward saves for the backward's delta.
// flashtrio/low_bits.py defines the bytes, and low_bits_shape in v3/config.py their order.
#pragma once
#include "seqlen_info.cuh"
#include "wgmma.cuh"

constexpr bool IS_BFLOAT16 = ELEMENT[0] == 'b';
constexpr int LOW_BITS_SHIFT = IS_BFLOAT16 ? 9 : 6;
constexpr float SMALLEST_NORMAL = IS_BFLOAT16 ? 0x1p-126f : 0x1p-14f;

// v3/arguments.py packs this.
struct LowBits {
  uint4* data;  // An element holds one group of 16 channels of one row.
  u32 groups;

  // Returns the first group of a head. Each further group lies seqlen_q elements on.
  INLINE uint4* of_head(int batch, u32 heads, int head, int seqlen_q) const {
    return data + u64(batch * heads + head) * groups * seqlen_q;
  }

  // Stores a warp's 16 normalised rows, which start at `row` among `queries`.
  template <int COLS>
  INLINE void store(const Accumulator<COLS>& o, Span queries, u32 heads, int head, int row, int seqlen_q) const {
    seqlen_q = uniform(seqlen_q);  // Otherwise the offset of every group is computed early, and spilled.
    uint4* first_row = of_head(queries.batch(), heads, head, seqlen_q) + queries.start() + row;
    u32* words = reinterpret_cast<u32*>(first_row) + lane();
    const int rows = queries.length - row - lane() / 4;
    UNROLL
    for (int group = 0; group < COLS / 16; ++group) {
      UNROLL
      for (int r = 0; r < 2; ++r) {
        const float* x = o.at + 8 * group + 2 * r;
        const u32 word = __byte_perm(two_bytes(x[0], x[1]), two_bytes(x[4], x[5]), 0x5410);
        if (8 * r < rows && group < groups) {
          words[32 * r] = word;
        }
      }
      words += u64(seqlen_q) * 4;
    }
  }

  // Restores a float32 value from its rounded value and byte `index` of `word`.
  static INLINE float restored(float rounded, u32 word, int index) {
    const u32 bits = __float_as_int(rounded);
    const int steps = int((word >> 8 * index << 24) - (bits << 24 - LOW_BITS_SHIFT)) >> 24 - LOW_BITS_SHIFT;
    return fabsf(rounded) >= SMALLEST_NORMAL ? __int_as_float(bits + steps) : rounded;
  }

 private:
  // One multiply-add rounds a value's slice of bits and moves it to byte 2.
  static INLINE u32 two_bytes(float a, float b) {
    auto aligned = [](float x) { return u32(__float_as_int(x)) * (1 << 16 - LOW_BITS_SHIFT) + 0x8000; };
    return __byte_perm(aligned(a), aligned(b), 0x62);
  }
};
