// The producer over a KV cache: four warps that follow the page table, each for its own grain of every block of keys.
//
// A grain that lies wholly within its work tile's keys, in pages that are multiples of BOX_KEYS, is loaded by TMA. Any
// other is gathered row by row, with zeros for the slots that must not be read, since those may hold NaN.
#pragma once
#include "e4m3.cuh"
#include "planner.cuh"

constexpr int WORK_STAGES = 4;

// What a page outside the cache reads as. Bytes of all ones are NaN in every dtype.
struct alignas(16) RowOfNans {
  u32 words[256] = {};

  constexpr RowOfNans() {
    for (u32& word : words) {
      word = ~0u;
    }
  }
};
__device__ const RowOfNans NANS{};

// The first keys wait for the lengths, the page table and the tensor maps. This fetches the last two meanwhile.
INLINE void prefetch_tables(const PagedCall& call) {
  const u32 entry = 32 * (blockIdx.x + (threadIdx.x - 128) * gridDim.x);
  if (call.pages.table && entry < u64(call.sequences.batch) * call.pages.per_sequence) {
    prefetch_line(call.pages.table + entry);
  }
  if (threadIdx.x == 128 && call.has_maps) {
    prefetch_map(call.k_map);
    prefetch_map(call.v_map);
  }
}

// HBM would idle until the work is planned. So the consumers ask L2 for the keys that this thread block starts with if
// the sequences are equally long. A wrong guess costs only the time that was idle anyway.
INLINE void prefetch_guessed_keys(const PagedCall& call) {
  const PlanParams& plan = call.plan;
  const u32 unit = blockIdx.x / plan.gang_size * plan.guessed_run;
  const u32 batch = unit / plan.units;
  const u32 head =
      ((unit - batch * plan.units) * plan.gang_size.value + blockIdx.x % plan.gang_size) / plan.short_tiles;
  const u32 key = (threadIdx.x - 128) / 2;
  if (!plan.guessed_run || batch >= call.sequences.batch || key >= min(BLOCK_K, call.sequences.capacity)) {
    return;
  }
  const KeyPlace place = call.pages.place_of(batch, key);
  const char* row =
      (threadIdx.x % 2 ? call.v : call.k).at(min(u32(place.page), call.pages.count - 1), place.slot, head);
  ROLLED
  for (u32 byte = 0; byte < (threadIdx.x % 2 ? call.v_bytes : call.k_bytes); byte += 128) {
    prefetch_line(row + byte);
  }
}

// The barriers and the work tiles of a thread block. Its one ring holds the tiles of K and V in the order of their use.
struct Channels {
  Pipeline<STAGES> ring;
  Pipeline<WORK_STAGES> work_pipeline;
  Work work[WORK_STAGES];
  Totals totals[COUNTING_WARPS];

  // All threads call this first. `readers` warps release each stage of the ring.
  INLINE void open(const PagedCall& call, int readers) {
    allow_next_kernel();
    if (threadIdx.x < 128) {
      Totals::count(call, totals);
    } else {
      prefetch_tables(call);
      prefetch_guessed_keys(call);
    }
    if (threadIdx.x == 32 * WARPS - 1) {
      ring.init(readers, 128);
      work_pipeline.init(32 * WARPS, 32);
      fence_async_shared();
    }
    __syncthreads();
  }

  // The work tile stays in place until each thread has released it.
  INLINE const Work& wait_for_work(PipelineState<WORK_STAGES> state) {
    work_pipeline.wait(state);
    return work[state.stage()];
  }
};

// If so, only a work tile's first and last block may be gathered. The tensor cores need a fence to read those.
INLINE bool is_aligned_with_boxes(const PagedCall& call, int first_key) {
  return call.has_maps && first_key % BOX_KEYS == 0;
}

// Each lane holds the place of one key of its warp's grain.
INLINE KeyPlace place_in_block(const PagedCall& call, const Work& work, int warp, int n_block) {
  const int key = work.first_key + n_block * BLOCK_K + warp * GRAIN + lane() % GRAIN;
  return call.pages.place_of(work.sequence.batch, key, key >= work.keys.begin && key < work.keys.end);
}

// One warp's grain of one block.
struct Grain {
  const PagedCall& call;
  const Work& work;
  int warp;
  KeyPlace place;

  INLINE bool is_found() const { return call.pages.exists(place); }
  INLINE bool is_in_boxes() const {
    return call.has_maps && !in_any_lane(!is_found() || (place.slot - lane()) % BOX_KEYS);
  }

