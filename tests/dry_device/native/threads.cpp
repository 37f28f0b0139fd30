// Runs the threads of a block as fibers, for kernels whose threads wait for each other.
#include <setjmp.h>
#include <ucontext.h>

#include "threads.h"

constexpr int MOST_THREADS = 1024;
// Ample for a kernel. The odd size keeps the stacks from competing for the same cache lines.
constexpr int STACK_BYTES = (64 << 10) + 320;

// Fibers are started with ucontext, but switched with longjmp, which makes no system call.
static struct Fiber { jmp_buf place; State state; bool started; Dim3 index; } fibers[MOST_THREADS];
static char stacks[MOST_THREADS][STACK_BYTES];
static Fiber *running;
static jmp_buf scheduler;
static void (*kernel)(void *), *kernel_argument;

void pause_thread(State state) {
  running->state = state;
  if (!_setjmp(running->place)) _longjmp(scheduler, 1);
}

static void serve() {
  for (;;) kernel(kernel_argument), pause_thread(FINISHED);
}

static void resume(int thread) {
  running = &fibers[thread];
  if (_setjmp(scheduler)) return;
  if (running->started) _longjmp(running->place, 1);
  running->started = true;
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = stacks[thread], context.uc_stack.ss_size = STACK_BYTES;
  makecontext(&context, serve, 0);
  setcontext(&context);
}

void run_in_turns(void (*body)(void *), void *argument, Dim3 block, Dim3 *thread_index) {
  kernel = body, kernel_argument = argument;
  int threads = count(block);
  for (int i = 0; i < threads; i++) fibers[i].state = RUNNING, fibers[i].index = position(i, block);
  for (bool unfinished = true; unfinished;) {
    // The lanes of each warp take turns, until all have reached the block's barrier.
    for (int first = 0; first < threads; first += WARP)
      for (bool moved = true; moved;) {
        moved = false;
        for (int i = first; i < first + WARP && i < threads; i++)
          if (fibers[i].state == RUNNING) *thread_index = fibers[i].index, resume(i), moved = true;
      }
    unfinished = false;
    for (int i = 0; i < threads; i++)
      if (fibers[i].state == AT_BARRIER) fibers[i].state = RUNNING, unfinished = true;
  }
}
