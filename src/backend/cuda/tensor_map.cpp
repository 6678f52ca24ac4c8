#include "backend/cuda/tensor_map.h"

#include "backend/gpu/queue.h"

namespace causeway::gpu::hopper {

CUtensorMap map_boxes(const Matrix& matrix, int box_rows) {
  // Through the runtime, so that the program starts on a machine with no driver.
  static const auto encode = [] {
    constexpr int kSinceVersion = 12000;
    void* function = nullptr;
    check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, kSinceVersion,
                                           cudaEnableDefault),
          "looking up its driver");
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
  }();
  constexpr cuuint32_t kSwizzledBytes = 128;
  const cuuint64_t sizes[] = {static_cast<cuuint64_t>(matrix.cols), static_cast<cuuint64_t>(matrix.rows)};
  const cuuint64_t row_bytes = matrix.stride * sizeof(Bf16);
  const cuuint32_t box[] = {kSwizzledBytes / sizeof(Bf16), static_cast<cuuint32_t>(box_rows)};
  const cuuint32_t steps[] = {1, 1};
  // Promoting reads to 256 bytes makes a stream of weights 8 to 15% slower on an H200.
  CUtensorMap map{};
  ensure(encode(&map, CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, 2, matrix.data, sizes, &row_bytes, box, steps,
                CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_NONE,
                CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) == CUDA_SUCCESS,
         "a matrix's rows start on 16-byte boundaries");
  return map;
}

}  // namespace causeway::gpu::hopper
