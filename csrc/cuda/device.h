// This file declares the entry points for the GPU. launch.cu implements them, or absent.cpp in a build without nvcc.
// Each one queues its work on the caller's stream and returns at once.
#pragma once

#include <string>

#include "../batch/compact.h"

namespace mmdata {
namespace device {

// A Queue names a device and one of its CUDA streams.
struct Queue {
  int device;
  uintptr_t stream;
};

// Returns whether this build has the kernels.
bool built();

// Returns the reason why the kernels cannot run on a device, or an empty string if they can.
std::string obstacle(int device);

// These do what the functions of the same names in ../batch/expand.h do, except that they check no input.
void expand(Queue queue, const Expansion& job, const Masking& masking);
void running_sum(Queue queue, const int32_t* lengths, int64_t count, int32_t* sums);
void running_sum(Queue queue, const int64_t* lengths, int64_t count, int32_t* sums);
void mask_ids(Queue queue, const Masking& masking, uint64_t key, const int64_t* ids, int64_t count, int64_t* masked,
              int64_t* labels);

}  // namespace device
}  // namespace mmdata
