// Which blocks of keys a warp reads, and how they get from the KV cache to shared memory.
#pragma once
#include "variant.cuh"  // split_kv_cuda.py writes it: ELEMENT, HEAD_DIM, ROWS, WARPS, STAGES and the feature flags.
#include "mma_sync.cuh"
// It needs the types above.
#include "addressing.cuh"

constexpr int BLOCK_K = 16;  // The keys in a block.
constexpr int ROW_BYTES = 2 * HEAD_DIM;
constexpr int CHUNKS = ROW_BYTES / 16;  // A row is copied in chunks of 16 bytes.
constexpr int TILE_BYTES = BLOCK_K * ROW_BYTES;
constexpr int STAGE_BYTES = 2 * TILE_BYTES;  // A pipeline stage holds a tile of K and then one of V.

// Tiles are swizzled so that ldmatrix meets no bank conflict: chunk c of row r lies at c ^ r % 8. A tile's address must
// be a multiple of ROW_BYTES.
INLINE u32 chunk_at(u32 tile, u32 row, u32 chunk) { return (tile + row * ROW_BYTES) ^ (chunk ^ row % 8) * 16; }

// The KV cache, as `Cache` in params.py describes it.
struct Cache {
  Strided k, v;
  const int* seqlens;
  const int* starts;
  const int* page_table;
  Divisor page_size;
  int seqlen;
  int added;
  int capacity;
  int num_pages;  // In the whole cache.
  int pages_per_sequence;
  int evict_first_keys;  // A sequence that reads at most this many keys asks L2 to evict them first.
};

struct KeyRange {
  int begin, end;
};

// In its iteration n, a warp reads the block of keys first + n * step. Each lane looks up one iteration's page, so the
// page table is read only once in 32 iterations.
struct KvLoader {
  const Cache& cache;
  int batch, head;
  int first, step;
  int lane_page;
  bool met_bad_page = false;  // Whether a page that it needed lies outside the cache.

  INLINE KvLoader(const Cache& cache, int batch, int head, int first, int step)
      : cache(cache), batch(batch), head(head), first(first), step(step), lane_page(look_up_pages(0)) {}

  INLINE int n_block(int iteration) const { return first + iteration * step; }

  // HBM would idle until the sequence's length has arrived, so this bounds the first block by the capacity instead.
  INLINE void prefetch_first() const {
    constexpr int LINES = ROW_BYTES / 128;
    const u32 page = clamp_page(PAGED ? __shfl_sync(~0u, lane_page, 0) : batch);
    const u32 line = lane() % LINES * 128;
    const u32 slot = slot_of(min(first * BLOCK_K + int(lane() / LINES % BLOCK_K), cache.capacity - 1));
    prefetch(cache.k.at(page, slot, head) + line);
    prefetch(cache.v.at(page, slot, head) + line);
  }

  // Starts to copy one block of K and V. Slots outside `keys` may hold NaN, so they are not read and arrive as zeros.
  INLINE void start_load(int iteration, KeyRange keys, u32 stage, u64 policy) {
    constexpr int ROWS_AT_ONCE = 32 / CHUNKS;
    const int entry = PAGED ? __shfl_sync(~0u, lane_page, iteration % 32) : batch;
    const int page = clamp_page(entry);
    const int key = n_block(iteration) * BLOCK_K;
    met_bad_page |= page != entry && key < keys.end;

    const u32 row = lane() / CHUNKS;
    const u32 chunk = lane() % CHUNKS;
    const u32 slot = slot_of(key) + row;
    const char* k = cache.k.at(page, slot, head) + chunk * 16;
    const char* v = cache.v.at(page, slot, head) + chunk * 16;
    UNROLL
    for (int i = 0; i < BLOCK_K; i += ROWS_AT_ONCE) {
      const u32 to = chunk_at(stage, row + i, chunk);
      const bool inside = u32(key + row + i - keys.begin) < u32(keys.end - keys.begin);
      start_copy_or_zero(to, k, inside, policy);
      start_copy_or_zero(to + TILE_BYTES, v, inside, policy);
      k += ROWS_AT_ONCE * cache.k.row;
      v += ROWS_AT_ONCE * cache.v.row;
    }
    commit_copies();
    // The next pages are looked up while these copies are in flight.
    if (PAGED && iteration % 32 == 31) {
      lane_page = look_up_pages(iteration + 1);
    }
  }

 private:
  INLINE int clamp_page(int page) const { return PAGED ? min(max(page, 0), cache.num_pages - 1) : page; }
  INLINE u32 slot_of(u32 key) const { return PAGED ? key % cache.page_size : key; }

  INLINE int look_up_pages(int iteration) const {
    if (!PAGED) {
      return batch;
    }
    const u32 key = u32(n_block(iteration + lane())) * BLOCK_K;
    const u32 index = min(key / cache.page_size, u32(cache.pages_per_sequence - 1));
    return __ldg(cache.page_table + u64(batch) * cache.pages_per_sequence + index);
  }
};
