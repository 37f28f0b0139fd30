// As much of CUDA C++ as CuPy's kernels use, for the host.
#include <assert.h>
#include <math.h>
#include <stddef.h>
#include <string.h>

#include <type_traits>
#include <utility>

#define __CUDACC_VER_MAJOR__ 13
#define __device__
#define __host__
#define __global__
#define __constant__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static  // one block runs at a time

#include "threads.h"

static Dim3 threadIdx, blockIdx, blockDim, gridDim;
constexpr int warpSize = WARP;
alignas(16) static char dynamic_shared[48 << 10];  // a block's limit, unless it asks for more

inline void __syncthreads() { pause_thread(AT_BARRIER); }
inline void __syncwarp(unsigned = 0) { pause_thread(RUNNING); }
template <class T> T shuffle(T value, int from_lane) {
  static T lanes[WARP];
  lanes[threadIdx.x % WARP] = value;
  __syncwarp();
  if (0 <= from_lane && from_lane < WARP) value = lanes[from_lane];
  __syncwarp();
  return value;
}
#define SHUFFLE(name, operation)                                               \
  template <class T> T name(unsigned, T value, int offset, int width = WARP) { \
    assert(width == WARP);                                                     \
    return shuffle(value, int(threadIdx.x % WARP) operation offset);           \
  }
SHUFFLE(__shfl_xor_sync, ^)
SHUFFLE(__shfl_up_sync, -)
SHUFFLE(__shfl_down_sync, +)

#define MIXED(name, of_floats, order)                                                          \
  template <class A, class B, class T = decltype(+A() + B()),                                  \
            class = std::enable_if_t<std::is_arithmetic_v<A> && std::is_arithmetic_v<B>>>      \
  T name(A a, B b) {                                                                           \
    if constexpr (std::is_floating_point_v<T>) return of_floats(T(a), T(b));                   \
    else return T(a) order T(b) ? a : b;                                                       \
  }
MIXED(min, fmin, <)
MIXED(max, fmax, >)

// No other thread runs meanwhile, so these need not be atomic.
#define ATOMIC(name, result)                                                 \
  template <class T, class = std::enable_if_t<std::is_arithmetic_v<T>>>      \
  T name(T *place, std::common_type_t<T> value) {                            \
    T old = *place;                                                          \
    return *place = result, old;                                             \
  }
ATOMIC(atomicAdd, old + value)
ATOMIC(atomicMin, min(old, value))
ATOMIC(atomicMax, max(old, value))
ATOMIC(atomicExch, value)
template <class T>
T atomicCAS(T *place, std::common_type_t<T> expected, std::common_type_t<T> value) {
  return atomicExch(place, *place == expected ? value : *place);
}

#define __popc __builtin_popcount
#define __popcll __builtin_popcountll
#define __float_as_int(x) __builtin_bit_cast(int, float(x))
#define __int_as_float(x) __builtin_bit_cast(float, int(x))
#define __double_as_longlong(x) __builtin_bit_cast(long long, double(x))
#define __longlong_as_double(x) __builtin_bit_cast(double, (long long)(x))
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
template <class T> T rsqrt(T x) { return 1 / sqrt(x); }

#include <cupy/complex.cuh>
#include <cupy/carray.cuh>
#include <cupy/atomics.cuh>
#include <cupy/math_constants.h>

// What the types of a kernel's arguments say: the size of its loop, and which arrays hold floats.
struct Report { long size, count, floats[256][2]; };
template <class T> void describe(const T &, Report &) {}
template <int N, bool I> void describe(const CIndexer<N, I> &indexer, Report &report) {
  report.size = max(report.size, indexer.size());
}
template <class T, int N, bool C, bool I>
void describe(const CArray<T, N, C, I> &array, Report &report) {
  if (!std::is_floating_point_v<T> || !array.size()) return;
  report.floats[report.count][0] = *(const long *)&array;  // its first member is its pointer
  report.floats[report.count++][1] = sizeof(T);
}

// Runs each block in turn. `arguments` points to each argument, as in cuLaunchKernel.
template <class... Parameters, size_t... I>
void run(void (*kernel)(Parameters...), void **arguments, Order order, Report &report,
         std::index_sequence<I...>) {
  (describe(*(Parameters *)arguments[I], report), ...);
  auto thread = [&] { kernel(*(Parameters *)arguments[I]...); };
  auto call = [](void *closure) { (*(decltype(thread) *)closure)(); };
  if (order == ONE_THREAD) blockDim = {1, 1, 1};
  for (long block = 0; block < count(gridDim); block++) {
    blockIdx = position(block, gridDim);
    if (order == IN_TURNS) {
      run_in_turns(call, &thread, blockDim, &threadIdx);
      continue;
    }
    for (threadIdx.z = blockDim.z; threadIdx.z--;)
      for (threadIdx.y = blockDim.y; threadIdx.y--;)
        for (threadIdx.x = blockDim.x; threadIdx.x--;) thread();
  }
}
template <class... Parameters>
void run(void (*kernel)(Parameters...), void **arguments, Order order, Report &report) {
  run(kernel, arguments, order, report, std::index_sequence_for<Parameters...>());
}

#define EXPORT(order, ...)                                                      \
  extern "C" __attribute__((externally_visible)) void launch(                   \
      const Dim3 *dimensions, void **arguments, Report *report) {               \
    gridDim = dimensions[0], blockDim = dimensions[1];                          \
    run(__VA_ARGS__, arguments, order, *report);                                \
  }
