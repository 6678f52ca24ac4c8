// The portable norms, with a block for each token.
#include "backend/gpu/norm.cuh"

namespace causeway::gpu {
namespace {

class LoneBlock {
 public:
  __device__ explicit LoneBlock(const NormParams& /*params*/) {}

  __device__ static int size() { return 1; }
  __device__ static int member() { return 0; }
  __device__ static int64_t token() { return blockIdx.x; }
  __device__ static void post(NormExchange /*exchange*/, float* place, float value, int copy) {
    if (copy == 0) *place = value;
  }
  __device__ static void meet(NormExchange /*exchange*/) { __syncthreads(); }
};

// More vectors, or a token's choices in flight, need more registers.
template <int kVectors, bool kSumsChoices>
constexpr int kMaxThreads =
    kSumsChoices ? kWidestSumOfChoices / kVector : (kVectors == 1 ? kMaxBlockThreads : 640);

template <int kVectors, bool kSumsChoices>
__global__ void __launch_bounds__((kMaxThreads<kVectors, kSumsChoices>))
    norm_kernel(const NormParams params) {
  normalise<LoneBlock, kVectors, kSumsChoices>(params);
}

template <int kVectors, bool kSumsChoices>
bool try_launch(const Queue& queue, const NormParams& params) {
  const auto threads = static_cast<int>(round_up(ceil_div(params.width, kVectors * kVector), kLanes));
  if (threads > kMaxThreads<kVectors, kSumsChoices>) return false;
  queue.launch(norm_kernel<kVectors, kSumsChoices>,
               {dim3(params.args.out.rows), threads, norm_shared_bytes(params)}, params);
  return true;
}

}  // namespace

void norm(const Queue& queue, const NormParams& params) {
  const int64_t tokens = params.args.out.rows;
  queue.log->note(params.op(), {params.width}, tokens, "block per token");
  if (params.sums_choices()) {
    ensure(try_launch<1, true>(queue, params), "a norm sums choices only up to its width for that");
    return;
  }
  if (!try_launch<1, false>(queue, params) && !try_launch<4, false>(queue, params)) {
    throw Error("the GPU's norms take widths up to 20480, and this model has " +
                std::to_string(params.width));
  }
}

}  // namespace causeway::gpu
