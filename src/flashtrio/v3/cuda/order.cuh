// The order in which thread blocks take their jobs. A job is one block of tokens of one head.
#pragma once
#include "base.cuh"

// Under the causal rule, a higher rank is a longer job.
struct Place { int batch, head, rank; };

struct Order {
  u32* tickets;  // zero at launch, and again at the end
  u32 jobs, ranks, heads;
  u32 bundle;    // how many heads are left to the end, and then worked on together
  u32 last_ticket;

  // Head follows head, so that jobs which stream the same tokens meet them in L2. Within a head, and within the final
  // bundle, the longest jobs come first: the kernel ends on short ones.
  INLINE Place place(u32 index) const {
    const u32 from_end = jobs - 1 - index;
    const bool bundled = from_end < bundle * ranks;
    const u32 width = bundled ? bundle : ranks, major = from_end / width, minor = from_end % width;
    const u32 slot = bundled ? minor : major;
    return {int(slot / heads), int(slot % heads), int(bundled ? major : minor)};
  }

  // The counter wraps back to zero with the last of all the draws.
  INLINE u32 draw() const { return atomicInc(tickets, last_ticket); }
};
