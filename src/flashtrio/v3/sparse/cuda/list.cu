// Turns the states of a plane's tiles into a list for each line, and puts the longest lines first.
//
// A thread block takes a plane, and a warp takes a line at a time.
#include "plan.cuh"

constexpr int THREADS = 1024;

// Whether a block of keys has any that no query sees.
INLINE bool has_unseen(const Arguments& args, u32 plane, int block) {
  const int end = min((block + 1) * BLOCK_K, args.seqlens.seqlen_k);
  bool all_seen = true;
  UNROLL
  for (int ahead = 0; ahead < BLOCK_K; ahead += 16) {
    const int key = block * BLOCK_K + ahead;
    const u32 existing = (1u << min(max(end - key, 0), 16)) - 1;
    all_seen &= (args.lists.seen[plane * args.lists.seen_words + key / 32] >> key % 32 & existing) == existing;
  }
  return !all_seen;
}

// A work tile has to visit something, so that its zeros are written. A line of queries visits the block past the last,
// where TMA reads zeros. A line of keys has to add to some dQ, so it visits the first block and hides all of it.
constexpr u32 STAND_IN = BY_KEYS ? ListEntry::HIDDEN : ListEntry::EDGE;

// The lines add to a block's dQ in their own order, and one without a tile takes a turn too.
INLINE void count_turns(const TileLists& lists, u32* states, u32* turns) {
  for (u32 line = threadIdx.x / 32; line < lists.lines; line += THREADS / 32) {
    bool has_tile = false;
    for (u32 block = lane(); block < lists.blocks; block += 32) {
      has_tile |= states[line * lists.blocks + block] != EMPTY;
    }
    if (!in_any_lane(has_tile) && lane() == 0) {
      states[line * lists.blocks] = VISIBLE | STAND_IN;
    }
  }
  __syncthreads();
  for (u32 block = threadIdx.x; block < lists.blocks; block += THREADS) {
    u32 earlier = 0;
    for (u32 at = block; at < lists.lines * lists.blocks; at += lists.blocks) {
      turns[at] = earlier;
      earlier += states[at] != EMPTY;
    }
  }
  __syncthreads();
}

// One warp's work. It appends the line's marked tiles, or else its full ones, to a list of `count` entries.
template <bool MARKED>
INLINE u32 append(const Arguments& args, u32 plane, u32 line, const u32* states, u32* list, u32 count) {
  const u32 start = count;
  const bool line_has_unseen = BY_KEYS && has_unseen(args, plane, line);
  for (u32 first = 0; first < args.lists.blocks; first += 32) {
    const u32 block = first + lane();
    const u32 state = block < args.lists.blocks ? states[block] : EMPTY;
    const bool belongs = state != EMPTY && (state != VISIBLE) == MARKED;
    const u32 listed = __ballot_sync(~0u, belongs);
    if (belongs) {
      const u32 at = count + __popc(listed & (1u << lane()) - 1);
      const bool unseen = BY_KEYS ? line_has_unseen : MARKED && has_unseen(args, plane, block);
      const u32 flags = unseen * ListEntry::HAS_UNSEEN | (MARKED && at > start) * ListEntry::MORE_MARKED;
      list[at] = block * ListEntry::BLOCK | state & ~VISIBLE | flags;
    }
    count += __popc(listed);
  }
  return count;
}

extern "C" __global__ __launch_bounds__(THREADS) void v3_list(const __grid_constant__ Arguments args) {
  const TileLists& lists = args.lists;
  const u32 plane = blockIdx.x;
  const u32 first_tile = plane * lists.lines * lists.blocks;
  u32* counts = args.counts + plane * lists.lines;
  if constexpr (DETERMINISTIC) {
    count_turns(lists, args.states + first_tile, lists.turns + first_tile);
  }

  for (u32 line = threadIdx.x / 32; line < lists.lines; line += THREADS / 32) {
    const u32* states = args.states + first_tile + line * lists.blocks;
    u32* list = lists.entries + first_tile + line * lists.blocks;
    const u32 count = append<true>(args, plane, line, states, list, append<false>(args, plane, line, states, list, 0));
    if (lane() == 0) {
      if (count == 0) {
        list[0] = STAND_IN | (BY_KEYS ? ListEntry::HAS_UNSEEN : lists.blocks * ListEntry::BLOCK);
      }
      counts[line] = max(count, 1u);
    }
  }
  __syncthreads();

  // A line's rank is the number of lines that come before it.
  for (u32 line = threadIdx.x; line < lists.lines; line += THREADS) {
    const u32 count = counts[line];
    u32 rank = DETERMINISTIC ? line : 0;
    for (u32 other = 0; !DETERMINISTIC && other < lists.lines; ++other) {
      rank += counts[other] + (other < line) > count;
    }
    const ListEntry last{lists.entries[first_tile + line * lists.blocks + count - 1]};
    lists.heads[plane * lists.lines + rank] = {int(line), int(count), last.block()};
  }
}
