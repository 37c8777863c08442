// The main kernel's arguments and shared memory, and the steps of a job, which all of its warps walk alike.
#pragma once
#include "order.cuh"
#include "workspace.cuh"

// BLOCK_K keys, against the queries of `members` heads from the block `first_block` on. `col` is -1 after the last job.
struct alignas(16) Job { int batch, head, col, first_block; };

// Usually the first keys are drawn first, and queries are visited last to first: jobs that start together then meet
// the same queries together. If causal jobs must add to dQ in turn, short ones would spend their time waiting for long
// ones. So there both orders are reversed, and each job reaches a block of queries just after the job before it.
constexpr bool FROM_DIAGONAL = CAUSAL && DETERMINISTIC;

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
    const int col = (FROM_DIAGONAL ? place.rank : order.ranks - 1 - place.rank) * BLOCK_K;
    return {place.batch, place.head, col, CAUSAL ? max(first_to_see(col), 0) / BLOCK_Q : 0};
  }
};

// One block of queries of one head. The head changes fastest, which keeps jobs of unlike lengths side by side in L2.
struct Step {
  int member, block;

  static INLINE int end(const Arguments& args, Job job, bool diagonal) { return diagonal ? job.first_block : args.workspace.query_blocks - 1; }

  INLINE Step(const Arguments& args, Job job) : member(0), block(end(args, job, FROM_DIAGONAL)) {}
  INLINE bool is_last(const Arguments& args, Job job) const { return block == end(args, job, !FROM_DIAGONAL) && member == args.members - 1; }
  INLINE void advance(const Arguments& args) {
    if (++member == args.members) member = 0, block += FROM_DIAGONAL ? 1 : -1;
  }
  // How many earlier jobs add to this step's dQ.
  INLINE u32 turn(const Arguments& args, Job job) const {
    const int last_key = min(args.seqlen_k, (block + 1) * BLOCK_Q + args.seqlen_k - args.seqlen_q) - 1;
    return u32(FROM_DIAGONAL ? last_key - job.col : job.col) / BLOCK_K;
  }
  INLINE Corner corner(const Arguments& args, Job job) const { return {job.batch, job.head * args.members + member, block * BLOCK_Q}; }
  INLINE u32 index(const Arguments& args, Job job) const { return args.workspace.index(job.batch, job.head * args.members + member, block); }
  INLINE const PlainTerms& plain_terms(const Arguments& args, Job job) const { return args.workspace.plain_terms[index(args, job)]; }
};

constexpr int CONSUMER_WARPS = 8, JOB_STAGES = 2, WRITERS = 2;

// Exchange holds what the consumers hand to each other and to their writers.
template <class Exchange> struct SharedWith {
  Terms terms[Q_STAGES];  // travel with Q. They come first, as memcheck takes an operand's rows for 32 bytes each
  Job job[JOB_STAGES];
  Ring<JOB_STAGES> job_ring;
  Ring<K_STAGES> k_ring;
  Ring<Q_STAGES> q_ring;
  Ring<DO_STAGES> do_ring;
  Ring<1> v_ring, dq_ring[2];
  Ring<2> exchange_ring;
  SharedTile<BLOCK_K> k[K_STAGES], v;
  SharedTile<BLOCK_Q> q[Q_STAGES], dout[DO_STAGES];
  Exchange exchange;

  // For a whole warp.
  INLINE Job await_job(Cursor<JOB_STAGES>& at) {
    job_ring.await(at);
    const Job next = job[at.slot()];
    const Job same = {uniform(next.batch), uniform(next.head), uniform(next.col), uniform(next.first_block)};
    job_ring.release_by_thread(at);
    return same;
  }
};
