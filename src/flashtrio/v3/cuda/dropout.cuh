// Which weights dropout drops. portable/dropout.py defines the bits.
#pragma once
#include "wgmma.cuh"

// One instruction. Written in C++ it becomes two.
INLINE u64 wide_product(u32 a, u32 b) {
  u64 product;
  asm("mul.wide.u32 %0, %1, %2;" : "=l"(product) : "r"(a), "r"(b));
  return product;
}

// Philox4x32-7, in place.
// [excerpt: philox]
INLINE void philox(u32 (&c)[4], u64 seed) {
  UNROLL for (u32 round = 0; round < 7; ++round) {
    const u64 a = wide_product(c[0], 0xD2511F53u), b = wide_product(c[2], 0xCD9E8D57u);
    c[0] = u32(b >> 32) ^ c[1] ^ (u32(seed) + round * 0x9E3779B9u), c[1] = u32(b);
    c[2] = u32(a >> 32) ^ c[3] ^ (u32(seed >> 32) + round * 0xBB67AE85u), c[3] = u32(a);
  }
}

// A bit for each of a thread's weights in an Accumulator<COLS>. They are drawn while the tensor cores compute it.
template <int COLS> struct Dropped {
  static constexpr int SIZE = COLS / 2;
  u32 bits[(SIZE + 31) / 32] = {};

  // The warp's tile starts at `query` and `key`, which are multiples of 16. Its rows are keys if TRANSPOSED.
  template <bool TRANSPOSED> INLINE void draw(u64 seed, u32 below, u32 batch, u32 head, u32 query, u32 key) {
    const u32 row_pair = (TRANSPOSED ? key : query) / 2 + lane() / 4, column_pair = (TRANSPOSED ? query : key) / 2 + lane() % 4 * 2;
    UNROLL for (int first = SIZE - 8; first >= 0; first -= 8) {
      u32 words[2][4];
      UNROLL for (u32 side = 0; side < 2; ++side) {
        const u32 pair = column_pair + first + side;
        words[side][0] = TRANSPOSED ? row_pair : pair, words[side][1] = TRANSPOSED ? pair : row_pair;
        words[side][2] = head, words[side][3] = batch;
        philox(words[side], seed);
      }
      UNROLL for (int i = 7; i >= 0; --i) {
        const int row = i / 2 % 2, column = i / 4;
        const u32 word = words[i % 2][TRANSPOSED ? 2 * column + row : 2 * row + column];
        bits[first / 32] = __funnelshift_l(word / 2 - below, bits[first / 32], 1);  // takes in the sign
      }
    }
    UNROLL for (u32& word : bits) asm volatile("" : "+r"(word) :: "memory");
  }

  INLINE bool operator[](int i) const { return DROPOUT && bits[i / 32] & 1u << i % 32; }

  INLINE void round_the_rest(const Accumulator<COLS>& weights, Packed<COLS>& p) const {
    auto kept = [&](int i) { return (*this)[i] ? 0.f : weights.at[i]; };
    UNROLL for (int i = 0; i < SIZE; i += 2) p.at[i / 2] = pack(kept(i), kept(i + 1));
  }
};
