// With SPARSE, a work tile visits only the blocks on its list. v3/sparse/cuda makes the lists on the device.
//
// A plane is the scores of one head of one sequence, and heads or sequences that have the same mask share one. It is
// cut into the kernel's own tiles of BLOCK_Q x BLOCK_K. A line is the tiles that one work tile could visit. A tile is
// empty if it has no visible score, full if only the positions of mask.cuh hide any, and partial otherwise.
#pragma once
#include "base.cuh"

// A tile's index among those of a TileLists, and whether it is partial.
struct TilePlace {
  u32 index;
  bool is_partial;
};

// One block on a list.
struct ListEntry {
  static constexpr u32 PARTIAL = 1;
  static constexpr u32 HAS_UNSEEN = 2;  // Some keys of the tile are seen by no query at all. They may hold NaN.
  u32 bits;

  INLINE int block() const { return bits / 4; }
  INLINE TilePlace place_in(u32 list) const { return {list + block(), bool(bits & PARTIAL)}; }
  INLINE bool has_unseen() const { return bits & HAS_UNSEEN; }
};

// What a producer needs to start on a line.
struct alignas(8) LineHead {
  int line;
  int count;  // at least 1
};

// v3/sparse/lists.py packs this.
struct TileLists {
  u32* entries;     // (planes, lines, blocks). A list is in rising order.
  LineHead* heads;  // (planes, lines), with the longest list first, unless the kernel is deterministic
  u32* seen;        // (planes, seen_words), with a bit for each key that some query sees
  uint2* bits;      // (planes, lines, blocks, warps, 32): with STORED_BITS, pair_mask.cuh's bits of each partial tile
  u32* turns;       // (planes, lines, blocks): in a deterministic backward, how many earlier lines list the block
  u32 lines, blocks, seen_words;
  u32 batch_stride, head_stride;  // in planes

  INLINE u32 plane(int batch, int head) const { return batch * batch_stride + head * head_stride; }

  // The index of a line's first tile.
  INLINE u32 start(int batch, int head, u32 line) const { return (plane(batch, head) * lines + line) * blocks; }

  INLINE ListEntry entry(u32 index) const { return {__ldg(entries + index)}; }

  INLINE LineHead head_of(int batch, int head, u32 rank) const { return heads[plane(batch, head) * lines + rank]; }

  INLINE bool is_seen(u32 plane, u32 key) const { return seen[plane * seen_words + key / 32] >> key % 32 & 1; }
};
