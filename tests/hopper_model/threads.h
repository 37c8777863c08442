// The threads of one block, as coroutines. Each runs until it has to wait.
#pragma once
#include <setjmp.h>
#include <ucontext.h>

#include <cstdint>
#include <cstring>
#include <deque>
#include <functional>
#include <string>
#include <vector>

#include "cuda.h"

namespace model {

struct Thread {
  jmp_buf context;
  std::function<bool()> ready;
  const char* waiting_for = nullptr;
  bool finished = false;
};

struct Meeting { unsigned arrived = 0, round = 0; };

inline jmp_buf scheduler;
inline std::vector<Thread> threads;
inline std::deque<std::function<void()>> deliveries;  // TMA loads on their way
inline std::string fault;

inline void require(bool holds, const char* otherwise) {
  if (holds) return;
  fault = "thread " + std::to_string(threadIdx.x) + ": " + otherwise;
  _longjmp(scheduler, 1);
}

// swapcontext would make a system call each time.
inline void jump(jmp_buf from, jmp_buf to) {
  if (!_setjmp(from)) _longjmp(to, 1);
}

template <class Ready> void wait_until(const char* what, Ready ready) {
  if (ready()) return;
  Thread& self = threads[threadIdx.x];
  self.ready = ready, self.waiting_for = what;
  jump(self.context, scheduler);
}

// The last of `count` threads to arrive does `work`, before any leaves.
template <class Work> void meet(const char* what, Meeting& meeting, unsigned count, bool wait, Work work) {
  const unsigned round = meeting.round;
  if (++meeting.arrived == count) work(), meeting.arrived = 0, ++meeting.round;
  if (wait) wait_until(what, [&meeting, round] { return meeting.round != round; });
}

inline Meeting warp_meetings[32], named_barriers[16];
inline unsigned lane() { return threadIdx.x % 32; }
inline unsigned warp() { return threadIdx.x / 32; }

// A warp-wide instruction. `work` sees the operands of all 32 lanes, and may change them.
template <class Operands, class Work> void across_warp(Operands& mine, Work work) {
  static Operands* posted[32][32];
  posted[warp()][lane()] = &mine;
  meet("its warp", warp_meetings[warp()], 32, true, [&] { work(posted[warp()]); });
}

inline void deliver_one() {
  if (!_setjmp(scheduler)) deliveries.front()(), deliveries.pop_front();
}

inline std::function<void()> body;

// Each thread is made once, with a stack of its own, and then runs `body` in block after block.
inline void make_thread(char* stack, size_t size) {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {.ss_sp = stack, .ss_size = size};
  makecontext(&context, [] {
    for (;; body()) jump(threads[threadIdx.x].context, scheduler);
  }, 0);
  if (!_setjmp(scheduler)) setcontext(&context);
}

// A warp runs as far ahead of the others as it can, and loads arrive only when nothing else can happen.
inline void run_block(unsigned count, std::function<void()> work) {
  static char stacks[1024][1 << 16];
  if (threads.size() != count) {
    threads.assign(count, {});
    for (threadIdx.x = 0; threadIdx.x < count; ++threadIdx.x) make_thread(stacks[threadIdx.x], sizeof(stacks[0]));
  }
  for (Thread& thread : threads) thread.finished = false;
  body = work, deliveries.clear();
  std::fill_n(warp_meetings, 32, Meeting{}), std::fill_n(named_barriers, 16, Meeting{});
  auto step_warp = [&](unsigned first) {
    bool moved = false;
    for (threadIdx.x = first; threadIdx.x < first + 32 && fault.empty(); ++threadIdx.x) {
      Thread& thread = threads[threadIdx.x];
      if (thread.finished || (thread.waiting_for && !thread.ready())) continue;
      thread.waiting_for = nullptr, moved = true;
      jump(scheduler, thread.context);
      thread.finished = !thread.waiting_for;
    }
    return moved;
  };
  for (bool moved = true; moved && fault.empty();) {
    moved = false;
    for (unsigned first = 0; first < count; first += 32)
      while (step_warp(first)) moved = true;
    if (!moved && !deliveries.empty()) deliver_one(), moved = true;
  }
  if (fault.empty())
    for (unsigned i = 0; i < count; ++i)
      if (!threads[i].finished) fault += "deadlock: warp " + std::to_string(i / 32) + " waits for " + threads[i].waiting_for + ". ", i |= 31;
  if (!fault.empty()) threads.clear();  // they are stuck halfway
}

}  // namespace model
