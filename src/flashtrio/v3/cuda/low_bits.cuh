// The bits of O that rounding removes, which the forward saves for the backward's delta.
// flashtrio/low_bits.py defines the bytes, and low_bits_shape in v3/config.py their order.
#pragma once
#include "seqlen_info.cuh"
#include "wgmma.cuh"

constexpr int LOW_BITS_SHIFT = IS_BFLOAT16 ? 9 : 6;

// v3/arguments.py packs this.
struct LowBits {
  uint4* data;  // An element holds one group of 16 channels of one row.
  u32 groups;

  // Returns the first group of a head. Each further group lies seqlen_q elements on.
  INLINE uint4* of_head(int batch, u32 heads, int head, int seqlen_q) const {
    return data + u64(batch * heads + head) * groups * seqlen_q;
  }

  // Stores a warp's 16 normalised rows, which start at `row` among `queries`, and at the group `first`.
  template <int COLS>
  INLINE void store(const Accumulator<COLS>& o, Span queries, u32 heads, int head, int row, int seqlen_q,
                    u32 first) const {
    seqlen_q = uniform(seqlen_q);  // Otherwise the offset of every group is computed early, and spilled.
    uint4* first_row = of_head(queries.batch(), heads, head, seqlen_q) + queries.start() + row;
    u32* words = reinterpret_cast<u32*>(first_row + u64(first) * seqlen_q) + lane();
    const int rows = queries.length - row - lane() / 4;
    UNROLL
    for (int group = 0; group < COLS / 16; ++group) {
      UNROLL
      for (int r = 0; r < 2; ++r) {
        const float* x = o.at + 8 * group + 2 * r;
        const u32 word = word_of(x[0], x[1], x[4], x[5]);
        if (8 * r < rows && first + group < groups) {
          words[32 * r] = word;
        }
      }
      words += u64(seqlen_q) * 4;
    }
  }

  // The four bytes of these values.
  static INLINE u32 word_of(float a, float b, float c, float d) {
    return __byte_perm(two_bytes(a, b), two_bytes(c, d), 0x5410);
  }

  // Widens a run of 8 channels, with their low bits. `group` has those of two runs, and `second` says which this one
  // is. Without low bits, `group` must be zero.
  static INLINE void unpack_run(uint4 run, bool has_low_bits, uint4 group, bool second, float (&x)[8]) {
    const u32 pairs[4] = {run.x, run.y, run.z, run.w};
    const u32 words[4] = {group.x, group.y, group.z, group.w};
    UNROLL
    for (int i = 0; i < 4; i += 2) {
      // A byte's top bit overlaps the rounded value's lowest. Without that, it counts the steps from that value.
      const u32 bytes = __byte_perm(words[i], words[i + 1], second ? 0x7632 : 0x5410);
      const u32 steps = bytes ^ (__byte_perm(pairs[i], pairs[i + 1], 0x6420) << 7 & (has_low_bits ? 0x80808080 : 0));
      float* four = x + 2 * i;
      unpack(pairs[i], four[0], four[1]);
      unpack(pairs[i + 1], four[2], four[3]);
      UNROLL
      for (int byte = 0; byte < 4; ++byte) {
        const float restored =
            __int_as_float(add_multiple_of_byte(__float_as_int(four[byte]), 1 << LOW_BITS_SHIFT, steps, byte));
        // A subnormal float16 is a normal float32, so its bits lie elsewhere.
        four[byte] = IS_BFLOAT16 || fabsf(four[byte]) >= 0x1p-14f ? restored : four[byte];
      }
    }
  }

 private:
  // One multiply-add rounds a value's slice of bits and moves it to byte 2.
  static INLINE u32 two_bytes(float a, float b) {
    auto aligned = [](float x) { return u32(__float_as_int(x)) * (1 << 16 - LOW_BITS_SHIFT) + 0x8000; };
    return __byte_perm(aligned(a), aligned(b), 0x62);
  }
};
