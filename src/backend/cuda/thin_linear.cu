// linear for 17 to 64 tokens, where the floor is still reading the weights once.
// Layout:   a block, or a cluster of two that halve the depth, has an equal run of the weight's rows. They
// are
//           the left operand. A block asks for as many as its shared memory holds before it waits for its
//           input.
// Numerics: float32 sums in a fixed order.
// Tried:    on an H200, clusters of four lost 1% of a step at 64 tokens, and at 128 cuBLASLt wins by 5% of
// one.
#include <algorithm>

#include "backend/cuda/cluster_launch.h"
#include "backend/cuda/hopper.cuh"
#include "backend/cuda/hopper_kernels.h"
#include "backend/cuda/tensor_map.h"
#include "backend/gpu/vectors.cuh"

namespace causeway::gpu::hopper {
namespace {

constexpr int kMostGroups = 4;
constexpr int kMostRows = kMostGroups * kGroupRows;
constexpr int kMostTokens = 64;
constexpr int kMostStages = 32;
constexpr int kStageBytes = 200 << 10;  // in all
constexpr int kMostParts = 2;
constexpr int kRowBytes = kBoxCols * sizeof(Bf16);

struct Params {
  CUtensorMap weights;
  CUtensorMap inputs;
  ops::LinearArgs args;
  int rows;   // of a cluster, a multiple of 8
  int parts;  // blocks in a cluster
  int stages;

  CAUSEWAY_HOST_DEVICE int sum_stride() const { return rows + 4; }
};

// The stages follow. Each is a box of weights and then a box of inputs, and in the end they hold the sums.
struct alignas(1024) Barriers {
  Barrier filled[kMostStages];
  Barrier emptied[kMostStages];
};

__device__ float4 load_from_block(const float* address, int block) {
  float4 loaded;
  asm volatile(
      "{.reg .u32 remote; mapa.shared::cluster.u32 remote, %4, %5; ld.shared::cluster.v4.f32 {%0,%1,%2,%3}, "
      "[remote];}"
      : "=f"(loaded.x), "=f"(loaded.y), "=f"(loaded.z), "=f"(loaded.w)
      : "r"(shared_address(address)), "r"(block)
      : "memory");
  return loaded;
}

__device__ void store_quad(const ops::LinearArgs& args, int token, int first, float4 sums) {
  const auto rounded = static_cast<int>(args.out.empty() ? 0 : args.out.cols);
  if (first + 4 <= rounded) {
    *reinterpret_cast<uint2*>(args.out.row<Bf16>(token) + first) =
        make_uint2(pack_pair(sums.x, sums.y), pack_pair(sums.z, sums.w));
    return;
  }
  const float values[] = {sums.x, sums.y, sums.z, sums.w};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (first + i < rounded) {
      args.out.row<Bf16>(token)[first + i] = narrow(values[i]);
    } else if (first + i < args.weight.rows) {
      args.precise_out.row<float>(token)[first + i - rounded] = values[i];
    }
  }
}

template <int kTokens>
class Block {
 public:
  __device__ explicit Block(const Params& params)
      : params_(params),
        barriers_(aligned_shared<Barriers>()),
        part_(static_cast<int>(blockIdx.x) % params.parts),
        first_row_(static_cast<int>(blockIdx.x) / params.parts * params.rows) {
    const int all_boxes = ceil_div(static_cast<int>(params.args.weight.cols), kBoxCols);
    first_box_ = all_boxes * part_ / params.parts;
    boxes_ = all_boxes * (part_ + 1) / params.parts - first_box_;
  }

  __device__ void run() {
    const int multiplying_warps = static_cast<int>(blockDim.x / kLanes) - 1;
    if (thread_id() < params_.stages) {
      barriers_.filled[thread_id()].init(1);
      barriers_.emptied[thread_id()].init(multiplying_warps * kLanes);
      Barrier::publish();
    }
    __syncthreads();
    Sums sums[kTokens / kStripRows] = {};
    const bool multiplies = uniform(warp_id()) < multiplying_warps;
    if (multiplies) {
      await_inputs();
      multiply_boxes(sums);
    } else {
      copy_boxes();
    }
    __syncthreads();
    if (multiplies) {
#pragma unroll
      for (int i = 0; i < kTokens / 2; ++i) {
        const int row = warp_id() * kTileRows + sum_row(i % 4);
        if (row < params_.rows) partial(i / 4 * kStripRows + sum_col(i % 4))[row] = sums[i / 4].values[i % 4];
      }
    }
    add_parts();
  }

 private:
  __device__ std::byte* stage(int index) const {
    return reinterpret_cast<std::byte*>(&barriers_ + 1) + index * (params_.rows + kTokens) * kRowBytes;
  }
  __device__ float* partial(int token) const {
    return reinterpret_cast<float*>(stage(0)) + token * params_.sum_stride();
  }

