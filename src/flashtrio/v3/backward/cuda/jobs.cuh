// The main kernel's arguments and shared memory, and the steps of a job, which all of its warps walk alike.
#pragma once
#include "changes.cuh"
#include "workspace.cuh"

// BLOCK_K keys, against the queries of `members` heads from the block `first_block` on. `col` is -1 after the last job.
struct alignas(16) Ticket { int batch, head, col, first_block; };

struct Job : Ticket {
  Sequence sequence;
  int last_block;  // of queries. Keys that none sees still get one step, which writes their zeros

  INLINE Corner keys(int head, int ahead = 0) const { return sequence.keys.corner(head, col + ahead); }
  // Such keys may hold NaN, so the step reads the zeros past the sequence's end instead.
  INLINE Corner keys_to_load(int head) const {
    const bool unseen = (VARLEN && !sequence.queries.length) || (WINDOW && sequence.last_to_see(col + BLOCK_K - 1) < 0);
    return sequence.keys.corner(head, unseen ? sequence.keys.length : col);
  }
};

// Usually the first keys are drawn first, and queries are visited last to first: jobs that start together then meet
// the same queries together. If causal jobs must add to dQ in turn, short ones would spend their time waiting for long
// ones. So there both orders are reversed, and each job reaches a block of queries just after the job before it.
constexpr bool FROM_DIAGONAL = CAUSAL && DETERMINISTIC;

struct Arguments {  // v3/backward/launch.py packs this
  TensorMap q, dout, k, v, dk, dv;
  Workspace workspace;
  Order order;
  Sequences sequences;
  Changes changes;
  int members, parts;  // a head of K has `parts` heads of jobs, and each of those has `members` heads of Q
  float scale, unit, unit_log2;

  // Even a block's first job is drawn, so every earlier job has a running block: one that a writer may wait for.
  INLINE Ticket next_ticket() const {
    while (true) {
      const u32 index = order.draw();
      if (index >= order.jobs) return {0, 0, -1, 0};
      Place place = order.place(index);
      if (!FROM_DIAGONAL) place.rank = order.ranks - 1 - place.rank;
      place = sequences.locate(KEYS, place, BLOCK_K);
      const Sequence sequence = sequences.at(place.batch);
      const int col = place.rank * BLOCK_K;
      if (VARLEN && col >= sequence.keys.length) continue;
      return {place.batch, place.head, col, CAUSAL ? max(sequence.first_to_see(col), 0) / BLOCK_Q : 0};
    }
  }

  INLINE Job job(Ticket ticket, Sequence sequence) const {
    if (!VARLEN && !WINDOW) return {ticket, sequence, int(workspace.query_blocks - 1)};
    const int last = WINDOW ? min(sequence.last_to_see(ticket.col + BLOCK_K - 1), sequence.queries.length - 1) : sequence.queries.length - 1;
    return {ticket, sequence, max(last, 0) / BLOCK_Q};
  }
};

// One block of queries of one head. The head changes fastest, which keeps jobs of unlike lengths side by side in L2.
struct Step {
  int member, block;

  static INLINE int end(const Job& job, bool diagonal) { return diagonal ? job.first_block : job.last_block; }

  INLINE explicit Step(const Job& job) : member(0), block(end(job, FROM_DIAGONAL)) {}
  INLINE bool is_last(const Arguments& args, const Job& job) const { return block == end(job, !FROM_DIAGONAL) && member == args.members - 1; }
  INLINE void advance(const Arguments& args) {
    if (++member == args.members) member = 0, block += FROM_DIAGONAL ? 1 : -1;
  }
  // How many earlier jobs add to this step's dQ.
  INLINE u32 turn(const Job& job) const {
    return u32(FROM_DIAGONAL ? job.sequence.keys_end(row() + BLOCK_Q - 1) - 1 - job.col : job.col) / BLOCK_K;
  }
  INLINE int row() const { return block * BLOCK_Q; }
  INLINE int head(const Arguments& args, const Job& job) const { return job.head * args.members + member; }
  INLINE Corner corner(const Arguments& args, const Job& job) const { return job.sequence.queries.corner(head(args, job), row()); }
  INLINE u32 index(const Arguments& args, const Job& job) const {
    const Span queries = job.sequence.queries;
    return args.workspace.index(queries.batch(), head(args, job), Sequences::first_slot(queries.start(), job.batch, BLOCK_Q) + block);
  }
  INLINE const PlainTerms& plain_terms(const Arguments& args, const Job& job) const { return args.workspace.plain_terms[index(args, job)]; }
};

constexpr int CONSUMER_WARPS = 8, JOB_STAGES = 2, WRITERS = 2;

// Exchange holds what the consumers hand to each other and to their writers.
template <class Exchange> struct SharedWith {
  SharedTerms terms[Q_STAGES];  // travel with Q. They come first, as memcheck takes an operand's rows for 32 bytes each
  Ticket ticket[JOB_STAGES];
  Ring<JOB_STAGES> job_ring;
  Ring<K_STAGES> k_ring;
  Ring<Q_STAGES> q_ring;
  Ring<DO_STAGES> do_ring;
  Ring<1> v_ring, dq_ring[2];
  Ring<2> exchange_ring;
  SharedTile<BLOCK_K> k[K_STAGES];
  ValueTile<BLOCK_K> v;
  SharedTile<BLOCK_Q> q[Q_STAGES];
  ValueTile<BLOCK_Q> dout[DO_STAGES];
  Exchange exchange;

  // For a whole warp.
  INLINE Job await_job(const Arguments& args, Cursor<JOB_STAGES>& at) {
    job_ring.await(at);
    const Ticket next = ticket[at.slot()];
    const Ticket same = {uniform(next.batch), uniform(next.head), uniform(next.col), uniform(next.first_block)};
    job_ring.release_by_thread(at);
    return args.job(same, args.sequences.at(same.batch).made_uniform());
  }
};
