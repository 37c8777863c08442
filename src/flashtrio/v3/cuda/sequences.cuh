// Where a sequence's tokens lie, and which of them see each other. flashtrio/sequences.py describes packed ones.
#pragma once
#include "order.cuh"
#include "tma.cuh"

enum Side { QUERIES, KEYS };
constexpr int LEADING = 2;

// The queries or the keys of one sequence.
struct Span {
  int place;  // in the batch. If VARLEN, the token at which they end
  int length;

  INLINE int batch() const { return VARLEN ? 0 : place; }
  INLINE int start() const { return VARLEN ? place - length : 0; }
  INLINE Corner corner(int head, int row) const { return {place, head, VARLEN ? FAR - length + row : row}; }
};

// Query i stands at p = i + offset(). If CAUSAL it sees no key beyond p + right, and in a WINDOW none before p - left.
struct Sequence {
  Span queries, keys;
  int left, right;

  INLINE int offset() const { return keys.length - queries.length; }
  INLINE int keys_end(int row) const { return CAUSAL ? min(keys.length, row + 1 + keys.length - queries.length + right) : keys.length; }
  // These may lie outside the sequence.
  INLINE int first_key(int row) const { return row + offset() - left; }
  INLINE int first_to_see(int key) const { return key - offset() - right; }
  INLINE int last_to_see(int key) const { return key - offset() + left; }

  // For a whole warp.
  INLINE Sequence made_uniform() const {
    if (!VARLEN) return *this;
    return {{uniform(queries.place), uniform(queries.length)}, {uniform(keys.place), uniform(keys.length)}, left, right};
  }
};

struct Sequences {  // v3/arguments.py packs this
  int seqlen_q, seqlen_k;  // if VARLEN, of all sequences together
  int left, right;
  const int* bounds;       // bounds.cu wrote them
  int rows;

  INLINE Span span(Side side, int batch) const {
    if (!VARLEN) return {batch, side == QUERIES ? seqlen_q : seqlen_k};
    const int end = bound(side, batch + 1);
    return {end, end - bound(side, batch)};
  }
  INLINE Sequence at(int batch) const { return {span(QUERIES, batch), span(KEYS, batch), left, WINDOW ? right : 0}; }

  // The number of a query among those of all heads, as the LSE lies.
  INLINE u64 row_index(Span queries, u32 heads, int head, int row) const {
    return u64(queries.batch() * heads + head) * seqlen_q + queries.start() + row;
  }

  static INLINE u32 first_slot(int start, int batch, u32 block) { return VARLEN ? u32(start) / block + batch : 0; }

  // If VARLEN, a launch's ranks are slots. This finds the sequence, and the rank within it, which may be one too many.
  // [excerpt: varlen lookup]
  INLINE Place locate(Side side, Place place, u32 block) const {
    if (!VARLEN) return place;
    int low = 0;
    ROLLED for (int count = rows; count > 1; count -= count / 2)
      if (const int middle = low + count / 2; first_slot(bound(side, middle), middle, block) <= place.rank) low = middle;
    return {low, place.head, int(place.rank - first_slot(bound(side, low), low, block))};
  }

 private:
  INLINE int bound(Side side, int index) const { return __ldg(bounds + (side * (rows + 1) + index)); }
};
