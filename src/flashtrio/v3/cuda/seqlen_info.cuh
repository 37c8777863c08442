// Where a sequence's tokens lie, and which of its queries and keys see each other.
//
// With VARLEN, sequences of different lengths lie end to end in a batch of one. Varlen in flashtrio/params.py defines
// their table of bounds, and the slots: the numbering of blocks that a launch uses because it cannot know the lengths.
#pragma once
#include "tma.cuh"

enum Side { QUERIES, KEYS };

// The table of bounds has this many extra sequences before the caller's, and as many after them.
constexpr int LEADING = 2;

// One block of tokens of one head. `block` is an m_block if the tokens are queries, and an n_block if they are keys.
struct BlockCoord {
  int batch;
  int head;
  int block;
};

// The queries or the keys of one sequence.
struct Span {
  int place;  // the index in the batch, or with VARLEN the token at which the sequence ends
  int length;

  INLINE int batch() const { return VARLEN ? 0 : place; }
  INLINE int start() const { return VARLEN ? place - length : 0; }
  INLINE Corner corner(int head, int row) const { return {place, head, VARLEN ? FAR - length + row : row}; }
};

// One sequence. Query i stands at position p = i + offset() among the keys. With CAUSAL it sees no key after
// p + window_right, and with WINDOW it sees none before p - window_left.
struct SeqlenInfo {
  Span queries;
  Span keys;
  int window_left;
  int window_right;

  INLINE int offset() const { return keys.length - queries.length; }

  // One past the last key that the query `row` sees.
  INLINE int keys_end(int row) const {
    return CAUSAL ? min(keys.length, row + 1 + keys.length - queries.length + window_right) : keys.length;
  }

  // The first key that a query sees, and the first and last query that see a key. These may lie outside the sequence.
  INLINE int first_key(int row) const { return row + offset() - window_left; }
  INLINE int first_query(int key) const { return key - offset() - window_right; }
  INLINE int last_query(int key) const { return key - offset() + window_left; }

  // A copy that can live in uniform registers. The whole warp must call this.
  INLINE SeqlenInfo made_uniform() const {
    if constexpr (!VARLEN) {
      return *this;
    } else {
      return {{uniform(queries.place), uniform(queries.length)},
              {uniform(keys.place), uniform(keys.length)},
              window_left,
              window_right};
    }
  }
};

// All the sequences of a call. v3/arguments.py packs this.
struct Seqlens {
  int seqlen_q, seqlen_k;  // with VARLEN, the totals over all sequences
  int window_left, window_right;
  const int* bounds;  // the table that bounds.cu wrote, with VARLEN
  int num_sequences;  // in that table

  INLINE Span span(Side side, int batch) const {
    if constexpr (!VARLEN) {
      return {batch, side == QUERIES ? seqlen_q : seqlen_k};
    } else {
      const int end = bound(side, batch + 1);
      return {end, end - bound(side, batch)};
    }
  }

  INLINE SeqlenInfo info(int batch) const {
    return {span(QUERIES, batch), span(KEYS, batch), window_left, WINDOW ? window_right : 0};
  }

  // A query's index in a (batch, heads, seqlen_q) tensor, such as the LSE.
  INLINE u64 row_index(Span queries, u32 heads, int head, int row) const {
    return u64(queries.batch() * heads + head) * seqlen_q + queries.start() + row;
  }

  // The slot of the first block of the sequence `batch`, which begins at the token `start`.
  static INLINE u32 first_slot(int start, int batch, u32 block_size) {
    return VARLEN ? u32(start) / block_size + batch : 0;
  }

  // With VARLEN, a launch counts slots in place of blocks. This finds a slot's sequence by binary search, and its
  // block within that sequence. The block may be one past the sequence's last.
  // [excerpt: varlen lookup]
  INLINE BlockCoord locate(Side side, BlockCoord slot, u32 block_size) const {
    if constexpr (!VARLEN) {
      return slot;
    } else {
      int low = 0;
      ROLLED
      for (int count = num_sequences; count > 1; count -= count / 2) {
        const int middle = low + count / 2;
        if (first_slot(bound(side, middle), middle, block_size) <= slot.block) {
          low = middle;
        }
      }
      return {low, slot.head, int(slot.block - first_slot(bound(side, low), low, block_size))};
    }
  }

 private:
  INLINE int bound(Side side, int index) const { return __ldg(bounds + (side * (num_sequences + 1) + index)); }
};
