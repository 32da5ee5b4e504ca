// This file implements device.h, by launching the kernels of kernels.cuh through the CUDA runtime.
#include <cuda_runtime.h>

#include <stdexcept>

#include "device.h"
#include "kernels.cuh"

namespace mmdata {
namespace device {
namespace {

void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(std::string("CUDA: ") + cudaGetErrorString(status));
}

// A Launch is the callback with which kernels.cuh starts a kernel on the caller's stream.
struct Launch {
  Queue queue;

  template <class Kernel, class... Arguments>
  void operator()(Kernel kernel, int blocks, const Arguments&... arguments) const {
    // The caller has made this device current, but torch may put off telling the driver.
    check(cudaSetDevice(queue.device));
    kernel<<<blocks, gpu::kThreads, 0, reinterpret_cast<cudaStream_t>(queue.stream)>>>(arguments...);
    check(cudaGetLastError());
  }
};

}  // namespace

bool built() { return true; }

std::string obstacle(int device) {
  cudaFuncAttributes attributes;
  cudaError_t status = cudaSetDevice(device);
  if (status == cudaSuccess) status = cudaFuncGetAttributes(&attributes, gpu::write_slots);
  if (status == cudaSuccess) return "";
  cudaGetLastError();
  return "they were built with CUDA " + std::to_string(CUDART_VERSION / 1000) + "." +
         std::to_string(CUDART_VERSION % 1000 / 10) + ", which reports: " + cudaGetErrorString(status);
}

void expand(Queue queue, const Expansion& job, const Masking& masking) { gpu::expand(Launch{queue}, job, masking); }

void running_sum(Queue queue, const int32_t* lengths, int64_t count, int32_t* sums) {
  gpu::running_sum(Launch{queue}, lengths, count, sums);
}

void running_sum(Queue queue, const int64_t* lengths, int64_t count, int32_t* sums) {
  gpu::running_sum(Launch{queue}, lengths, count, sums);
}

void mask_ids(Queue queue, const Masking& masking, uint64_t key, const int64_t* ids, int64_t count, int64_t* masked,
              int64_t* labels) {
  gpu::mask_ids(Launch{queue}, masking, key, ids, count, masked, labels);
}

}  // namespace device
}  // namespace mmdata
