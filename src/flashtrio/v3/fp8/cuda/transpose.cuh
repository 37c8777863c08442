// Transposing a block of V in shared memory, into the order of keys that Weights has.
#pragma once
#include "e4m3.cuh"

// One warp moves the 16 channels from `channel` on, 32 keys at a time. The load transposes pairs of channels, which
// leaves a register with 2 keys x 2 channels. Byte permutes turn two such registers into 4 keys of each channel.
INLINE void transpose_channels(const SharedTile<BLOCK_K>& from, TransposedValues& to, u32 channel) {
  constexpr u32 EVEN = 0x6420, ODD = 0x7531;
  // A matrix of even channels alone would use half of the banks, so its last four rows take the odd ones.
  const u32 first = lane() < 16 ? EVEN : ODD, second = first ^ EVEN ^ ODD;
  const int matrix = lane() / 8, row = lane() % 8, target = channel + 2 * row + (matrix % 2 ^ row / 4);

  const u32 source = shared_address(&from) + from.swizzled(lane(), channel);
  UNROLL for (int key = 0; key < BLOCK_K; key += 64) {
    u32 pairs[2][4];  // two loads in flight are what the producer's registers allow
    UNROLL for (int i = 0; i < 2; ++i) load_matrices_transposed(source + from.offset(key + 32 * i, 0), pairs[i]);
    UNROLL for (int i = 0; i < 2; ++i) {
      const u32* x = pairs[i];
      const u32 keys[4] = {__byte_perm(x[0], x[1], first), __byte_perm(x[0], x[1], second),
                           __byte_perm(x[2], x[3], first), __byte_perm(x[2], x[3], second)};
      store_matrices(shared_address(&to) + (to.swizzled(target, matrix / 2 * 16) ^ (key + 32 * i)), keys);
    }
  }
}
