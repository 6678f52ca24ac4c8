// MLA's two products with a small matrix for each head.
// Layout:   a block has 32 rows of one head's matrix in registers, fetched while the kernel before it still
//           runs, and passes tiles of 32 tokens by them. The whole depth is in flight at once.
// Numerics: float32 sums in a fixed order.
#include "backend/gpu/head_products.h"

#include <algorithm>

#include "backend/gpu/vectors.cuh"

namespace causeway::gpu {
namespace {

using ops::kMlaHeadDim;
using ops::kMlaLatent;

constexpr int kThreads = 128;
constexpr int kBlockRows = kThreads / kLanes * kStripRows;
constexpr int kTiles = 2;
constexpr int kBlockTokens = kTiles * kTileRows;

struct Params {
  Matrix in;
  int in_head_stride;
  const Bf16* weight;  // [heads, width, depth]
  int width;
  Matrix gate;  // empty, or shaped like `out`, which is multiplied by its sigmoid
  Matrix out;
  int out_head_stride;
};

template <int kDepth>
__global__ void __launch_bounds__(kThreads) head_product_kernel(const Params params) {
  constexpr int kSteps = kDepth / kTileDepth;
  constexpr int kStride = kDepth + kTileDepth;  // keeps load_strip's rows in different banks
  constexpr int kRowRuns = kDepth / kVector;
  __shared__ __align__(16) Bf16 inputs[kBlockTokens * kStride];
  const auto head = static_cast<int>(blockIdx.z);
  const int first_row = static_cast<int>(blockIdx.x) * kBlockRows + warp_id() * kStripRows;
  const Bf16* row = params.weight + (head * params.width + first_row + strip_row()) * kDepth;
  Strip weights[kSteps];
#pragma unroll
  for (int step = 0; step < kSteps; ++step)
    weights[step] = load_weights(reinterpret_cast<const Strip*>(row + step * kTileDepth) + strip_part());
  await_inputs();

  const int first_col = head * params.out_head_stride + first_row;
  const auto last = static_cast<int>(params.in.rows) - 1;
#pragma unroll 1
  for (int first = static_cast<int>(blockIdx.y) * kBlockTokens; first <= last;
       first += static_cast<int>(gridDim.y) * kBlockTokens) {
#pragma unroll
    for (int base = 0; base < kBlockTokens * kRowRuns; base += kThreads) {
      const int token = (base + thread_id()) / kRowRuns;
      const int col = (base + thread_id()) % kRowRuns * kVector;
      copy_to_shared(inputs + token * kStride + col,
                     params.in.row<Bf16>(min(first + token, last)) + head * params.in_head_stride + col,
                     first + token <= last);
    }
    Bf16 gates[kTiles][4] = {};
    if (!params.gate.empty()) {
#pragma unroll
      for (int i = 0; i < 4 * kTiles; ++i) {
        const int token = min(first + i / 4 * kTileRows + sum_row(i % 4), last);
        gates[i / 4][i % 4] = params.gate.row<Bf16>(token)[first_col + sum_col(i % 4)];
      }
    }
    await_copies();
    __syncthreads();
#pragma unroll
    for (int t = 0; t < kTiles; ++t) {
      if (first + t * kTileRows > last) break;
      Sums sums[2] = {};  // two chains of products
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        multiply_add(sums[step % 2], load_tile(inputs + t * kTileRows * kStride + step * kTileDepth, kStride),
                     weights[step]);
      }
      add(sums[0], sums[1]);
#pragma unroll
      for (int i = 0; i < 4 && !params.gate.empty(); ++i) sums[0].values[i] *= sigmoid(to_float(gates[t][i]));
      const int tile_first = first + t * kTileRows;
      store_sums(params.out.row<Bf16>(tile_first) + first_col, static_cast<int>(params.out.stride), sums[0],
                 last + 1 - tile_first);
    }
    __syncthreads();
  }
}

template <int kDepth>
void launch(const Queue& queue, const char* op, int heads, const Params& params) {
  queue.log->note(op, {params.width, kDepth}, params.in.rows, "weights in registers");
  const int row_blocks = params.width / kBlockRows;
  const auto enough = static_cast<unsigned>(ceil_div(12 * queue.multiprocessors, row_blocks * heads));
  queue.launch(
      head_product_kernel<kDepth>,
      {dim3(row_blocks, std::min(blocks_for(params.in.rows, kBlockTokens), enough), heads), kThreads},
      params);
}

}  // namespace

void absorb_queries(const Queue& queue, const ops::MlaArgs& args, const Matrix& absorbed) {
  launch<kMlaHeadDim>(
      queue, "mla key_up", args.heads,
      {args.query.slice_rows(0, absorbed.rows), ops::kMlaQueryDim,
       reinterpret_cast<const Bf16*>(args.key_up.data), kMlaLatent, Matrix{}, absorbed, ops::kMlaCached});
}

void apply_values(const Queue& queue, const ops::MlaArgs& args, const Matrix& averages) {
  launch<kMlaLatent>(queue, "mla value_up", args.heads,
                     {averages, kMlaLatent, reinterpret_cast<const Bf16*>(args.value_up.data), kMlaHeadDim,
                      args.gate, args.out, kMlaHeadDim});
}

}  // namespace causeway::gpu
