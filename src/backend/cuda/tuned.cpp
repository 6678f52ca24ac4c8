// On NVIDIA, cuBLASLt takes the linear op once there are many tokens, and Hopper has kernels of its own.
#include "backend/gpu/tuned.h"

#include <algorithm>
#include <functional>
#include <span>

#include "backend/cuda/blas.h"
#include "backend/cuda/hopper_kernels.h"
#include "backend/gpu/kernels.h"
#include "backend/gpu/resources.h"

namespace causeway::gpu {
namespace {

constexpr int kMostPortableTokens = 16;

class CudaKernels : public TunedKernels {
 public:
  std::string description() const override { return Blas::version(); }
  int64_t scratch_bytes(const ops::WorkLimits& /*limits*/) const override {
    return Blas::kScratchBytes + Blas::kWholeResultBytes;
  }

  bool linear(const Queue& queue, const ops::LinearArgs& args) override {
    if (args.in.rows <= kMostPortableTokens) return false;
    blas_.linear(queue, args);
    return true;
  }

  bool norm(const Queue& /*queue*/, const NormParams& /*params*/) override { return false; }
  std::optional<ChoiceOutputs> multiply_experts(const Queue& /*queue*/,
                                                const ops::ExpertsArgs& /*args*/) override {
    return std::nullopt;
  }
  bool experts(const Queue& /*queue*/, const ops::ExpertsArgs& /*args*/) override { return false; }
  bool mla(const Queue& /*queue*/, const ops::MlaArgs& /*args*/) override { return false; }
  bool mla_partial(const Queue& /*queue*/, const ops::MlaPartialArgs& /*args*/) override { return false; }

 protected:
  const Blas& blas() const { return blas_; }

 private:
  Blas blas_;
};

class HopperKernels final : public CudaKernels {
 public:
  HopperKernels() : progress_(allocate_device(hopper::kStreamedExpertsProgressBytes)) {
    check(cudaMemset(progress_.get(), 0, hopper::kStreamedExpertsProgressBytes), "starting");
    check(cudaStreamSynchronize(nullptr), "starting");
  }

  std::string description() const override { return "Hopper's own, and " + Blas::version(); }

  int64_t scratch_bytes(const ops::WorkLimits& limits) const override {
    return std::max(hopper::grouped_experts_scratch_bytes(limits),
                    hopper::expanded_mla_scratch_bytes(limits) + CudaKernels::scratch_bytes(limits));
  }

  bool linear(const Queue& queue, const ops::LinearArgs& args) override {
    return hopper::try_streamed_linear(queue, args) || hopper::try_thin_linear(queue, args) ||
           CudaKernels::linear(queue, args);
  }

  bool norm(const Queue& queue, const NormParams& params) override {
    return hopper::try_cluster_norm(queue, params);
  }

  std::optional<ChoiceOutputs> multiply_experts(const Queue& queue, const ops::ExpertsArgs& args) override {
    return hopper::try_streamed_experts(queue, args, progress_.get());
  }

  bool experts(const Queue& queue, const ops::ExpertsArgs& args) override {
    // With few tokens for each expert, the portable kernels stream their weights faster.
    return args.in.rows * args.top_k > int64_t{args.weights.count} * kFewestGrouped &&
           hopper::try_grouped_experts(queue, args);
  }

  bool mla(const Queue& queue, const ops::MlaArgs& args) override {
    const ops::Batch& batch = args.batch;
    const std::span rows(batch.known_long_rows,
                         batch.known_long_rows == nullptr ? 0 : batch.num_rows - batch.first_long_row());
    ops::Batch leading = batch;
    for (auto row = rows.rbegin(); row != rows.rend() && is_worth_expanding(*row); ++row) {
      leading.num_rows -= 1;
      leading.num_tokens = row->first_token;
    }
    mla_unless_expanded(queue, args, leading, !rows.empty(), kAbsorbed);
    for (const ops::Row& row : rows) {
      if (is_worth_expanding(row))
        hopper::expanded_mla(queue, args, row, std::bind_front(&Blas::multiply, &blas()));
    }
    return true;
  }

  bool mla_partial(const Queue& queue, const ops::MlaPartialArgs& args) override {
    gpu::mla_partial(queue, args, kAbsorbed);
    return true;
  }

 private:
  static constexpr int kFewestGrouped = 5;
  static constexpr TunedAttention kAbsorbed{"hopper absorbed", hopper::absorbed_mla};

  ops::Buffer progress_;
};

}  // namespace

std::unique_ptr<TunedKernels> make_tuned_kernels(const DeviceProperties& device) {
  if (device.major == 9 && device.minor == 0) return std::make_unique<HopperKernels>();
  return std::make_unique<CudaKernels>();
}

}  // namespace causeway::gpu