  // Calls visit(corner, row) in one lane for each box, after first() has run there.
  template <class First, class Visit>
  INLINE void for_each_box(First first, Visit visit) const {
    Corner corners[GRAIN / BOX_KEYS];
    const int head = uniform(work.kv_head);
    UNROLL
    for (int box = 0; box < GRAIN / BOX_KEYS; ++box) {
      corners[box] = {__shfl_sync(~0u, place.page, box * BOX_KEYS), head, __shfl_sync(~0u, place.slot, box * BOX_KEYS)};
    }
    if (elected()) {
      first();
      UNROLL
      for (int box = 0; box < GRAIN / BOX_KEYS; ++box) {
        visit(corners[box], warp * GRAIN + box * BOX_KEYS);
      }
    }
  }

  // Copies the rows, with LANES lanes to each. target(step, run) says where a lane's 16 bytes go: they are in its row
  // of that step, and in that run of LANES * 16 bytes.
  template <int LANES, int RUNS, class Target>
  INLINE void gather(const Strided& x, u32 row_bytes, Target target) const {
    const char* own = is_found() ? x.at(place.page, place.slot, work.kv_head) : reinterpret_cast<const char*>(&NANS);
    const u32 are_read = __ballot_sync(~0u, place.slot >= 0) >> lane() / LANES;
    UNROLL
    for (int step = 0; step < GRAIN * LANES / 32; ++step) {
      const u64 row = __shfl_sync(~0u, u64(own), step * 32 / LANES + lane() / LANES);
      UNROLL
      for (int run = 0; run < RUNS; ++run) {
        const u32 byte = (run * LANES + lane() % LANES) * 16;
        const bool copies = (are_read >> step * 32 / LANES & 1) && byte < row_bytes;
        gather_or_zero(target(step, run), reinterpret_cast<const char*>(row) + byte, copies);
      }
    }
  }

  // Gathers 16-bit rows into the slabs of a tile that begin at `slabs`.
  template <int SLABS>
  INLINE void gather_slabs(const void* slabs, const Strided& x, u32 row_bytes) const {
    using Tile = SharedTile<BLOCK_K, SLABS * SLAB_ROW_BYTES>;
    gather<8, SLABS>(x, row_bytes, [&](int step, int slab) {
      const u32 at = Tile::swizzled(warp * GRAIN + step % 2 * 4 + lane() / 8, lane() % 8 * 16);
      return shared_address(slabs) + at + Tile::offset(step / 2 * 8, slab * SLAB_ROW_BYTES);
    });
  }

  template <int SLABS, int FIRST = 0>
  static INLINE void load_slabs(const void* slabs, const TensorMap& map, Corner at, int row, Barrier& full,
                                bool evicts) {
    UNROLL
    for (int slab = FIRST; slab < FIRST + SLABS; ++slab) {
      load_box(shared_address(slabs) + (slab * BLOCK_K + row) * SLAB_ROW_BYTES, map, at, slab, full, evicts);
    }
  }
};

// Takes work tile after work tile. step(grain before, grain, grain after, n_block) is called for each block, and once
// more after the last. The first warp also plans, one block before it needs the result.
template <class Step>
INLINE void produce(const PagedCall& call, Channels& channels, int warp, Step step) {
  Planner planner;
  PipelineState<WORK_STAGES> state;
  auto plan = [&](PipelineState<WORK_STAGES> stage) {
    Barrier& full = channels.work_pipeline.acquire(stage);
    planner.plan(call, channels.work[stage.stage()]);
    full.arrive();
  };
  if (warp == 0) {
    planner.start(call, channels.totals);
    plan(state);
  }
  while (true) {
    const Work& work = channels.wait_for_work(state);
    const int blocks = uniform(work.blocks);
    if (!blocks) {
      return;
    }
    KeyPlace before = {};
    KeyPlace place = place_in_block(call, work, warp, 0);
    ROLLED
    for (int n_block = 0; n_block <= blocks; ++n_block) {
      const KeyPlace after = place_in_block(call, work, warp, n_block + 1);
      step(Grain{call, work, warp, before}, Grain{call, work, warp, place}, Grain{call, work, warp, after}, n_block,
           blocks);
      if (warp == 0 && n_block == blocks - 1) {
        plan({state.count + 1});
      }
      before = place;
      place = after;
    }
    channels.work_pipeline.release_by_thread(state);
  }
}
