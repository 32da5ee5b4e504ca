// Runs CUDA kernels on the host, with one thread for each CUDA thread, so that sanitizers can watch them.
#pragma once

#include <pthread.h>

#include <thread>
#include <vector>

#define __global__
#define __device__
#define __grid_constant__
#define __shared__ static  // blocks run one after another

struct Index {
  unsigned x;
};
inline thread_local Index threadIdx, blockIdx;
inline Index gridDim;

namespace on_host {

constexpr unsigned kBlock = 256, kWarp = 32;

struct Barrier {
  pthread_barrier_t barrier;
  explicit Barrier(unsigned count = kWarp) { pthread_barrier_init(&barrier, nullptr, count); }
  void wait() { pthread_barrier_wait(&barrier); }
};

inline Barrier block(kBlock), between_blocks(kBlock), warps[kBlock / kWarp];
inline unsigned lanes[kBlock];

struct Launch {
  int most_blocks;  // fewer than were asked for exercise the kernels' strides

  template <class Kernel, class... Arguments>
  void operator()(Kernel kernel, int blocks, const Arguments&... arguments) const {
    gridDim.x = std::min(blocks, most_blocks);
    std::vector<std::thread> threads;
    for (unsigned thread = 0; thread < kBlock; ++thread)
      threads.emplace_back([&, thread] {
        threadIdx.x = thread;
        for (blockIdx.x = 0; blockIdx.x < gridDim.x; ++blockIdx.x) {
          kernel(arguments...);
          between_blocks.wait();
        }
      });
    for (std::thread& thread : threads) thread.join();
  }
};

}  // namespace on_host

inline void __syncthreads() { on_host::block.wait(); }

inline unsigned __shfl_up_sync(unsigned, unsigned value, unsigned delta) {
  on_host::Barrier& warp = on_host::warps[threadIdx.x / on_host::kWarp];
  on_host::lanes[threadIdx.x] = value;
  warp.wait();
  const unsigned lower = threadIdx.x % on_host::kWarp >= delta ? on_host::lanes[threadIdx.x - delta] : value;
  warp.wait();
  return lower;
}
