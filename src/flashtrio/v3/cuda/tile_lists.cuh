// With SPARSE, a work tile visits only the blocks on its list. v3/sparse/cuda makes the lists on the device.
//
// A plane is the scores of one head of one sequence, and heads or sequences that have the same mask share one. It is
// cut into the kernel's own tiles of BLOCK_Q x BLOCK_K. A line is the tiles that one work tile could visit. A tile is
// empty if it has no visible score, and full if it has no hidden one. Any other is marked: as an edge if the positions
// of mask.cuh hide some scores, and as partial if the masks of pair_mask.cuh do.
//
// A list has its marked tiles at its end, where a work tile starts. Past those, consumers need not even read it.
#pragma once
#include "base.cuh"

// One tile on a list.
struct ListEntry {
  static constexpr u32 PARTIAL = 1;
  static constexpr u32 EDGE = 2;
  static constexpr u32 HIDDEN = 4;        // It is empty, and listed only because its line has no other.
  static constexpr u32 HAS_UNSEEN = 8;    // Some keys of the tile are seen by no query at all. They may hold NaN.
  static constexpr u32 MORE_MARKED = 16;  // The entry before it is marked too.
  static constexpr u32 BLOCK = 32;        // The bits from this one on count its block.
  u32 bits = 0;

  INLINE int block() const { return bits / BLOCK; }
  INLINE bool is(u32 flags) const { return bits & flags; }
};

// What a producer needs to start on a line.
struct alignas(16) LineHead {
  int line;
  int count;  // at least 1
  int last_block;
};

// v3/sparse/lists.py packs this.
struct TileLists {
  u32* entries;     // (planes, lines, blocks)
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

  // The same, in a loop that runs once. ptxas would otherwise turn the branch around it into predicates, and put all
  // that follows from the entry between the matmuls of every step.
  INLINE ListEntry entry_behind_a_branch(u32 index) const {
    u32 bits;
    ROLLED
    do {
      bits = __ldg(entries + index++);
    } while (bits == ~0u);
    return {bits};
  }

  INLINE LineHead head_of(int batch, int head, u32 rank) const { return heads[plane(batch, head) * lines + rank]; }

  INLINE bool is_seen(u32 plane, u32 key) const { return seen[plane * seen_words + key / 32] >> key % 32 & 1; }
};