  __device__ void copy_boxes() const {
    const auto copy_weights = [&](int box, int index) {
      barriers_.filled[index].arrive_expecting((params_.rows + kTokens) * kRowBytes);
      stream_box(stage(index), &params_.weights, first_row_, (first_box_ + box) * kBoxCols,
                 barriers_.filled[index]);
    };
    const auto copy_inputs = [&](int box, int index) {
      copy_box(stage(index) + params_.rows * kRowBytes, &params_.inputs, 0, (first_box_ + box) * kBoxCols,
               barriers_.filled[index]);
    };
    const bool starts = lane_id() < min(params_.stages, boxes_);
    if (starts) copy_weights(lane_id(), lane_id());
    asm volatile("prefetch.tensormap [%0];" ::"l"(&params_.inputs));
    await_inputs();
    if (starts) copy_inputs(lane_id(), lane_id());
    if (lane_id() == 0) {
      for (int box = params_.stages, index = 0, phase = 0; box < boxes_; ++box) {
        barriers_.emptied[index].wait(phase);
        copy_weights(box, index);
        copy_inputs(box, index);
        if (++index == params_.stages) index = 0, ++phase;
      }
    }
    __syncwarp();
  }

  // The last warpgroup may read past the weights' box, and those sums are never stored.
  __device__ void multiply_boxes(Sums (&sums)[kTokens / kStripRows]) const {
    pin(sums);
    for (int box = 0, index = 0, last = 0, phase = 0; box < boxes_; ++box) {
      const auto& both = *reinterpret_cast<const Box<kMostRows + kTokens>*>(stage(index));
      barriers_.filled[index].wait(phase);
      begin_products();
#pragma unroll
      for (int col = 0; col < kBoxCols; col += kProductDepth) {
        multiply(sums, both.operand(thread_id() / kGroupThreads * kGroupRows, col),
                 both.operand(params_.rows, col));
      }
      end_products();
      await_products<1>();
      if (box > 0) barriers_.emptied[last].arrive();
      last = index;
      if (++index == params_.stages) index = 0, ++phase;
    }
    await_products<0>();
    pin(sums);
  }

  __device__ void add_parts() const {
    if (params_.parts == 1)
      __syncthreads();
    else
      synchronise_cluster();
    const int row_quads = params_.rows / 4;
    const int quads = static_cast<int>(params_.args.in.rows) * row_quads;
    const int end = quads * (part_ + 1) / params_.parts;
#pragma unroll 2
    for (int quad = quads * part_ / params_.parts + thread_id(); quad < end;
         quad += static_cast<int>(blockDim.x)) {
      const float* own = partial(quad / row_quads) + quad % row_quads * 4;
      float4 parts[kMostParts] = {};
#pragma unroll
      for (int part = 0; part < kMostParts; ++part) {
        if (part < params_.parts)
          parts[part] = part == part_ ? *reinterpret_cast<const float4*>(own) : load_from_block(own, part);
      }
      store_quad(params_.args, quad / row_quads, first_row_ + quad % row_quads * 4,
                 scale_add4(parts[0], 1, parts[1], 1));
    }
    // A block's shared memory must outlive the others' reads.
    if (params_.parts > 1) {
      asm volatile("barrier.cluster.arrive.relaxed;\n\tbarrier.cluster.wait;" ::: "memory");
    }
  }

  const Params& params_;
  Barriers& barriers_;
  int part_;
  int first_row_;
  int first_box_;
  int boxes_;
};

template <int kTokens>
__global__ void __maxnreg__(64) thin_linear_kernel(const __grid_constant__ Params params) {
  Block<kTokens>(params).run();
}

template <int kTokens>
void launch(const Queue& queue, const ops::LinearArgs& args) {
  const ops::Weight& weight = args.weight;
  const auto rows_with = [&](int parts) {
    const int clusters = queue.multiprocessors / parts;
    const int64_t waves = ceil_div(weight.rows, clusters * kMostRows);
    return static_cast<int>(round_up(ceil_div(weight.rows, clusters * waves), 8));
  };
  // Two parts read half as much of the input for each weight, and cost a meeting.
  const int parts = rows_with(1) < 2 * kTokens && weight.cols >= 8 * kBoxCols ? kMostParts : 1;
  const int rows = rows_with(parts);
  const int stage_bytes = (rows + kTokens) * kRowBytes;
  const int64_t blocks = ceil_div(weight.rows, rows) * parts;
  const int stages = std::clamp<int>(
      std::min<int64_t>(kStageBytes / stage_bytes, ceil_div(weight.cols, kBoxCols * parts)), 2, kMostStages);
  Params params{map_boxes({weight.data, weight.dtype, weight.rows, weight.cols, weight.cols}, rows),
                map_boxes(args.in, kTokens),
                args,
                rows,
                parts,
                stages};
  const size_t shared_bytes =
      sizeof(Barriers) + std::max<size_t>(stages * stage_bytes + kGroupRows * kRowBytes,
                                          kTokens * params.sum_stride() * sizeof(float));
  launch_clusters(queue, thin_linear_kernel<kTokens>,
                  {dim3(blocks), ceil_div(rows, kGroupRows) * kGroupThreads + kLanes, shared_bytes}, parts,
                  params);
}

}  // namespace

bool try_thin_linear(const Queue& queue, const ops::LinearArgs& args) {
  const int64_t tokens = args.in.rows;
  if (tokens > kMostTokens) return false;
  queue.log->note("linear", {args.weight.rows, args.weight.cols}, tokens, "hopper thin");
  if (tokens <= 32) {
    launch<32>(queue, args);
  } else {
    launch<kMostTokens>(queue, args);
  }
  return true;
}

}  // namespace causeway::gpu::hopper
