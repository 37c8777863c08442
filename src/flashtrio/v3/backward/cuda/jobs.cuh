// The main kernel's arguments and shared memory, and the steps of a job, which all of its warps walk alike.
#pragma once
#include "order.cuh"
#include "workspace.cuh"

// BLOCK_K keys, against the queries of `members` heads from the block `first_block` on. `col` is -1 after the last job.
struct alignas(16) Job { int batch, head, col, first_block; };

struct Arguments {  // v3/backward/launch.py packs this
  TensorMap q, dout, k, v, dk, dv;
  Workspace workspace;
  Order order;
  int seqlen_q, seqlen_k;
  int members, parts;  // a head of K has `parts` heads of jobs, and each of those has `members` heads of Q
  float scale, scale_log2;

  // The first query that sees a key, perhaps below zero.
  INLINE int first_to_see(int key) const { return key - (seqlen_k - seqlen_q); }

  // Even a block's first job is drawn, so every earlier job has a running block: one that a writer may wait for.
  INLINE Job next_job() const {
    const u32 index = order.draw();
    if (index >= order.jobs) return {0, 0, -1, 0};
    const Place place = order.place(index);
    const int col = (order.ranks - 1 - place.rank) * BLOCK_K;
    return {place.batch, place.head, col, CAUSAL ? max(first_to_see(col), 0) / BLOCK_Q : 0};
  }
};

// Queries are visited last to first, so that jobs which start together meet the same ones together.
struct Step {
  int member, block;

  INLINE explicit Step(const Arguments& args) : member(0), block(args.workspace.query_blocks - 1) {}
  INLINE bool is_last(const Arguments& args, Job job) const { return block == job.first_block && member == args.members - 1; }
  INLINE void advance(const Arguments& args, Job job) {
    if (block-- == job.first_block) ++member, block = args.workspace.query_blocks - 1;
  }
  INLINE Corner corner(const Arguments& args, Job job) const { return {job.batch, job.head * args.members + member, block * BLOCK_Q}; }
  INLINE u32 index(const Arguments& args, Job job) const { return args.workspace.index(job.batch, job.head * args.members + member, block); }
};

constexpr int CONSUMER_WARPS = 8, JOB_STAGES = 2, WRITERS = 2;

// Exchange holds what the consumers hand to each other and to their writers.
template <class Exchange> struct SharedWith {
  SharedTile<BLOCK_K> k[K_STAGES], v;
  SharedTile<BLOCK_Q> q[Q_STAGES], dout[DO_STAGES];
  Exchange exchange;
  RowTerms terms[Q_STAGES];  // travel with Q
  Job job[JOB_STAGES];
  Ring<JOB_STAGES> job_ring;
  Ring<K_STAGES> k_ring;
  Ring<Q_STAGES> q_ring;
  Ring<DO_STAGES> do_ring;
  Ring<1> v_ring, dq_ring[2];
  Ring<2> exchange_ring;

  // For a whole warp.
  INLINE Job await_job(Cursor<JOB_STAGES>& at) {
    job_ring.await(at);
    const Job next = job[at.slot()];
    const Job same = {uniform(next.batch), uniform(next.head), uniform(next.col), uniform(next.first_block)};
    job_ring.release_by_thread(at);
    return same;
  }
};

// A huge score's base-2 exponent. It is scaled and rounded before the LSE is taken from it, as the LSE itself was: the
// usual fused multiply-add would leave a residue that overflows.
INLINE float exponent_of_huge(float score, float scale, float lse) { return (__fmul_rn(score, scale) - lse) * LOG2_E; }
