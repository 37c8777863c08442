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

// A warp's way through the keys of a work tile. Every instruction of the producer delays the consumers, so what a block
// needs of the work tile is read only once.
struct Walk {
  int batch, kv_head;
  bool evicts_first;
  int key;  // this lane's, in the next block
  KeyRange keys;

  INLINE Walk(const Work& work, int warp)
      : batch(work.sequence.batch),
        kv_head(uniform(work.kv_head)),
        evicts_first(uniform(work.evicts_first)),
        key(work.first_key + warp * GRAIN + lane() % GRAIN),
        keys(work.keys) {}

  // Starts to look up this lane's key in the next block.
  INLINE KeyPlace next(const PagedCall& call) {
    const int own = key;
    key += BLOCK_K;
    return call.pages.place_of(batch, own, own >= keys.begin & own < keys.end);
  }
};

// One warp's grain of one block. Each lane holds the place of one key.
struct Grain {
  static constexpr int BOXES = GRAIN / BOX_KEYS;
  KeyPlace place;
  KeyPlace boxes[BOXES];
  bool is_in_boxes;

  static INLINE Grain at(const PagedCall& call, KeyPlace place) {
    Grain grain = {place};
    if constexpr (!CACHE_IS_E4M3) {
      grain.is_in_boxes =
          !in_any_lane(!call.has_maps | !call.pages.exists(place) | (place.slot - lane()) % BOX_KEYS != 0);
      UNROLL
      for (int box = 0; box < BOXES; ++box) {
        grain.boxes[box] = {__shfl_sync(~0u, place.page, box * BOX_KEYS), __shfl_sync(~0u, place.slot, box * BOX_KEYS)};
      }
    }
    return grain;
  }
};

// The ways to load a grain.
struct GrainLoader {
  const PagedCall& call;
  const Walk& walk;
  int warp;
  const Grain& grain;

  INLINE bool is_in_boxes() const { return grain.is_in_boxes; }

  // Calls visit(corner, row) in one lane for each box, after first() has run there.
  template <class First, class Visit>
  INLINE void for_each_box(First first, Visit visit) const {
    if (elected()) {
      first();
      UNROLL
      for (int box = 0; box < Grain::BOXES; ++box) {
        visit(Corner{grain.boxes[box].page, walk.kv_head, grain.boxes[box].slot}, warp * GRAIN + box * BOX_KEYS);
      }
    }
  }

  // Copies the rows, with LANES lanes to each. target(step, run) says where a lane's 16 bytes go: they are in its row
  // of that step, and in that run of LANES * 16 bytes.
  template <int LANES, int RUNS, class Target>
  INLINE void gather(const Strided& x, u32 row_bytes, Target target) const {
    const KeyPlace place = grain.place;
    const char* own =
        call.pages.exists(place) ? x.at(place.page, place.slot, walk.kv_head) : reinterpret_cast<const char*>(&NANS);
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
  INLINE void load_slabs(const void* slabs, const TensorMap& map, Corner at, int row, Barrier& full) const {
    UNROLL
    for (int slab = FIRST; slab < FIRST + SLABS; ++slab) {
      load_box(shared_address(slabs) + (slab * BLOCK_K + row) * SLAB_ROW_BYTES, map, at, slab, full, walk.evicts_first);
    }
  }
};

// Takes work tile after work tile. step(grain before, grain, n_block, blocks) is called for each block, and once
// more after the last. The first warp also plans, one block before it needs the result.
template <class Step>
INLINE void produce(const PagedCall& call, Channels& channels, int warp, Step step) {
  Planner planner;
  PipelineState<WORK_STAGES> state;
  auto plan = [&](PipelineState<WORK_STAGES> stage) {
    Barrier& full = channels.work_pipeline.acquire(stage);
    planner.plan(call, channels.work[stage.stage()]);
    full.arrive();
    __syncwarp();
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
    Walk walk(work, warp);
    Grain before = {};
    KeyPlace place = walk.next(call);
    // The planner stands outside the loop over blocks, whose counters can then stay in uniform registers.
    int n_block = 0;
    ROLLED
    for (int end = blocks; end <= blocks + 1; ++end) {
      ROLLED
      for (; n_block < end; ++n_block) {
        const Grain grain = Grain::at(call, place);
        place = walk.next(call);
        step(GrainLoader{call, walk, warp, before}, GrainLoader{call, walk, warp, grain}, n_block, blocks);
        before = grain;
      }
      if (warp == 0 && end == blocks) {
        plan({state.count + 1});
      }
    }
    channels.work_pipeline.release_by_thread(state);
  }
}
