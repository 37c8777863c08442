// Dividing a batch among the SMs by its true lengths. Every thread block reads all the lengths and works out its own
// share, so there is no planning kernel to wait for, and a CUDA graph may be replayed with other lengths.
//
// A short sequence has so few queries that reading its keys is the whole cost. The keys of all short sequences are laid
// end to end, and that line is cut into equal runs (stream-K). A run goes to a gang: a few thread blocks that take
// neighbouring heads or tiles of the same keys, which HBM and L2 serve best. A tile that a cut falls into is split.
//
// A long sequence has many tiles, which share its keys through L2 if they run at the same time. So its tiles are handed
// out in order by a counter, the sequences with the most keys first. They are split only if they could not fill the
// SMs.
//
// In a mixed batch the gangs start on the short sequences while the other thread blocks start on the long ones, so that
// HBM and the tensor cores are busy at once. A deterministic call counts every sequence as long, and splits nothing.
#pragma once
#include "paged_call.cuh"

// What a sequence asks of the SMs. Both sizes count the keys of one tile, and may be too large but never too small.
struct Demand {
  u32 tiles;  // for each KV head
  u32 grains, blocks;
  bool is_short, is_long;

  INLINE Demand(const PagedCall& call, const Sequence& sequence) {
    tiles = (sequence.queries * call.results.group.value + BLOCK_Q - 1) / BLOCK_Q;
    const u32 keys = min(u32(sequence.length - sequence.start), call.plan.reach + min(sequence.queries, BLOCK_Q));
    grains = max((keys + GRAIN - 1) / GRAIN, 1u);
    blocks = (grains + 3) / 4;
    is_short = call.plan.has_short && tiles == call.plan.short_tiles.value;
    is_long = tiles > 0 && !is_short;
  }

  // Long sequences are ordered only by this power of two, which needs no sort.
  INLINE u32 size_class() const { return 0x80000000u >> __clz(blocks); }
};

INLINE Sequence sequence_or_none(const PagedCall& call, int b) {
  Sequence sequence = call.sequences[min(b, call.sequences.batch - 1)];
  sequence.queries = b < call.sequences.batch ? sequence.queries : 0;
  return sequence;
}

constexpr int COUNTING_WARPS = 4;

// Sums over the batch, or over a warp's part of it.
struct Totals {
  u32 short_count, short_grains, longest_short;
  u32 size_classes;
  float long_blocks;

  // The first warps call this, and then must meet before a Planner reads `by_warp`.
  static INLINE void count(const PagedCall& call, Totals (&by_warp)[COUNTING_WARPS]) {
    Totals own = {};
    ROLLED
    for (int b = threadIdx.x; b < call.sequences.batch; b += 32 * COUNTING_WARPS) {
      const Demand demand(call, call.sequences[b]);
      own.short_count += demand.is_short;
      own.short_grains += demand.is_short ? demand.grains : 0;
      own.longest_short = max(own.longest_short, demand.is_short ? demand.grains : 0);
      own.size_classes |= demand.is_long ? demand.size_class() : 0;
      own.long_blocks += demand.is_long ? float(demand.tiles) * demand.blocks : 0.f;
    }
    own = {warp_sum(own.short_count), warp_sum(own.short_grains), u32(warp_max(own.longest_short)),
           warp_or(own.size_classes), own.long_blocks};
    ROLLED
    for (int step = 1; step < 32 && own.size_classes; step *= 2) {
      own.long_blocks += __shfl_xor_sync(~0u, own.long_blocks, step);
    }
    if (lane() == 0) {
      by_warp[threadIdx.x / 32] = own;
    }
  }

  INLINE void add(const Totals& other) {
    *this = {short_count + other.short_count, short_grains + other.short_grains,
             max(longest_short, other.longest_short), size_classes | other.size_classes,
             long_blocks + other.long_blocks};
  }
};

INLINE u32 sum_up_to_lane(u32 x) {
  UNROLL
  for (int step = 1; step < 32; step *= 2) {
    const u32 before = __shfl_sync(~0u, x, (lane() - step) & 31);
    x += lane() >= step ? before : 0;
  }
  return x;
}

// One warp runs this. It walks along the batch with 32 sequences in its lanes, and never has to turn back.
struct Planner {
  static constexpr u32 LEAST_SHARE = 8;  // blocks

  u32 position, stop;  // what is left of this gang's run
  u32 run;
  bool is_whole;      // Cutting only between tiles is even enough, so the line counts tiles and not grains.
  bool evicts_first;  // The short sequences are few enough to spare what L2 holds. decode/config.py gives the reason.
  u32 share;          // an SM's part of all the blocks
  u32 size_classes;
  int first_sequence = 0;  // in lane 0
  u32 passed = 0;          // the line, or the long tiles, before that sequence
  u32 slots_passed = 0;

