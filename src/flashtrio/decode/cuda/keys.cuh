// Which keys a warp reads, and their way from the cache to shared memory.
#pragma once
#include "variant.cuh"  // written by stream.py: ELEMENT, HEAD_DIM, WARPS, STAGES and the features
#include "ptx.cuh"

constexpr int KEYS = 16;  // in a block
constexpr int ROW_BYTES = 2 * HEAD_DIM, CHUNKS = ROW_BYTES / 16, TILE_BYTES = KEYS * ROW_BYTES;
constexpr int STAGE_BYTES = 2 * TILE_BYTES;  // K, then V

// Chunk c of row r lies at c ^ r % 8, so that ldmatrix meets no bank conflict. Tiles are aligned to a row.
INLINE u32 chunk_at(u32 tile, u32 row, u32 chunk) { return (tile + row * ROW_BYTES) ^ (chunk ^ row % 8) * 16; }

// For numbers below 2^31. A true division takes 20 instructions, which a kernel this short fetches from HBM.
struct Divisor {
  u32 value, multiplier, shift;

  INLINE friend u32 operator/(u32 n, const Divisor& d) { return u64(n) * d.multiplier >> d.shift; }
  INLINE friend u32 operator%(u32 n, const Divisor& d) { return n - n / d * d.value; }
};

struct Strided {
  const char* base;
  u64 batch, row, head;  // in bytes

  INLINE const char* at(u32 b, u32 r, u32 h) const { return base + b * batch + r * row + h * head; }
};

struct Cache {  // as caching.py describes it
  Strided k, v;
  const int *seqlens, *starts, *table;
  Divisor page_size;
  int seqlen, added, capacity, rows, pages;
  int passing_keys;  // a sequence with at most this many to read asks L2 to evict them first
};

struct Span { int begin, end; };  // of keys

// A warp's turns are the blocks first, first + step, and so on. It looks up the pages of 32 at once.
struct Reader {
  const Cache& cache;
  int batch, head, first, step;
  int pages;          // each lane has one turn's
  bool lost = false;  // whether a page that it needed lies outside the cache

  INLINE Reader(const Cache& cache, int batch, int head, int first, int step)
      : cache(cache), batch(batch), head(head), first(first), step(step), pages(look_up(0)) {}

  INLINE int block(int turn) const { return first + turn * step; }

  // HBM would idle until the length has come, so this reads no further than the capacity instead.
  INLINE void prefetch_first() const {
    constexpr int LINES = ROW_BYTES / 128;
    const u32 page = nearest(PAGED ? __shfl_sync(~0u, pages, 0) : batch), line = lane() % LINES * 128;
    const u32 place = place_of(min(first * KEYS + int(lane() / LINES % KEYS), cache.capacity - 1));
    prefetch(cache.k.at(page, place, head) + line), prefetch(cache.v.at(page, place, head) + line);
  }

  // Slots outside the span may hold NaN. They are not read, and arrive as zeros.
  INLINE void start_turn(int turn, Span span, u32 stage, u64 policy) {
    constexpr int AT_ONCE = 32 / CHUNKS;  // rows
    const int named = PAGED ? __shfl_sync(~0u, pages, turn % 32) : batch, page = nearest(named), key = block(turn) * KEYS;
    lost |= page != named && key < span.end;
    const u32 row = lane() / CHUNKS, chunk = lane() % CHUNKS, place = place_of(key) + row;
    const char *k = cache.k.at(page, place, head) + chunk * 16, *v = cache.v.at(page, place, head) + chunk * 16;
    UNROLL for (int i = 0; i < KEYS; i += AT_ONCE) {
      const u32 to = chunk_at(stage, row + i, chunk);
      const bool inside = u32(key + row + i - span.begin) < u32(span.end - span.begin);
      start_copy_or_zero(to, k, inside, policy), start_copy_or_zero(to + TILE_BYTES, v, inside, policy);
      k += AT_ONCE * cache.k.row, v += AT_ONCE * cache.v.row;
    }
    commit_copies();
    if (PAGED && turn % 32 == 31) pages = look_up(turn + 1);  // while the copies are on their way
  }

 private:
  INLINE int nearest(int page) const { return PAGED ? min(max(page, 0), cache.rows - 1) : page; }
  INLINE u32 place_of(u32 key) const { return PAGED ? key % cache.page_size : key; }

  INLINE int look_up(int turn) const {
    if (!PAGED) return batch;
    const u32 entry = min(u32(block(turn + lane())) * KEYS / cache.page_size, u32(cache.pages - 1));
    return __ldg(cache.table + u64(batch) * cache.pages + entry);
  }
};
