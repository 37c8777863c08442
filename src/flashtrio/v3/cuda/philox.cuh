// The random bits that decide which weights dropout drops. portable/dropout.py defines them.
#pragma once
#include "wgmma.cuh"

// Philox4x32-7 turns the counter `c` into four random words, in place.
// [excerpt: philox]
INLINE void philox(u32 (&c)[4], u64 seed) {
  UNROLL
  for (u32 round = 0; round < 7; ++round) {
    const u64 a = wide_product(c[0], 0xD2511F53u);
    const u64 b = wide_product(c[2], 0xCD9E8D57u);
    c[0] = u32(b >> 32) ^ c[1] ^ (u32(seed) + round * 0x9E3779B9u);
    c[1] = u32(b);
    c[2] = u32(a >> 32) ^ c[3] ^ (u32(seed >> 32) + round * 0xBB67AE85u);
    c[3] = u32(a);
  }
}

// One bit for each of a thread's elements of an Accumulator<COLS>, which is set if that weight is dropped.
template <int COLS>
struct DropoutBits {
  static constexpr int SIZE = COLS / 2;
  u32 bits[(SIZE + 31) / 32] = {};

  // The warp's tile starts at `query` and `key`, which are multiples of 16. Its rows are keys if TRANSPOSED. One call
  // of Philox serves two queries by two keys.
  template <bool TRANSPOSED>
  INLINE void draw(u64 seed, u32 drop_below, u32 batch, u32 head, u32 query, u32 key) {
    const u32 row_pair = (TRANSPOSED ? key : query) / 2 + lane() / 4;
    const u32 column_pair = (TRANSPOSED ? query : key) / 2 + lane() % 4 * 2;
    UNROLL
    for (int first = SIZE - 8; first >= 0; first -= 8) {
      u32 words[2][4];
      UNROLL
      for (u32 side = 0; side < 2; ++side) {
        const u32 pair = column_pair + first + side;
        words[side][0] = TRANSPOSED ? row_pair : pair;
        words[side][1] = TRANSPOSED ? pair : row_pair;
        words[side][2] = head;
        words[side][3] = batch;
        philox(words[side], seed);
      }
      UNROLL
      for (int i = 7; i >= 0; --i) {
        const int row = i / 2 % 2;
        const int column = i / 4;
        const u32 word = words[i % 2][TRANSPOSED ? 2 * column + row : 2 * row + column];
        bits[first / 32] = __funnelshift_l(word / 2 - drop_below, bits[first / 32], 1);  // This shifts in the sign.
      }
    }
    UNROLL
    for (u32& word : bits) {
      pin_register(word);
    }
  }

  INLINE bool operator[](int i) const { return DROPOUT && bits[i / 32] & 1u << i % 32; }
};
