// The two operands of P V in FP8: P in registers, and V transposed in shared memory.
#pragma once
#include "e4m3.cuh"
#include "wgmma.cuh"

// The FP8 tensor cores cannot transpose an operand, so V needs a row for each channel.
using TransposedValues = SharedTile<HEAD_DIM, BLOCK_K>;

// P as a left operand. That layout gives a thread 4 adjacent keys of every 16, but in S the thread holds 2 of every 8.
// So that no weight has to move between threads, each 16 keys are taken in the order
// 0 1 8 9 2 3 10 11 4 5 12 13 6 7 14 15, in both P and V.
struct Weights {
  static constexpr int SIZE = BLOCK_K / 8;
  u32 at[SIZE];

  INLINE void round(const Accumulator<BLOCK_K>& p) {
    UNROLL
    for (int i = 0; i < SIZE; ++i) {
      const float* x = p.at + i / 2 * 8 + i % 2 * 2;
      at[i] = pack_e4m3(x[0], x[1], x[4], x[5]);
    }
  }

  INLINE void pin() {
    UNROLL
    for (int i = 0; i < SIZE; ++i) {
      pin_register(at[i]);
    }
  }
};

// One warp transposes the 16 channels of V from `channel` on, and puts the keys in that order. It moves 32 keys at a
// time. The load transposes pairs of channels, which leaves a register with 2 keys x 2 channels. Byte permutes then
// turn two such registers into 4 keys of each channel.
INLINE void transpose_channels(const SharedTile<BLOCK_K>& from, TransposedValues& to, u32 channel) {
  constexpr u32 EVEN = 0x6420;
  constexpr u32 ODD = 0x7531;
  // A matrix of even channels alone would use half of the banks, so its last four rows take the odd ones.
  const u32 first = lane() < 16 ? EVEN : ODD;
  const u32 second = first ^ EVEN ^ ODD;
  const int matrix = lane() / 8;
  const int row = lane() % 8;
  const int target = channel + 2 * row + (matrix % 2 ^ row / 4);

  const u32 source = shared_address(&from) + from.swizzled(lane(), channel);
  UNROLL
  for (int key = 0; key < BLOCK_K; key += 64) {
    u32 pairs[2][4];  // The producer has the registers for only two loads in flight.
    UNROLL
    for (int i = 0; i < 2; ++i) {
      load_matrices_transposed(source + from.offset(key + 32 * i, 0), pairs[i]);
    }
    UNROLL
    for (int i = 0; i < 2; ++i) {
      const u32* x = pairs[i];
      const u32 keys[4] = {__byte_perm(x[0], x[1], first), __byte_perm(x[0], x[1], second),
                           __byte_perm(x[2], x[3], first), __byte_perm(x[2], x[3], second)};
      store_matrices(shared_address(&to) + (to.swizzled(target, matrix / 2 * 16) ^ (key + 32 * i)), keys);
    }
  }
}
