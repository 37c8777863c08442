// The producer: one thread that draws jobs and keeps TMA filling the circular buffers.
#pragma once
#include "schedule.cuh"

// Keys are visited last to first, so the few blocks that need a mask come first. K runs one block ahead of V.
// load_v(corner, last) fetches one block of V; `last` is set when no other will follow.
template <class Arguments, class Shared, class LoadV> INLINE void load_jobs(const Arguments& args, Shared& shared, LoadV load_v) {
  Cursor<Q_STAGES> q_at;
  Cursor<KV_STAGES> k_at;
  auto keys = [&](Job job, int block) { return Corner{job.batch, int(u32(job.head) / args.schedule.group), block * BLOCK_K}; };
  auto queries = [&](Job job, int consumer) { return Corner{job.batch, job.head, job.row + consumer * CONSUMER_ROWS}; };
  auto load_k = [&](Corner at) { load_tile(shared.k[k_at.slot], args.k, at, shared.k_ring.acquire(k_at)), k_at.advance(); };
  auto announce = [&](Job job) {
    ROLLED for (int consumer = 0; consumer < CONSUMERS; ++consumer) {
      Barrier& filled = shared.q_ring[consumer].acquire(q_at);
      shared.job[consumer][q_at.slot] = job;
      if (job.key_blocks) load_tile(shared.q[consumer][q_at.slot], args.q, queries(job, consumer), filled);
      else filled.arrive();
    }
    q_at.advance();
  };

  Job job = args.schedule.first_job();
  announce(job);
  load_k(keys(job, job.key_blocks - 1));
  while (job.key_blocks) {
    Corner at = keys(job, job.key_blocks - 1);
    ROLLED for (; at.row > 0; at.row -= BLOCK_K) load_k({at.batch, at.head, at.row - BLOCK_K}), load_v(at, false);

    // With one buffer for Q, the next Q has to wait for this job's last S. It waits in L2.
    job = args.schedule.next_job();
    if (Q_STAGES > 1) announce(job);
    else if (job.key_blocks) ROLLED for (int c = 0; c < CONSUMERS; ++c) prefetch_to_l2(args.q, queries(job, c));
    if (job.key_blocks) load_k(keys(job, job.key_blocks - 1));
    load_v(at, !job.key_blocks);
    if (Q_STAGES == 1) announce(job);
  }
}
