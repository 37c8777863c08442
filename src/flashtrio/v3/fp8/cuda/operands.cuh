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

// One warp transposes V in patches of 32 keys by 16 channels, and puts the keys in that order. The load transposes
// pairs of channels, which leaves a register with 2 keys x 2 channels. Byte permutes then turn two such registers into
// 4 keys of each channel.
struct Patch {
  u32 pairs[4];

  // The row that this lane names when it stores a patch, and the byte in that row.
  static INLINE u32 channel_of_lane() { return 2 * (lane() % 8) + (lane() / 8 % 2 ^ lane() % 8 / 4); }
  static INLINE u32 key_of_lane() { return lane() / 16 * 16; }

  INLINE void load(u32 address) { load_matrices_transposed(address, pairs); }

  INLINE void store(u32 address) const {
    constexpr u32 EVEN = 0x6420;
    constexpr u32 ODD = 0x7531;
    // A matrix of even channels alone would use half of the banks, so its last four rows take the odd ones.
    const u32 first = lane() < 16 ? EVEN : ODD;
    const u32 second = first ^ EVEN ^ ODD;
    const u32 keys[4] = {__byte_perm(pairs[0], pairs[1], first), __byte_perm(pairs[0], pairs[1], second),
                         __byte_perm(pairs[2], pairs[3], first), __byte_perm(pairs[2], pairs[3], second)};
    store_matrices(address, keys);
  }
};

// Transposes the 16 channels from `channel` on.
INLINE void transpose_channels(const SharedTile<BLOCK_K>& from, TransposedValues& to, u32 channel) {
  const u32 source = shared_address(&from) + from.swizzled(lane(), channel);
  const u32 target = to.swizzled(channel + Patch::channel_of_lane(), Patch::key_of_lane());
  UNROLL
  for (int key = 0; key < BLOCK_K; key += 64) {
    Patch patches[2];  // Beside three consumers, the producer has the registers for only two.
    UNROLL
    for (int i = 0; i < 2; ++i) {
      patches[i].load(source + from.offset(key + 32 * i, 0));
    }
    UNROLL
    for (int i = 0; i < 2; ++i) {
      patches[i].store(shared_address(&to) + (target ^ (key + 32 * i)));
    }
  }
}

// A slab of 128 keys by 128 channels, which three warps transpose in place. It is cut into 4 x 4 squares, and a warp
// takes a square together with its mirror image, so no warp touches another's bytes. Every instruction here delays the
// consumers, so each warp has code of its own, in which the squares are constants.
struct SquareSlab {
  using Tile = SharedTile<128, SLAB_ROW_BYTES>;
  u32 start;  // its address

  // Sixteen squares do not divide by three, so the warps take turns with the last.
  template <int WARP>
  INLINE void transpose_share(bool takes_last) const {
    constexpr int OTHER_ROW = WARP == 0 ? 2 : 1;
    mirror<0, WARP + 1>();
    mirror<OTHER_ROW, OTHER_ROW ^ (WARP + 1)>();
    mirror<WARP, WARP>();
    if (takes_last) {
      mirror<3, 3>();
    }
  }

 private:
  template <int ROW, int COLUMN>
  INLINE void mirror() const {
    constexpr int PATCHES = ROW == COLUMN ? 2 : 4;
    auto key_of = [](int patch) { return 32 * (patch < 2 ? ROW : COLUMN); };
    auto channel_of = [](int patch) { return 32 * (patch < 2 ? COLUMN : ROW) + patch % 2 * 16; };
    const u32 source = start + Tile::swizzled(lane(), 0);
    const u32 target = start + Tile::swizzled(Patch::channel_of_lane(), Patch::key_of_lane());
    Patch patches[PATCHES];
    UNROLL
    for (int i = 0; i < PATCHES; ++i) {
      patches[i].load((source + key_of(i) * SLAB_ROW_BYTES) ^ channel_of(i));
    }
    UNROLL
    for (int i = 0; i < PATCHES; ++i) {
      patches[i].store((target ^ key_of(i)) + channel_of(i) * SLAB_ROW_BYTES);
    }
  }
};
