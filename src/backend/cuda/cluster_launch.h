#pragma once

#include "backend/gpu/queue.h"

namespace causeway::gpu::hopper {

// As Queue::launch, with each run of `members` blocks in one cluster.
template <typename Params>
void launch_clusters(const Queue& queue, void (*kernel)(Params), const LaunchShape& shape, int members,
                     const Params& params) {
  cudaLaunchAttribute attributes[2] = {{.id = cudaLaunchAttributeProgrammaticStreamSerialization},
                                       {.id = cudaLaunchAttributeClusterDimension}};
  attributes[0].val.programmaticStreamSerializationAllowed =
      queue.prepare(kernel_address(kernel), shape) ? 1 : 0;
  attributes[1].val.clusterDim = {static_cast<unsigned>(members), 1, 1};
  const cudaLaunchConfig_t config{shape.grid,   dim3(shape.threads), shape.shared_bytes,
                                  queue.stream, attributes,          members > 1 ? 2U : 1U};
  check(cudaLaunchKernelEx(&config, kernel, params), "launching a kernel");
}

}  // namespace causeway::gpu::hopper
