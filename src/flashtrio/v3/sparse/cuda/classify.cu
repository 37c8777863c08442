// Finds out whether each tile is empty, partial or full, and stores the bits of a partial one.
//
// A thread block takes a tile. Each thread has one key, and goes through the queries, so a warp reads adjacent bytes of
// a mask tensor. Most tiles are settled by their position or by the block mask, without a look at any pair.
#include "plan.cuh"

constexpr int THREADS = 128;
constexpr int ROWS = TRANSPOSED ? BLOCK_K : BLOCK_Q;  // of the main kernel's accumulator
static_assert(BLOCK_K <= THREADS && BLOCK_Q <= THREADS && BLOCK_Q % 32 == 0);

struct Shared {
  u32 words[THREADS][4];  // a bit for each column of each row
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

// What the block mask says of the blocks that a tile touches.
struct Coverage {
  bool any_listed = !HAS_BLOCK_MASK;
  bool all_listed = true;
  bool mod_holds = !HAS_MASK_MOD;

  INLINE Coverage(const Extras& extras, int batch, int head, int query, int last_query, int key, int last_key) {
    if constexpr (HAS_BLOCK_MASK) {
      const int first = key >> extras.block_shift;
      const int last = last_key >> extras.block_shift;
      bool all_full = extras.full_blocks.data;
      for (int line = query >> extras.block_shift; line <= last_query >> extras.block_shift; ++line) {
        const int listed = extras.listed(batch, head, line, first, last);
        any_listed |= listed > 0;
        all_listed &= listed > last - first;
        for (int block = first; all_full && block <= last; ++block) {
          all_full = extras.full_blocks.load_pair<u8>(batch, head, line, block);
        }
      }
      mod_holds |= all_full;
    }
  }
};

extern "C" __global__ __launch_bounds__(THREADS) void v3_classify(const __grid_constant__ WithExtras<Arguments> args) {
  extern __shared__ Shared memory[];
  const TileLists& lists = args.lists;
  const Extras& extras = args.extras;
  const u32 tile = blockIdx.x;
  const u32 block = tile % lists.blocks;
  const u32 line = tile / lists.blocks % lists.lines;
  const u32 plane = tile / lists.blocks / lists.lines;
  const int batch = plane / args.heads;
  const int head = plane % args.heads;
  const SeqlenInfo info = args.seqlens.info(batch);
  const int first_query = (BY_KEYS ? block : line) * BLOCK_Q;
  const int first_key = (BY_KEYS ? line : block) * BLOCK_K;
  const int last_query = min(first_query + BLOCK_Q, info.queries.length) - 1;
  const int last_key = min(first_key + BLOCK_K, info.keys.length) - 1;

  // By position, this thread's key is seen by the queries from `begin` to `end`.
  const int key = first_key + threadIdx.x;
  const int begin = CAUSAL ? max(info.first_query(key), first_query) : first_query;
  const int end = key > last_key ? -1 : WINDOW ? min(info.last_query(key), last_query) : last_query;
  const bool in_range = first_key < info.keys_end(last_query) && (!WINDOW || info.first_key(first_query) <= last_key);
  const Coverage coverage(extras, batch, head, first_query, last_query, first_key, last_key);

  // A line of keys that has no tile visits its first one, which therefore always needs its bits.
  const bool needs_bits = BY_KEYS && block == 0;
  if (!needs_bits && !(in_range && coverage.any_listed)) {
    lists.entries[tile] = EMPTY;
    return;
  }
  bool is_seen = begin <= end;
  bool is_partial = false;
  if (needs_bits || HAS_MASK || !coverage.all_listed || !coverage.mod_holds) {
    is_seen = false;
    ROLLED
    for (int word = 0; word < BLOCK_Q / 32; ++word) {
      const int query = first_query + 32 * word;
      u32 shown = 0;
      UNROLL
      for (int i = 0; i < 32; ++i) {
        shown |= u32(extras.shows(batch, head, query + i, key, coverage.all_listed, coverage.mod_holds)) << i;
      }
      const int low = max(begin - query, 0);
      const int high = min(end - query, 31);
      const u32 by_position = low <= high ? ~0u << low & ~0u >> 31 - high : 0;
      is_seen |= (shown & by_position) != 0;
      is_partial |= (~shown & by_position) != 0;
      if constexpr (TRANSPOSED) {
        memory->words[threadIdx.x][word] = shown;
      } else {
        memory->words[32 * word + lane()][threadIdx.x / 32] = transposed_bits(shown);
      }
    }
  }

  const u32 seen = __ballot_sync(~0u, is_seen);
  if (lane() < 2 && u32(seen >> 16 * lane() & 0xffff)) {  // A tile may start in the middle of a word.
    const u32 half = (key - lane()) / 16 + lane();
    atomicOr(lists.seen + (plane * lists.seen_words + half / 2), (seen >> 16 * lane() & 0xffff) << half % 2 * 16);
  }
  const bool any_seen = __syncthreads_or(is_seen);
  const bool any_hidden = __syncthreads_or(is_partial);
  lists.entries[tile] = !any_seen ? EMPTY : any_hidden ? PARTIAL : FULL;

  if (STORED_BITS && (needs_bits || (any_seen && any_hidden))) {
    constexpr int WORDS = ((TRANSPOSED ? BLOCK_Q : BLOCK_K) + 31) / 32;
    for (int at = threadIdx.x; at < 2 * ROWS; at += THREADS) {
      u32 bits[2] = {};
      UNROLL
      for (int i = 0; i < 2 * WORDS; ++i) {
        const u32 word = memory->words[at / 32 * 16 + lane() / 4 + i % 2 * 8][i / 2];
        bits[i % 2] |= (word >> lane() % 4 * 2 & 0x03030303) << i / 2 * 2;
      }
      lists.bits[u64(tile) * (2 * ROWS) + at] = {bits[0], bits[1]};
    }
  }
}
