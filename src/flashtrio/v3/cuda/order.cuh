// The order in which thread blocks take their jobs. A job is one block of tokens of one head.
#pragma once
#include "base.cuh"

// Under the causal rule, a higher rank is a longer job.
struct Place { int batch, head, rank; };

struct Order {
  u32* tickets;  // zero at launch, and again at the end
  u32 jobs, ranks, heads;
  u32 bundle;    // how many heads are worked on together: few enough for what they stream to stay in L2
  u32 last_ticket;

  // Within a bundle the longest jobs come first, so the kernel ends on short ones. Counting from the end leaves the
  // incomplete bundle at the start, where it cannot spoil that.
  INLINE Place place(u32 index) const {
    const u32 from_end = jobs - 1 - index;
    const u32 first = from_end / (bundle * ranks) * bundle, within = from_end - first * ranks;
    const u32 members = min(bundle, jobs / ranks - first), slot = first + within % members;
    return {int(slot / heads), int(slot % heads), int(within / members)};
  }

  // The counter wraps back to zero with the last of all the draws.
  INLINE u32 draw() const { return atomicInc(tickets, last_ticket); }
};
