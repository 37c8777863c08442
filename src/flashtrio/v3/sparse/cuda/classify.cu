// Finds out which tiles are empty, full, on an edge or partial, and stores the bits of the partial ones.
//
// A thread block has a few tiles. Most are settled by their position, the block mask or the range of the mask_mod,
// which one warp does for each. All warps then look at every pair of the others, each at a cell of 32 x 32. A lane has
// one key and goes through the queries, so a warp reads adjacent bytes of a mask tensor.
#include "plan.cuh"
#include "range.cuh"

constexpr int WARPS = 16;
constexpr int ROWS = TRANSPOSED ? BLOCK_K : BLOCK_Q;  // of the main kernel's accumulator
static_assert(BLOCK_K <= 128 && BLOCK_Q <= 128 && BLOCK_Q % 32 == 0);

struct Tile {
  u32 index, plane;
  int batch, head;
  int first_query, last_query, first_key, last_key;
  bool is_open = false;  // It is not settled.
  bool is_edge;
  bool all_listed = true;
  bool mod_holds;

  INLINE Tile(const Arguments& args, u32 index) : index(index), plane(index / args.lists.blocks / args.lists.lines) {
    const u32 block = index % args.lists.blocks;
    const u32 line = index / args.lists.blocks % args.lists.lines;
    batch = plane / args.heads;
    head = plane % args.heads;
    first_query = (BY_KEYS ? block : line) * BLOCK_Q;
    first_key = (BY_KEYS ? line : block) * BLOCK_K;
    last_query = min(first_query + BLOCK_Q, args.seqlens.seqlen_q) - 1;
    last_key = min(first_key + BLOCK_K, args.seqlens.seqlen_k) - 1;
  }

  // The queries of this tile that see a key by its position. The range may be empty.
  INLINE Range queries_of(const SeqlenInfo& info, int key) const {
    const int last = WINDOW ? min(info.last_query(key), last_query) : last_query;
    return {CAUSAL ? max(info.first_query(key), first_query) : first_query, key > last_key ? -1 : last};
  }

  // Notes that some query sees the lanes' keys, which begin at a multiple of 16. The whole warp must call this.
  INLINE void mark_seen(const TileLists& lists, int key, bool is_seen) const {
    const u32 bits = __ballot_sync(~0u, is_seen) >> lane() / 16 * 16 & 0xffff;
    if (lane() % 16 == 0 && bits) {
      atomicOr(lists.seen + (plane * lists.seen_words + key / 32), bits << key % 32);
    }
  }
};

struct Shared {
  u32 words[128][4];  // a bit for each column of each row
  Tile tiles[WARPS];
};

// Each lane has a row of a 32 x 32 matrix of bits, and gets a column. Each round swaps the off-diagonal parts of
// blocks.
INLINE u32 transposed_bits(u32 row) {
  UNROLL
  for (u32 size = 16, low = 0xffff; size > 0; size /= 2, low ^= low << size) {
    const u32 other = __shfl_xor_sync(~0u, row, size);
    row = lane() & size ? row & ~low | other >> size & low : row & low | other << size & ~low;
  }
  return row;
}

// One warp's work. It either writes the tile's state, or leaves the tile open.
INLINE void try_to_settle(Tile& tile, const Arguments& args, const Extras& extras) {
  const SeqlenInfo info = args.seqlens.info(tile.batch);
  tile.is_edge = tile.first_key + BLOCK_K > info.keys_end(tile.first_query) ||
                 (WINDOW && info.first_key(tile.last_query) > tile.first_key);
  bool may_show =
      tile.first_key < info.keys_end(tile.last_query) && (!WINDOW || info.first_key(tile.first_query) <= tile.last_key);
  if constexpr (HAS_BLOCK_MASK) {
    const int shift = extras.block_shift;
    bool any_listed = false;
    for (int line = tile.first_query >> shift; line <= tile.last_query >> shift; ++line) {
      const int listed = extras.listed(tile.batch, tile.head, line, tile.first_key >> shift, tile.last_key >> shift);
      any_listed |= listed > 0;
      tile.all_listed &= listed > (tile.last_key >> shift) - (tile.first_key >> shift);
    }
    may_show &= any_listed;
  }
  // [excerpt: settling a tile]
  const Range by_mod = range_of_mask_mod(extras.captures, tile.batch, tile.head, {tile.first_query, tile.last_query},
                                         {tile.first_key, tile.last_key});
  tile.mod_holds = by_mod.low;
  may_show &= by_mod.high;

  tile.is_open = may_show && (HAS_MASK || !tile.all_listed || !tile.mod_holds);
  // [end: settling a tile]
  if (tile.is_open) {
    return;
  }
  args.states[tile.index] = may_show ? VISIBLE | tile.is_edge * ListEntry::EDGE : EMPTY;
  for (int ahead = 0; may_show && ahead < BLOCK_K; ahead += 32) {
    const int key = tile.first_key + ahead + lane();
    const Range queries = tile.queries_of(info, key);
    tile.mark_seen(args.lists, key, queries.low <= queries.high);
  }
}

