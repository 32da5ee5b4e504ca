// The GPU's entry points: launch.cu implements them, or absent.cpp in a build with no nvcc.
// Each queues its work on the caller's stream and returns at once.
#pragma once

#include <string>

#include "../batch/compact.h"

namespace mmdata {
namespace device {

struct Queue {
  int device;
  uintptr_t stream;
};

bool built();

// Why the kernels cannot run on this device; empty if they can.
std::string obstacle(int device);

void expand(Queue queue, const Expansion& job, const Masking& masking);
void running_sum(Queue queue, const int32_t* lengths, int64_t count, int32_t* sums);
void running_sum(Queue queue, const int64_t* lengths, int64_t count, int32_t* sums);
void mask_ids(Queue queue, const Masking& masking, uint64_t key, const int64_t* ids, int64_t count, int64_t* masked,
              int64_t* labels);

}  // namespace device
}  // namespace mmdata
