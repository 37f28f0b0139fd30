// How the threads of a block are run. kernels.py chooses the order.
#pragma once

enum Order { ONE_THREAD, LAST_TO_FIRST, IN_TURNS };
enum State { RUNNING, AT_BARRIER, FINISHED };
constexpr int WARP = 32;

struct Dim3 { unsigned x, y, z; };
inline long count(Dim3 size) { return long(size.x) * size.y * size.z; }
inline Dim3 position(unsigned i, Dim3 size) {
  return {i % size.x, i / size.x % size.y, i / size.x / size.y};
}

extern "C" void run_in_turns(void (*body)(void *), void *argument, Dim3 block, Dim3 *thread_index);
extern "C" void pause_thread(State state);