  INLINE void start(const PagedCall& call, const Totals (&by_warp)[COUNTING_WARPS]) {
    const PlanParams& plan = call.plan;
    Totals totals = {};
    UNROLL
    for (const Totals& part : by_warp) {
      totals.add(part);
    }
    const float long_blocks = totals.long_blocks * call.results.kv_heads;
    const float short_blocks = 0.25f * totals.short_grains * (plan.units * plan.gang_size.value);
    share = max(u32((long_blocks + short_blocks) * 1.001f / gridDim.x) + 1, LEAST_SHARE);
    size_classes = totals.size_classes;

    // The gangs' part of the SMs is rounded up, since they can help with long tiles and not the reverse.
    const u32 gangs = min(u32(plan.gangs * short_blocks / (long_blocks + short_blocks + 0.01f)) + 1, plan.gangs);
    const u32 tiles = totals.short_count * plan.units;
    const u32 line = totals.short_grains * plan.units + tiles * plan.overhead;
    const u32 whole_run = (tiles + gangs - 1) / gangs;
    run = max((line + gangs - 1) / gangs, plan.least_run);
    is_whole = u64(whole_run) * (totals.longest_short + plan.overhead) <= run + run / 16 + plan.overhead;
    evicts_first = plan.short_tiles.value == 1 && (line <= plan.evict_first_line || size_classes);
    run = is_whole ? whole_run : run;
    position = blockIdx.x / plan.gang_size * run;
    stop = min(position + run, is_whole ? tiles : line);

    if (plan.has_short && lane() < 2) {
      call.results.splits[blockIdx.x + lane() * gridDim.x].count = 0;
    }
    if (!size_classes) {
      clear_long_slots(call);
    }
    __syncwarp();
  }

  // Writes the next work tile.
  INLINE void plan(const PagedCall& call, Work& work) {
    const bool is_short = position < stop;
    u32 wanted = position;
    if (!is_short) {
      if (!size_classes) {
        return finish(work);
      }
      wanted = uniform(lane() == 0 ? atomicAdd(call.plan.counter, 1u) : 0);
    }

    // Find the lane whose sequence holds that place on the line, or that long tile.
    while (true) {
      const Sequence sequence = sequence_or_none(call, first_sequence + lane());
      const Demand demand(call, sequence);
      const bool counts = is_short ? demand.is_short : demand.is_long && demand.size_class() == largest_class();
      const u32 cost = is_whole ? 1 : demand.grains + call.plan.overhead;
      const u32 splits = is_short ? 1 : splits_of(call, demand);
      const u32 size = !counts ? 0 : is_short ? cost * call.plan.units : demand.tiles * call.results.kv_heads * splits;
      const u32 end = passed + sum_up_to_lane(size);
      const u32 slots_end = slots_passed + (is_short ? 0 : sum_up_to_lane(splits > 1 ? size : 0));
      if (const u32 beyond = __ballot_sync(~0u, end > wanted)) {
        const int owner = 32 - __popc(beyond);
        if (lane() == owner) {
          const u32 index = wanted - (end - size);
          const Cut cut =
              is_short ? short_cut(call, index, cost) : long_cut(call, demand, index, splits, slots_end - size);
          describe(call, sequence, cut, work);
        }
        if (is_short) {
          advance(call, __shfl_sync(~0u, position, owner));
        }
        return;
      }
      passed = __shfl_sync(~0u, end, 31);
      slots_passed = __shfl_sync(~0u, slots_end, 31);
      first_sequence += 32;
      if (first_sequence >= call.sequences.batch) {  // Only the long tiles get here.
        first_sequence = 0;
        size_classes -= largest_class();
        if (!size_classes) {
          break;
        }
      }
    }

    // Each thread block draws one number beyond the tiles. The last leaves the counter at zero for the next launch.
    if (lane() == 0 && wanted == passed + gridDim.x - 1) {
      *call.plan.counter = 0;
    }
    clear_long_slots(call);
    finish(work);
  }

 private:
  // A tile, and which of its keys to take: `grains` from `first_grain` on, or if that is 0, an equal part of its
  // blocks.
  struct Cut {
    u32 kv_head, tile;
    u32 first_grain, grains;
    Split split;
    bool evicts_first;
  };

  INLINE u32 largest_class() const { return 0x80000000u >> __clz(size_classes); }

  INLINE u32 splits_of(const PagedCall& call, const Demand& demand) const {
    return call.plan.deterministic || 8 * demand.blocks <= 9 * u64(share) ? 1 : 2 * demand.blocks / share;
  }

