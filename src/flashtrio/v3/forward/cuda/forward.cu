// The forward pass of the third paper (Algorithms 1 and 2, with ping-pong).
//
// One thread block stays on each SM and takes job after job. Its first warpgroup is the producer: one thread keeps
// TMA filling circular buffers with Q, K and V. Each other warpgroup is a consumer, and owns 64 of a job's queries.
// A consumer's step starts two matmuls, S for a new block of keys and O += P V for the block before, and computes
// the new block's softmax while the second runs. Steps carry on across jobs, so the tensor cores never drain.
#include "changes.cuh"
#include "consumer.cuh"
#include "output.cuh"
#include "producer.cuh"
#include "softmax.cuh"

constexpr int PRODUCER_REGISTERS = CONSUMERS == 2 ? 24 : 32, CONSUMER_REGISTERS = CONSUMERS == 2 ? 240 : 160;
static_assert(!(TRUST && DROPOUT), "weights taken on trust are rounded before they could be dropped");

struct Arguments {  // v3/forward/launch.py packs this
  TensorMap q, k, v;
  Output output;
  Schedule schedule;
  Changes changes;
  float unit, unit_log2;  // of scores
};

struct Shared {
  SharedTile<CONSUMER_ROWS> q[CONSUMERS][Q_STAGES];
  SharedTile<BLOCK_K> k[KV_STAGES];
  ValueTile<BLOCK_K> v[KV_STAGES];
  // The staging buffers lie here. There may be none, which an array cannot say.
  alignas(1024) char staging[4 * CONSUMERS * OUT_STAGES * sizeof(Staging) + 16];
  Ticket ticket[CONSUMERS][Q_STAGES];  // travels with Q
  Ring<Q_STAGES> q_ring[CONSUMERS];
  Ring<KV_STAGES> k_ring, v_ring;
};
static_assert(sizeof(Shared) == SHARED_BYTES, "v3/forward/config.py counts shared memory differently");

struct Producer {
  Loader<Arguments, Shared> loader;
  Cursor<KV_STAGES> v_at;

  INLINE void step() {
    loader.step([&](Corner at, bool) {
      Shared& shared = loader.shared;
      load_tile(shared.v[v_at.slot()], loader.args.v, at, shared.v_ring.acquire(v_at)), v_at.advance();
    });
  }
};

