// Barriers, and circular buffers made of them.
#pragma once
#include "base.cuh"

struct Barrier {
  u64 state;

  INLINE void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" :: "r"(shared_address(this)), "r"(arrivals) : "memory");
  }
  INLINE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" :: "r"(shared_address(this)) : "memory");
  }
  INLINE void arrive_once_per_warp() {
    asm volatile("{.reg .pred chosen; elect.sync _|chosen, 0xffffffff; @chosen mbarrier.arrive.shared::cta.b64 _, [%0];}"
                 :: "r"(shared_address(this)) : "memory");
  }
  // Arrives, and holds the barrier shut until TMA has delivered this many bytes.
  INLINE void expect(u32 bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                 :: "r"(shared_address(this)), "r"(bytes) : "memory");
  }
  // Each failed try sleeps in hardware. After 2^26 of them a store to address 0 ends the kernel with an error,
  // rather than hang the GPU. With `trap`, ptxas would hold the consumers to the registers they were launched with.
  INLINE void wait(u32 parity) {
    asm volatile(
        "{.reg .pred done, again; .reg .u32 tries;\n"
        "mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "@done bra DONE;\n"
        "mov.u32 tries, 0;\n"
        "RETRY: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "add.u32 tries, tries, 1;\n"
        "setp.lt.and.u32 again, tries, 0x4000000, !done;\n"
        "@again bra RETRY;\n"
        "@!done st.global.u32 [%2], tries;\n"
        "DONE:}"
        :: "r"(shared_address(this)), "r"(parity), "l"(u64(0)) : "memory");
  }
};

// Makes ordinary writes to shared memory visible to TMA and the tensor cores.
INLINE void publish_to_async_units() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

INLINE void meet_warpgroup(int consumer) { asm volatile("bar.sync %0, 128;" :: "r"(1 + consumer) : "memory"); }
// Where there are two. Each comes from an instruction of its own, which the aligned bar.sync does not allow.
INLINE void meet_consumers() { asm volatile("barrier.sync 3, 256;" ::: "memory"); }

// A position in a circular buffer. Each end keeps its own; the parity flips on every lap.
template <int SLOTS> struct Cursor {
  static constexpr u32 LAP = SLOTS > 4 ? 8 : SLOTS == 3 ? 4 : SLOTS;
  u32 count = 0;  // both in one register

  INLINE u32 slot() const { return count % LAP; }
  INLINE u32 parity() const { return count / LAP % 2; }
  INLINE void advance() { count += SLOTS < LAP && slot() == SLOTS - 1 ? LAP - SLOTS + 1 : 1; }
};

// The barriers of a circular buffer. The producer acquires a slot and has TMA fill it; readers await and release it.
template <int SLOTS> struct Ring {
  Barrier filled[SLOTS], drained[SLOTS];

  INLINE void init(int readers, int writers = 1) {
    for (int slot = 0; slot < SLOTS; ++slot) filled[slot].init(writers), drained[slot].init(readers);
  }
  INLINE Barrier& acquire(Cursor<SLOTS> at) {
    drained[at.slot()].wait(at.parity() ^ 1);  // passes at once on the first lap
    return filled[at.slot()];
  }
  INLINE void await(Cursor<SLOTS> at) { filled[at.slot()].wait(at.parity()); }
  // A thread that has read the slot itself must arrive itself: racecheck cannot see that a warp moves as one.
  INLINE void release_by_warp(Cursor<SLOTS>& at) { drained[at.slot()].arrive_once_per_warp(), at.advance(); }
  INLINE void release_by_thread(Cursor<SLOTS>& at) { drained[at.slot()].arrive(), at.advance(); }
};
