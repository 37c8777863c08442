// The masks that are not a matter of position: a tensor, a block mask and a mask_mod.
//
// A thread gets a bit for each of its scores in a partial tile. With STORED_BITS it loads them, since they were worked
// out once for all the heads that share the mask. That takes a bit for every pair, so in a long call it works them out
// itself. Without SPARSE every tile counts as partial.
#pragma once
#include "extras.cuh"
#include "mask.cuh"
#include "tile_lists.cuh"
#include "wgmma.cuh"

// The bits of one thread's scores in a warp's part of a tile. Its rows are keys if TRANSPOSED.
template <int COLS, bool TRANSPOSED = false>
struct PairBits {
  using Tile = Accumulator<COLS>;
  static constexpr int ROWS = TRANSPOSED ? BLOCK_K : BLOCK_Q;
  u32 of_row[2];

  // The bit of a thread's column. In this order, classify.cu takes a thread's bits from a row's by a shift and a mask.
  static constexpr int bit_of(int column) { return column % 32 + column / 32 * 2; }

  // `tile` counts among all the tiles of the lists. The warp's part starts at `query` and `key`.
  INLINE void load(const TileLists& lists, u32 tile, int query, int key) {
    const u32 row = u32(TRANSPOSED ? key : query) % ROWS;
    const uint2 stored = __ldg(lists.bits + (u64(tile) * (2 * ROWS) + (2 * row + lane())));
    of_row[0] = stored.x;
    of_row[1] = stored.y;
  }

  INLINE void evaluate(const Extras& extras, int batch, int head, int query, int key) {
    const int row = (TRANSPOSED ? key : query) + lane() / 4;
    const int first_column = (TRANSPOSED ? query : key) + Tile::first_column();
    of_row[0] = of_row[1] = 0;
    // A block mask takes two loads for each pair, and the backward has registers for few of them at once.
    constexpr int AT_ONCE = !TRANSPOSED || !HAS_BLOCK_MASK ? 8 : HAS_MASK || HAS_MASK_MOD ? 1 : 4;
#pragma unroll AT_ONCE
    for (int i = 0; i < Tile::SIZE; ++i) {
      const int across = first_column + Tile::column(i);
      const int down = row + Tile::half(i) * 8;
      const bool is_shown = extras.shows(batch, head, TRANSPOSED ? across : down, TRANSPOSED ? down : across);
      const u32 bit = u32(is_shown) << bit_of(Tile::column(i));
      of_row[0] |= Tile::half(i) ? 0 : bit;
      of_row[1] |= Tile::half(i) ? bit : 0;
    }
  }

  // [excerpt: masking a partial tile]
  INLINE void apply(Tile& s) const {
    UNROLL
    for (int i = 0; i < Tile::SIZE; ++i) {
      if (!(of_row[Tile::half(i)] >> bit_of(Tile::column(i)) & 1)) {
        s.at[i] = minus_infinity();
      }
    }
  }
  // [end: masking a partial tile]
};

// Where a consumer warp is. The blocks that pass it are of keys in the forward, and of queries in the backward.
struct WarpPlace {
  int batch;  // as the caller counts
  int head;
  int query, key;  // the first of the warp's scores. The passing side is that of block 0.
};

// All the masks of one step of a warp. The constructor gets the bits, so call it while the tensor cores compute S.
template <int COLS, bool BY_KEYS, bool TRANSPOSED = false>
struct StepMasks {
  // A full tile needs no entry, unless a feature needs its position.
  static constexpr bool READS_ALL = ALIBI || DROPOUT || FREE_SCORES || (BY_KEYS && WINDOW);
  ListEntry entry;
  int query, key;  // With SPARSE they are right only where the entry has been read.
  PairBits<COLS, TRANSPOSED> bits;

  // Without SPARSE the step is at block `at`. With it, the step is at entry `at` of the list that starts at `list`.
  INLINE StepMasks(const Extras& extras, const TileLists& lists, u32 list, int at, bool may_be_marked,
                   WarpPlace place) {
    auto move_to = [&](int block) {
      query = place.query + BY_KEYS * block * BLOCK_Q;
      key = place.key + !BY_KEYS * block * BLOCK_K;
    };
    if constexpr (!SPARSE) {
      move_to(at);
      if constexpr (HAS_MASKS) {
        bits.evaluate(extras, place.batch, place.head, query, key);
      }
    } else if (READS_ALL || may_be_marked) {
      entry = lists.entry_behind_a_branch(list + at);
      move_to(entry.block());
      if (!entry.is(ListEntry::PARTIAL)) {
        bits = {};
      } else if constexpr (STORED_BITS) {
        bits.load(lists, list + entry.block(), query, key);
      } else {
        bits.evaluate(extras, place.batch, place.head, query, key);
      }
    }
  }

  INLINE void apply(Accumulator<COLS>& s, const SeqlenInfo& seqlen_info) const {
    if (SPARSE && !entry.is(ListEntry::PARTIAL | ListEntry::HIDDEN | ListEntry::EDGE)) {
      return;
    }
    if (SPARSE ? entry.is(ListEntry::PARTIAL | ListEntry::HIDDEN) : HAS_MASKS) {
      bits.apply(s);
    }
    const Mask by_position{seqlen_info, query, key};
    TRANSPOSED ? by_position.apply_transposed(s) : by_position.apply(s);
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