  // A tile's stretch of the line begins with `overhead` grains that stand for its prologue and epilogue.
  // A run can begin in one tile that is split and end in another, so a thread block has two slots.
  INLINE Cut short_cut(const PagedCall& call, u32 index, u32 cost) {
    const PlanParams& plan = call.plan;
    const u32 overhead = is_whole ? 0 : plan.overhead;
    const u32 member = blockIdx.x % plan.gang_size;
    const u32 unit = index / cost;
    const u32 tile = unit * plan.gang_size.value + member;
    const u32 tile_begin = position - (index - unit * cost);
    const u32 first_gang = (tile_begin + overhead) / run;
    const u32 first_block = first_gang * plan.gang_size.value + member;
    const u32 first = max(position, tile_begin + overhead);
    position = min(stop, tile_begin + cost);
    return {tile / plan.short_tiles,
            tile % plan.short_tiles,
            first - tile_begin - overhead,
            position - first,
            {(tile_begin + cost - 1) / run - first_gang + 1, blockIdx.x / plan.gang_size - first_gang,
             gridDim.x + first_block, first_block + plan.gang_size.value, plan.gang_size.value},
            evicts_first};
  }

  // Under a causal mask the last tile is the longest, so it goes first. The heads take turns if L2 holds all their
  // keys.
  INLINE Cut long_cut(const PagedCall& call, const Demand& demand, u32 index, u32 splits, u32 first_slot) const {
    constexpr u32 BLOCKS_IN_L2 = 24 * 1024 * 1024 / (2 * BLOCK_K * (HEAD_DIM + VALUE_DIM));
    const u32 kv_heads = call.results.kv_heads;
    const u32 tile = index / splits;
    const u32 split = index - tile * splits;
    const bool take_turns = demand.blocks * kv_heads <= BLOCKS_IN_L2;
    const u32 inner = take_turns ? kv_heads : demand.tiles;
    const u32 slot = 2 * gridDim.x * call.plan.has_short + first_slot + tile * splits;
    return {take_turns ? tile % inner : tile / inner,
            demand.tiles - 1 - (take_turns ? tile / inner : tile % inner),
            0,
            0,
            {splits, split, slot, slot + 1, 1},
            false};
  }

  static INLINE void describe(const PagedCall& call, const Sequence& sequence, Cut cut, Work& work) {
    const Sequences& sequences = call.sequences;
    const Divisor& group = call.results.group;
    const u32 first_row = cut.tile * BLOCK_Q;
    const u32 rows = min(sequence.queries * group.value - first_row, u32(BLOCK_Q));
    KeyRange keys = {sequences.keys_seen(sequence, sequences.is_tree(sequence) ? 0 : first_row / group).begin,
                     sequences.keys_seen(sequence, (first_row + rows - 1) / group).end};
    // A deterministic row must meet the same blocks in any call, so there they count from the sequence's start.
    int first_key =
        keys.begin - (call.plan.deterministic ? (keys.begin - sequence.start) % BLOCK_K : keys.begin % BOX_KEYS);

    Split& split = cut.split;
    int slot = -1;
    if (split.count > 1) {
      if (!cut.grains) {
        cut.grains = ((max(keys.end - first_key, 1) - 1) / BLOCK_K / split.count + 1) * 4;
        cut.first_grain = split.index * cut.grains;
      }
      first_key += cut.first_grain * GRAIN;
      keys.begin = max(keys.begin, first_key);
      keys.end = split.index == split.count - 1 ? keys.end : min(keys.end, first_key + int(cut.grains) * GRAIN);
      slot = split.slot_of(split.index);
      split.q_batch = sequences.q_batch(sequence);
      split.first_token = sequence.first_token;
      split.kv_head = cut.kv_head;
      split.first_row = first_row;
      split.rows = rows;
      call.results.splits[slot] = split;
    }
    const int blocks = (max(keys.end - first_key, 1) - 1) / BLOCK_K + 1;
    work = {sequence, int(cut.kv_head), int(first_row), keys, first_key, blocks, slot, cut.evicts_first};
  }

  // A run that would end within the next tile's overhead leaves that whole tile to the next gang.
  INLINE void advance(const PagedCall& call, u32 reached) {
    position = !is_whole && reached + call.plan.overhead >= stop ? stop : reached;
    if (position == stop) {  // The walk over the long sequences starts afresh.
      first_sequence = 0;
      passed = 0;
    }
  }

  INLINE void clear_long_slots(const PagedCall& call) const {
    const u32 slot = blockIdx.x + lane() * gridDim.x;
    if (slot >= slots_passed && slot < call.plan.long_slots) {
      call.results.splits[2 * gridDim.x * call.plan.has_short + slot].count = 0;
    }
  }

  static INLINE void finish(Work& work) {
    if (lane() == 0) {
      work.blocks = 0;
    }
  }
};
