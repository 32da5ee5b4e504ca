// This file takes the place of launch.cu in a build without nvcc. Each kernel throws an error that says so.
#include <stdexcept>

#include "device.h"

namespace mmdata {
namespace device {
namespace {

[[noreturn]] void refuse() { throw std::runtime_error("The CUDA kernels cannot run: " + obstacle(0)); }

}  // namespace

bool built() { return false; }
std::string obstacle(int) { return "this installation was built without them"; }
void expand(Queue, const Expansion&, const Masking&) { refuse(); }
void running_sum(Queue, const int32_t*, int64_t, int32_t*) { refuse(); }
void running_sum(Queue, const int64_t*, int64_t, int32_t*) { refuse(); }
void mask_ids(Queue, const Masking&, uint64_t, const int64_t*, int64_t, int64_t*, int64_t*) { refuse(); }

}  // namespace device
}  // namespace mmdata
