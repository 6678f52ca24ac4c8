#include "backend/gpu/queue.h"

#include <string>
#include <utility>

namespace causeway::gpu {

void check(CAUSEWAY_GPU(Error_t) status, const char* action) {
  if (status == CAUSEWAY_GPU(Success)) return;
  throw Error(std::string("the GPU failed while ") + action + ": " + CAUSEWAY_GPU(GetErrorString)(status));
}

void Queue::launch_untyped(const void* kernel, const LaunchShape& shape, void* params) const {
  if (shape.grid.x == 0 || shape.grid.y == 0 || shape.grid.z == 0) return;
  const bool early = prepare(kernel, shape);
  check(launch_kernel(kernel, shape.grid, dim3(shape.threads), shape.shared_bytes, stream, early, &params),
        "launching a kernel");
}

bool Queue::prepare(const void* kernel, const LaunchShape& shape) const {
  select_device();
  log->count_launch();
  constexpr size_t kSharedBytesWithoutAsking = size_t{16} << 10;  // leaves room for a kernel's static part
  if (shape.shared_bytes > kSharedBytesWithoutAsking) {
    check(CAUSEWAY_GPU(FuncSetAttribute)(kernel, CAUSEWAY_GPU(FuncAttributeMaxDynamicSharedMemorySize),
                                         static_cast<int>(shape.shared_bytes)),
          "raising a kernel's shared memory");
  }
  return !std::exchange(is_settling, false) && launch_early;
}

void Queue::select_device() const { check(CAUSEWAY_GPU(SetDevice)(device), "starting"); }

void Queue::synchronise() const { check(CAUSEWAY_GPU(StreamSynchronize)(stream), "running its queue"); }

}  // namespace causeway::gpu
