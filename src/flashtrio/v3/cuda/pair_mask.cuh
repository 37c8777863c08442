// The masks that are not a matter of position: a tensor, a block mask and a mask_mod.
//
// A thread gets a bit for each of its scores in a partial tile. With STORED_BITS it loads them, since they were worked
// out once for all the heads that share the mask. That takes a bit for every pair, so in a long call it works them out
// itself. Without SPARSE every tile counts as partial.
#pragma once
#include "extras.cuh"
#include "tile_lists.cuh"
#include "wgmma.cuh"

// A warp's part of a tile, which starts at `query` and `key`. Its rows are keys if TRANSPOSED. The constructor gets the
// bits, so call it while the tensor cores are computing S.
template <int COLS, bool TRANSPOSED = false>
struct PairMask {
  using Tile = Accumulator<COLS>;
  static constexpr int ROWS = TRANSPOSED ? BLOCK_K : BLOCK_Q;
  bool is_partial;
  u32 bits[2] = {};  // for each of the thread's rows

  // The bit of a thread's column. This order lets classify.cu take a thread's bits from a row's with a shift and a
  // mask.
  static constexpr int bit_of(int column) { return column % 32 + column / 32 * 2; }

  INLINE PairMask() : is_partial(false) {}

  // With SPARSE, `entry` is the tile's, on the list that starts at `list`.
  INLINE PairMask(const Extras& extras, const TileLists& lists, u32 list, ListEntry entry, int batch, int head,
                  int query, int key)
      : is_partial(SPARSE ? entry.is(ListEntry::PARTIAL | ListEntry::HIDDEN) : HAS_MASKS) {
    if (SPARSE ? !entry.is(ListEntry::PARTIAL) : !HAS_MASKS) {
      return;
    }
    if constexpr (STORED_BITS) {
      const u32 row = u32(TRANSPOSED ? key : query) % ROWS;
      const uint2 stored = __ldg(lists.bits + (u64(list + entry.block()) * (2 * ROWS) + (2 * row + lane())));
      bits[0] = stored.x;
      bits[1] = stored.y;
    } else {
      const int row = (TRANSPOSED ? key : query) + lane() / 4;
      const int first_column = (TRANSPOSED ? query : key) + Tile::first_column();
      _Pragma("unroll 2") for (int column = 0; column < COLS; column += 8) {
        UNROLL
        for (int i = 0; i < 4; ++i) {
          const int across = first_column + column + i % 2;
          const int down = row + i / 2 * 8;
          const bool is_shown = extras.shows(batch, head, TRANSPOSED ? across : down, TRANSPOSED ? down : across);
          bits[i / 2] |= u32(is_shown) << bit_of(column) + i % 2;
        }
      }
    }
  }

  // [excerpt: masking a partial tile]
  INLINE void apply(Tile& s) const {
    if (is_partial) {
      UNROLL
      for (int i = 0; i < Tile::SIZE; ++i) {
        if (!(bits[Tile::half(i)] >> bit_of(Tile::column(i)) & 1)) {
          s.at[i] = minus_infinity();
        }
      }
    }
  }
  // [end: masking a partial tile]
};

// A consumer's way through a list. It reads an entry only if that may be marked, or if a feature needs its position.
struct ListReader {
  static constexpr bool READS_ALL = ALIBI || DROPOUT || FREE_SCORES;
  bool more_marked;

  INLINE ListEntry read(const TileLists& lists, u32 index, bool is_first) {
    ListEntry entry;
    if (SPARSE && (READS_ALL || is_first || more_marked)) {
      entry = lists.entry(index);
    }
    more_marked = entry.is(ListEntry::MORE_MARKED);
    return entry;
  }
};

// Zeroes one row of a tile of K or V if no query sees its key, since a weight of zero would not keep out NaN.
template <class Tile>
INLINE void clear_if_unseen(Tile& tile, int row, const TileLists& lists, u32 plane, int first_key) {
  if (!lists.is_seen(plane, first_key + row)) {
    ROLLED
    for (int chunk = 0; chunk < 8 * Tile::SLABS; ++chunk) {
      // Neighbouring rows begin with different chunks, which lie in different banks.
      reinterpret_cast<uint4*>(tile.slab[chunk / 8])[8 * row + (chunk + row) % 8] = {};
    }
  }
  fence_async_shared();
}
