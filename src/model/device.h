#pragma once

#include <cstdint>

#include "ops/backend.h"

namespace causeway::model {

// What counting memory needs to know of a back end. Without one it answers for any GPU, which holds
// everything in bfloat16 or MXFP4 and pads nothing.
class Device {
 public:
  Device() = default;
  Device(ops::Backend& backend) : backend_(&backend) {}

  ops::Backend& backend() const { return *backend_; }

  DType activation_dtype() const { return backend_ ? backend_->info().activation_dtype : DType::kBf16; }
  DType cache_dtype() const { return backend_ ? backend_->info().cache_dtype : DType::kBf16; }
  DType weight_dtype(DType stored) const { return backend_ ? backend_->weight_dtype(stored) : DType::kBf16; }

  int64_t weight_bytes(const ops::Weight& weight) const {
    return backend_ ? backend_->weight_bytes(weight) : weight.gpu_bytes();
  }

  int64_t expert_bytes(const ops::ExpertWeights& weights) const {
    if (backend_) return backend_->expert_bytes(weights);
    const int64_t values = int64_t{3} * weights.count * weights.width * weights.inner;
    return weights.is_mxfp4() ? values / 2 + values / kMxfp4Group : values * size_of(weights.dtype);
  }

 private:
  ops::Backend* backend_ = nullptr;
};

}  // namespace causeway::model
