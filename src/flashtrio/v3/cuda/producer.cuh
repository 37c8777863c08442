// The producer's work: drawing jobs, and keeping TMA filling the circular buffers. One thread does it.
#pragma once
#include "schedule.cuh"

// Keys are visited last to first, so the few blocks that need a mask come first. K runs one block ahead of V.
template <class Arguments, class Shared> struct Loader {
  const Arguments& args;
  Shared& shared;
  Cursor<Q_STAGES> q_at;
  Cursor<KV_STAGES> k_at;
  Corner at;      // the latest block of K
  int final_row;  // where that will be at the end of the job

  INLINE void start() {
    const Job job = args.schedule.first_job();
    announce(job), turn_to(job);
    if (!VARLEN || job.key_blocks) load_k(at);
  }

  INLINE bool has_more() const { return at.row >= 0; }

  // load_v(corner, last) fetches one block of V; `last` is set when no other will follow.
  template <class LoadV> INLINE void step(LoadV load_v) {
    if (at.row > final_row) {
      load_k({at.batch, at.head, at.row - BLOCK_K}), load_v(at, false);
      at.row -= BLOCK_K;
      return;
    }

    // With one buffer for Q, the next Q has to wait for this job's last S. It waits in L2.
    const Job job = args.schedule.next_job();
    if (Q_STAGES > 1) announce(job);
    else if (job.key_blocks) ROLLED for (int c = 0; c < CONSUMERS; ++c) prefetch_to_l2(args.q, job.queries(c * CONSUMER_ROWS));
    if (job.key_blocks) load_k(last_keys(job));
    else shared.k_ring.acquire(k_at).arrive();  // consumers ask for keys before they know of the end
    load_v(at, !job.key_blocks);
    if (Q_STAGES == 1) announce(job);
    turn_to(job);
  }

 private:
  INLINE Corner keys(const Job& job, int block) const { return job.sequence.keys.corner(u32(job.head) / args.schedule.group, job.col(block)); }
  INLINE Corner last_keys(const Job& job) const { return keys(job, job.key_blocks - 1); }
  INLINE void turn_to(const Job& job) {
    at = last_keys(job), final_row = keys(job, 0).row;
    if (VARLEN && !job.key_blocks) at.row = -1;
  }
  INLINE void load_k(Corner from) { load_tile(shared.k[k_at.slot()], args.k, from, shared.k_ring.acquire(k_at)), k_at.advance(); }

  INLINE void announce(Job job) {
    ROLLED for (int consumer = 0; consumer < CONSUMERS; ++consumer) {
      Barrier& filled = shared.q_ring[consumer].acquire(q_at);
      shared.ticket[consumer][q_at.slot()] = job;
      if (job.key_blocks) load_tile(shared.q[consumer][q_at.slot()], args.q, job.queries(consumer * CONSUMER_ROWS), filled);
      else filled.arrive();
    }
    q_at.advance();
  }
};