// between_steps() is called after each block of keys.
template <class Then> INLINE void consume(const Arguments& args, Shared& shared, int warp, Then between_steps) {
  Consumer<Shared> me{args.schedule, shared, warp};
  Scores s{};
  Packed<BLOCK_K> p;
  Accumulator<VALUE_DIM> o{};
  Softmax softmax{args.unit_log2};
  Dropped<BLOCK_K> dropped;
  float normalise[2];

  // [excerpt: v3 matmuls]
  auto start_both = [&](bool add) {
    me.turns.take();
    me.start_scores(s);
    softmax.rescale(o);
    me.start_values(o, p, add);
    me.turns.pass();
  };
  // [end: v3 matmuls]
  // Waits for S, and lets P V run on unless S is `alone`.
  auto begin_softmax = [&](const Job& job, int block, bool first, bool alone = false) {
    const TileChanges<BLOCK_K> changes(args.changes, job.sequence, job.batch, job.head, job.row, job.col(block));
    if (alone) me.await_scores<0>(s, block == 0);
    else me.await_scores<OVERLAP>(s, block == 0);
    changes.cap(s), changes.penalise(s), job.mask(s, block), dropped = changes.dropped;
    if (!TRUST) softmax.follow(s, first), softmax.weigh<0, EARLY>(s);
    me.await_keys();
  };
  auto end_softmax = [&](bool first) {
    if (TRUST) softmax.weigh_on_trust(s, p, first);
    else softmax.weigh<EARLY, Scores::SIZE>(s), dropped.round_the_rest(s, p);
    between_steps();
  };
  auto finish_rows = [&](const Job& job) {
    float lse[2];
    softmax.finish(args.unit, normalise, lse);
    if (SINKS) softmax.add_sink(__ldg(args.changes.sinks + job.head), normalise, lse);
    args.output.store_lse(lse, job, args.schedule);
    softmax.reset();
  };
  auto store_output = [&](const Job& job) {
    Packed<VALUE_DIM> rounded;
    o.scale_rows(normalise);
    if constexpr (SAVES_LOW_BITS) {
      // The pins keep the compiler from mixing these stores with the rounding, which would need more registers.
      o.pin();
      args.output.store_low_bits(o, job, args.schedule);
      __syncwarp();
      o.pin();
    }
    rounded.round(o);
    Staging* staging = reinterpret_cast<Staging*>(shared.staging) + warp * OUT_STAGES;
    if constexpr (OUT_STAGES) store_staged<OUT_STAGES ? OUT_STAGES : 1>(rounded, args.output.map, job.queries(), staging);
    else args.output.store_direct(rounded, job, args.schedule);
  };

  // Fill the pipeline: the first scores have no P V to overlap with.
  me.turns.open();
  Job job = me.await_job();
  if (VARLEN && !job.key_blocks) return me.turns.close();  // all the slots that this block drew were empty
  softmax.reset();
  me.await_keys(), me.start_scores(s);
  begin_softmax(job, job.key_blocks - 1, true, true), end_softmax(true);

  while (true) {
    // [excerpt: v3 main loop]
    // The main loop.
    softmax.moved = false;
    ROLLED for (int block = job.key_blocks - 2; block >= 0; --block) {
      start_both(block < job.key_blocks - 2);
      begin_softmax(job, block, false);
      me.await_values(o, p), end_softmax(false);
    }

    // The same step across two jobs: the first scores of the next, with the last P V of this one.
    const Job next = me.await_job();
    if (!next.key_blocks) break;
    start_both(job.key_blocks > 1);
    finish_rows(job);
    begin_softmax(next, next.key_blocks - 1, true);
    me.await_values(o, p), end_softmax(true);
    store_output(job);
    job = next;
    // [end: v3 main loop]
  }

  // Drain the pipeline.
  softmax.rescale(o);
  me.start_values(o, p, job.key_blocks > 1);
  finish_rows(job);
  me.await_values(o, p);
  store_output(job);
  me.turns.close();
  await_stores();
}

// For the ablation: no producer warps. A thread of the consumer that comes last does their work between its steps.
// [excerpt: v3 no producer]
INLINE void consume_and_produce(const Arguments& args, Shared& shared, int warp, Producer& producer) {
  static_assert(SPECIALISED || Q_STAGES > 1, "the thread would wait for a Q that it has yet to release");
  auto produce = [&](bool first) {
    if (warp != 4 * CONSUMERS - 1) return;
    if (elected()) {
      if (first) producer.loader.start();
      if (producer.loader.has_more()) producer.step();
    }
    __syncwarp();
  };
  produce(true), consume(args, shared, warp, [&] { produce(false); });
}

extern "C" __global__ __launch_bounds__(128 * (SPECIALISED + CONSUMERS), 1) void v3_forward(const __grid_constant__ Arguments args) {
  extern __shared__ Shared memory[];
  Shared& shared = memory[0];
  if (threadIdx.x == 0) {
    for (auto& ring : shared.q_ring) ring.init(128);
    shared.k_ring.init(4 * CONSUMERS), shared.v_ring.init(4 * CONSUMERS);
    publish_to_async_units();
  }
  __syncthreads();

  // [excerpt: v3 warp roles]
  const int warp = uniform(threadIdx.x / 32);
  Producer producer{{args, shared}};
  if (!SPECIALISED) return consume_and_produce(args, shared, warp, producer);
  if (warp < 4) {
    shrink_registers_to<PRODUCER_REGISTERS>();
    if (warp == 0 && elected()) ROLLED for (producer.loader.start(); producer.loader.has_more();) producer.step();
  } else {
    grow_registers_to<CONSUMER_REGISTERS>();
    consume(args, shared, warp - 4, [] {});
  }
  // [end: v3 warp roles]
}
