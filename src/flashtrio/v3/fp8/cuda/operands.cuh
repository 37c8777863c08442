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

// A slab of 128 keys by 128 channels, which three warps transpose in place. It is cut into 8 x 8 squares. Here the two
// halves of a patch are a square and its mirror image, or two squares on the diagonal, so no patch touches another's
// bytes. Every instruction delays the consumers, so each warp has code of its own, in which the squares are constants.
struct SquareSlab {
  using Tile = SharedTile<128, SLAB_ROW_BYTES>;
  u32 start;  // its address

  template <int WARP>
  INLINE void transpose_share() const {
    u32 source = Tile::swizzled(lane() % 16, 0);
    u32 target = Tile::swizzled(Patch::channel_of_lane(), 0);
    pin_register(source);  // Otherwise the compiler would keep every address in a register of its own.
    pin_register(target);
    constexpr int FIRST = 11 * WARP;
    constexpr int COUNT = WARP == 2 ? 10 : 11;
    // A load waits long while the tensor cores read shared memory, so the loads run as far ahead as registers allow.
    constexpr int AHEAD = 2;
    Patch patches[COUNT];
    UNROLL
    for (int i = 0; i < COUNT + AHEAD; ++i) {
      if (i < COUNT) {
        patches[i].load(address(FIRST + i, source, /*mirrored=*/false));
      }
      if (i >= AHEAD) {
        patches[i - AHEAD].store(address(FIRST + i - AHEAD, target, /*mirrored=*/true));
      }
    }
  }

 private:
  // A square's row and column differ in the bits `apart`. For each value of that, four patches cover all rows.
  INLINE u32 address(int patch, u32 in_square, bool mirrored) const {
    const int apart = patch / 4;
    const int to_second = apart ? apart : 4;
    const int bit = to_second & -to_second;
    const int row = patch % 4 % bit + patch % 4 / bit * 2 * bit;
    const int own_row = mirrored ? row ^ apart : row;
    const u32 lanes = in_square ^ lane() / 16 * Tile::offset(16 * to_second, 16 * to_second);
    return start + (lanes ^ Tile::offset(16 * own_row, 16 * (own_row ^ apart)));
  }
};
