// TMA copies of contiguous bytes, atomic additions into HBM, and the semaphores that put those additions in order.
#pragma once
#include "pipeline.cuh"

// Starts a load into shared memory, which may be empty. The barrier `full` opens when it has arrived.
INLINE void bulk_load(void* target, const void* source, u32 bytes, Barrier& full) {
  full.expect(bytes);
  if (bytes) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                 :
                 : "r"(shared_address(target)), "l"(source), "r"(bytes), "r"(shared_address(&full))
                 : "memory");
  }
}

// Orders this thread's ordinary accesses to HBM with TMA's.
INLINE void fence_async_global() { asm volatile("fence.proxy.async.global;" ::: "memory"); }

// Starts adding floats from shared memory into HBM. After wait_for_stores() the source is free.
INLINE void bulk_add(float4* sums, const float4* source, u32 bytes) {
  asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2; cp.async.bulk.commit_group;"
               :
               : "l"(sums), "r"(shared_address(source)), "r"(bytes)
               : "memory");
}

// Adds four floats from registers into HBM.
INLINE void atomic_add_float4(float4* sums, const float* x) {
  asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};"
               :
               : "l"(sums), "f"(x[0]), "f"(x[1]), "f"(x[2]), "f"(x[3])
               : "memory");
}

// Waits until a counter in HBM equals `count`. It gives up in the same way as Barrier::wait.
INLINE void wait_for_semaphore(const u32* semaphore, u32 count) {
  u32 seen;
  u32 tries = 0;
  do {
    asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(seen) : "l"(semaphore) : "memory");
  } while (seen != count && ++tries < 1 << 26);
  if (seen != count) {
    asm volatile("st.global.u32 [%0], %1;" ::"l"(u64(0)), "r"(tries) : "memory");
  }
}

// Waits until this thread's bulk additions have reached HBM, and then increments the counter.
INLINE void signal_semaphore(u32* semaphore) {
  asm volatile("cp.async.bulk.wait_group 0; fence.proxy.async.global; red.release.gpu.global.add.u32 [%0], 1;"
               :
               : "l"(semaphore)
               : "memory");
}
