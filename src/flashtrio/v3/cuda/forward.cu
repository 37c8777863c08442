// The forward pass of the third paper (Algorithms 1 and 2, with ping-pong).
//
// One thread block stays on each SM and takes job after job. Its first warpgroup is the producer: one thread keeps
// TMA filling circular buffers with Q, K and V. Each other warpgroup is a consumer, and owns 64 of a job's queries.
// A consumer's step starts two matmuls, S for a new block of keys and O += P V for the block before, and computes
// the new block's softmax while the second runs. Steps carry on across jobs, so the tensor cores never drain.
#include "output.cuh"
#include "producer.cuh"

constexpr int PRODUCER_REGISTERS = CONSUMERS == 2 ? 24 : 32, CONSUMER_REGISTERS = CONSUMERS == 2 ? 240 : 160;

struct Arguments {  // v3/forward.py packs this
  TensorMap q, k, v;
  Output output;
  Schedule schedule;
  float scale, scale_log2;
};

struct Shared {
  SharedTile<CONSUMER_ROWS> q[CONSUMERS][Q_STAGES];
  SharedTile<BLOCK_K> k[KV_STAGES], v[KV_STAGES];
  // The staging buffers lie here. There may be none, which an array cannot say.
  alignas(1024) char staging[4 * CONSUMERS * OUT_STAGES * sizeof(Staging) + 16];
  Job job[CONSUMERS][Q_STAGES];  // travels with Q
  Ring<Q_STAGES> q_ring[CONSUMERS];
  Ring<KV_STAGES> k_ring, v_ring;
};
static_assert(sizeof(Shared) == SHARED_BYTES, "v3/table.py counts shared memory differently");

INLINE void produce(const Arguments& args, Shared& shared) {
  Cursor<KV_STAGES> v_at;
  load_jobs(args, shared, [&](Corner at, bool) {
    load_tile(shared.v[v_at.slot], args.v, at, shared.v_ring.acquire(v_at)), v_at.advance();
  });
}

INLINE void consume(const Arguments& args, Shared& shared, int warp) {
  const int consumer = warp / 4;
  const Turns turns{consumer};
  Cursor<Q_STAGES> q_at;
  Cursor<KV_STAGES> k_at, v_at;
  Scores s;
  Packed<BLOCK_K> p;
  Accumulator<HEAD_DIM> o;
  Softmax softmax;
  float normalise[2];

  auto await_job = [&] {
    shared.q_ring[consumer].await(q_at);
    const Job job = shared.job[consumer][q_at.slot];
    return Job{job.batch, job.head, uniform(job.row) + 16 * warp, uniform(job.key_blocks)};
  };
  auto start_scores = [&] { start_product(s, shared.q[consumer][q_at.slot], shared.k[k_at.slot]); };
  auto start_values = [&] {
    shared.v_ring.await(v_at);
    start_adding_product(o, p, shared.v[v_at.slot]);
  };
  auto start_both = [&] {
    shared.k_ring.await(k_at);
    turns.take(), start_scores(), start_values(), turns.pass();
  };
  auto weigh_scores = [&](Job job, int block) {
    s.pin();
    shared.k_ring.release_by_warp(k_at);
    if (block == 0) shared.q_ring[consumer].release_by_thread(q_at);
    args.schedule.hide_unseen(s, job.row, block * BLOCK_K);
    softmax.update(s, args.scale_log2);
    s.pin();
  };
  auto await_values = [&] {
    // V arrived long ago, but asking again ends the basic block. Without that, ptxas moves the wait for P V above
    // the softmax that it should overlap.
    if (OVERLAP) shared.v_ring.await(v_at);
    await_matmuls<0>(), o.pin(), p.pin();
    shared.v_ring.release_by_warp(v_at);
  };
  auto finish_softmax = [&](Job job) {
    float lse[2];
    softmax.finish(args.scale, args.scale_log2, normalise, lse);
    args.output.store_lse(lse, {job.batch, job.head, job.row}, args.schedule);
    softmax.reset();
  };
  auto store_output = [&](Job job) {
    Packed<HEAD_DIM> rounded;
    o.scale_rows(normalise), rounded.round(o);
    Staging* staging = reinterpret_cast<Staging*>(shared.staging) + warp * OUT_STAGES;
    if (OUT_STAGES) args.output.store_staged(rounded, {job.batch, job.head, job.row}, staging);
    else args.output.store_direct(rounded, {job.batch, job.head, job.row}, args.schedule);
  };

  // Fill the pipeline: the first scores have no P V to overlap with.
  turns.open();
  Job job = await_job();
  softmax.reset();
  shared.k_ring.await(k_at);
  start_scores(), await_matmuls<0>();
  weigh_scores(job, job.key_blocks - 1);
  p.round(s);

  while (true) {
    // The main loop.
    o.clear();
    ROLLED for (int block = job.key_blocks - 2; block >= 0; --block) {
      start_both();
      await_matmuls<OVERLAP ? 1 : 0>(), weigh_scores(job, block);
      await_values(), p.round(s);
      o.scale_rows(softmax.shrink);
    }

    // The same step across two jobs: the first scores of the next, with the last P V of this one.
    const Job next = await_job();
    if (!next.key_blocks) break;
    start_both();
    finish_softmax(job);
    await_matmuls<OVERLAP ? 1 : 0>(), weigh_scores(next, next.key_blocks - 1);
    await_values(), p.round(s);
    store_output(job);
    job = next;
  }

  // Drain the pipeline.
  start_values();
  finish_softmax(job);
  await_values();
  store_output(job);
  turns.close();
  await_stores<0>();
}

extern "C" __global__ __launch_bounds__(128 * (1 + CONSUMERS), 1) void v3_forward(const __grid_constant__ Arguments args) {
  extern __shared__ Shared memory[];
  Shared& shared = memory[0];
  if (threadIdx.x == 0) {
    for (auto& ring : shared.q_ring) ring.init(128);
    shared.k_ring.init(4 * CONSUMERS), shared.v_ring.init(4 * CONSUMERS);
    publish_to_async_units();
  }
  __syncthreads();

  const int warp = uniform(threadIdx.x / 32);
  if (warp < 4) {
    shrink_registers_to<PRODUCER_REGISTERS>();
    if (warp == 0 && elected()) produce(args, shared);
  } else {
    grow_registers_to<CONSUMER_REGISTERS>();
    consume(args, shared, warp - 4);
  }
}
