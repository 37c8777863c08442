// The tensor memory accelerator: one thread asks for a tile, and the hardware moves it.
// Rows past the end of a sequence, and channels past the head dim, read as zero and are never written.
#pragma once
#include "pipeline.cuh"

struct alignas(64) TensorMap { u64 opaque[16]; };
struct Corner { int batch, head, row; };

// The map of VARLEN sequences has FAR rows, of which a sequence is the last few, so TMA itself stops at its end. The
// batch axis steps by single tokens, to that end. A fifth axis, always at FAR, goes back by as many rows.
constexpr int FAR = 1 << 30;

constexpr int slabs_of(int channels) { return (channels + SLAB_WORDS - 1) / SLAB_WORDS; }  // in 16 bits
constexpr int HEAD_SLABS = slabs_of(HEAD_DIM), VALUE_SLABS = slabs_of(VALUE_DIM);

template <int ROWS, int ROW_BYTES = HEAD_SLABS * SLAB_WORDS * INPUT_BYTES> struct alignas(1024) SharedTile {
  static constexpr int PITCH = ROW_BYTES < SLAB_ROW_BYTES ? ROW_BYTES : SLAB_ROW_BYTES, SLABS = ROW_BYTES / PITCH;
  char slab[SLABS][ROWS * PITCH];

  static constexpr u32 offset(u32 row, u32 byte) { return (byte / PITCH * ROWS + row) * PITCH + byte % PITCH; }
  // Where a byte really lies: TMA and the tensor cores shuffle each row's 16-byte chunks to spread them over the banks.
  static constexpr u32 swizzled(u32 row, u32 byte) { return offset(row, byte) ^ (row * PITCH / 8 & PITCH - 16); }
};
template <int ROWS> using ValueTile = SharedTile<ROWS, VALUE_SLABS * SLAB_WORDS * INPUT_BYTES>;

// These are the operands %0 to %5 of each instruction, which has either four axes or five.
#define AT(slab) "l"(&map), "r"(slab * SLAB_WORDS), "r"(at.row), "r"(at.head), "r"(at.batch), "r"(FAR)
#define TMA(BEFORE, BETWEEN, AFTER, ...)                                                                 \
  if (VARLEN) asm volatile(BEFORE "5d" BETWEEN "[%0, {%1, %2, %3, %4, %5}]" AFTER :: __VA_ARGS__ : "memory"); \
  else asm volatile(BEFORE "4d" BETWEEN "[%0, {%1, %2, %3, %4}]" AFTER :: __VA_ARGS__ : "memory")

template <class Tile> INLINE void load_tile(Tile& tile, const TensorMap& map, Corner at, Barrier& filled) {
  filled.expect(sizeof(tile));
  UNROLL for (int slab = 0; slab < Tile::SLABS; ++slab)
    TMA("cp.async.bulk.tensor.", ".shared::cluster.global.mbarrier::complete_tx::bytes [%6], ", ", [%7];",
        AT(slab), "r"(shared_address(tile.slab[slab])), "r"(shared_address(&filled)));
}

template <int SLABS = SharedTile<CONSUMER_ROWS>::SLABS> INLINE void prefetch_to_l2(const TensorMap& map, Corner at) {
  UNROLL for (int slab = 0; slab < SLABS; ++slab) TMA("cp.async.bulk.prefetch.tensor.", ".L2.global ", ";", AT(slab));
}

// The whole warp calls this, and one lane acts. A branch on the lane would cost the caller its uniform registers.
INLINE void store_slab(const TensorMap& map, Corner at, int slab, u32 source) {
  TMA("{.reg .pred chosen; elect.sync _|chosen, 0xffffffff; @chosen cp.async.bulk.tensor.", ".global.shared::cta.bulk_group ",
      ", [%6]; cp.async.bulk.commit_group;}", AT(slab), "r"(source));
}

// Waits until this thread's stores have left shared memory.
INLINE void await_stores() { asm volatile("cp.async.bulk.wait_group.read %0;" :: "n"(0) : "memory"); }
