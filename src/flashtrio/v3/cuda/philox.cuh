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

// Each square of 16 x 16 weights has a start from Philox. Its weights take the start times the powers of MULTIPLIER.
constexpr u32 MULTIPLIER = 0x93D765DDu;

INLINE u32 start_of_square(u64 seed, u32 batch, u32 head, u32 row, u32 column) {
  u32 words[4] = {column / 2, row / 2, head, batch};
  philox(words, seed);
  const u32 left = row % 2 ? words[2] : words[0];
  const u32 right = row % 2 ? words[3] : words[1];
  return (column % 2 ? right : left) | 1;
}

// The exponent is under 32.
INLINE constexpr u32 power(u32 base, u32 exponent) {
  u32 result = 1;
  UNROLL
  for (int bit = 0; bit < 5; ++bit) {
    result *= exponent >> bit & 1 ? base : 1;
    base *= base;
  }
  return result;
}

// One bit for each of a thread's elements of an Accumulator<COLS>, which is set if that weight is dropped.
template <int COLS>
struct DropoutBits {
  static constexpr int SIZE = COLS / 2;
  u32 bits[(SIZE + 31) / 32] = {};

  // The warp's tile starts at `query` and `key`, which are multiples of 16. Its rows are keys if TRANSPOSED.
  template <bool TRANSPOSED>
  INLINE void draw(u64 seed, u32 drop_below, u32 batch, u32 head, u32 query, u32 key) {
    static_assert(COLS <= 16 * 32, "each square needs a lane");
    constexpr u32 ROW_STEP = power(MULTIPLIER, TRANSPOSED ? 1 : 16);
    constexpr u32 COLUMN_STEP = power(MULTIPLIER, TRANSPOSED ? 16 : 1);
    // Lane n draws the start of the tile's nth square.
    const u32 start = start_of_square(seed, batch, head, query / 16 + (TRANSPOSED ? lane() : 0),
                                      key / 16 + (TRANSPOSED ? 0 : lane()));
    const u32 own_step = power(ROW_STEP, lane() / 4) * power(COLUMN_STEP, lane() % 4 * 2);
    UNROLL
    for (int first = SIZE - 8; first >= 0; first -= 8) {
      const u32 own_start = __shfl_sync(~0u, start, first / 8) * own_step;
      UNROLL
      for (int i = 7; i >= 0; --i) {
        const u32 word = own_start * (power(ROW_STEP, i / 2 % 2 * 8) * power(COLUMN_STEP, i / 4 * 8 + i % 2));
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