// The whole thread block's work.
INLINE void look_at_pairs(const Tile& tile, const Arguments& args, const Extras& extras, Shared& shared) {
  const int key_cell = threadIdx.x / 32 % 4;
  const int query_cell = threadIdx.x / 128;
  const int key = tile.first_key + 32 * key_cell + lane();
  const int query = tile.first_query + 32 * query_cell;
  u32 shown = 0;
  u32 by_position = 0;
  if (32 * query_cell < BLOCK_Q && 32 * key_cell < BLOCK_K) {
    UNROLL
    for (int i = 0; i < 32; ++i) {
      shown |= u32(extras.shows(tile.batch, tile.head, query + i, key, tile.all_listed, tile.mod_holds)) << i;
    }
    const Range queries = tile.queries_of(args.seqlens.info(tile.batch), key);
    const int low = max(int(queries.low) - query, 0);
    const int high = min(int(queries.high) - query, 31);
    by_position = low <= high ? ~0u << low & ~0u >> 31 - high : 0;
    tile.mark_seen(args.lists, key, shown & by_position);
    if constexpr (TRANSPOSED) {
      shared.words[32 * key_cell + lane()][query_cell] = shown;
    } else {
      shared.words[32 * query_cell + lane()][key_cell] = transposed_bits(shown);
    }
  }
  const bool any_shown = __syncthreads_or((shown & by_position) != 0);
  const bool any_hidden = __syncthreads_or((~shown & by_position) != 0);
  const u32 flags = tile.is_edge * ListEntry::EDGE | any_hidden * ListEntry::PARTIAL;
  args.states[tile.index] = any_shown ? VISIBLE | flags : EMPTY;

  // Each thread puts together what one thread of the main kernel will load.
  if (STORED_BITS && any_shown && any_hidden && threadIdx.x < 2 * ROWS) {
    constexpr int WORDS = ((TRANSPOSED ? BLOCK_Q : BLOCK_K) + 31) / 32;
    u32 bits[2] = {};
    UNROLL
    for (int i = 0; i < 2 * WORDS; ++i) {
      const u32 word = shared.words[threadIdx.x / 32 * 16 + lane() / 4 + i % 2 * 8][i / 2];
      bits[i % 2] |= (word >> lane() % 4 * 2 & 0x03030303) << i / 2 * 2;
    }
    args.lists.bits[u64(tile.index) * (2 * ROWS) + threadIdx.x] = {bits[0], bits[1]};
  }
  __syncthreads();
}

extern "C" __global__ __launch_bounds__(32 *
                                        WARPS) void v3_classify(const __grid_constant__ WithExtras<Arguments> args) {
  extern __shared__ Shared memory[];
  // Open tiles come in runs, so a thread block's tiles lie far apart.
  const u32 count = (args.tiles - blockIdx.x + gridDim.x - 1) / gridDim.x;
  if (const u32 warp = threadIdx.x / 32; warp < count) {
    Tile tile(args, warp * gridDim.x + blockIdx.x);
    try_to_settle(tile, args, args.extras);
    if (lane() == 0) {
      memory->tiles[warp] = tile;
    }
  }
  __syncthreads();
  ROLLED
  for (u32 i = 0; i < count; ++i) {
    if (memory->tiles[i].is_open) {
      look_at_pairs(Tile(memory->tiles[i]), args, args.extras, *memory);
    }
  }
}
