// One task of MLA's absorbed attention: up to 64 queries against a run of pages. It takes the place of the
// portable attention kernel, and shares its plan and its merge.
// Layout:   four warpgroups form a line. One copies pages, widening FP8 on the way. One takes scores and
//           their softmax. Two sum the values, half of the columns each, since all 512 would not fit
//           one's registers.
// Floor:    memory for single rows: a page's products take little over half as long as its bytes do.
// Numerics: as the portable kernel's.
// Tried:    on an H200, asking L2 for the next pages lost 10 to 25% at 256 rows.
#include "backend/cuda/hopper_kernels.h"
#include "backend/cuda/softmax.cuh"
#include "backend/gpu/attention.cuh"

namespace causeway::gpu::hopper {
namespace {

using ops::kMlaCached;
using ops::kMlaLatent;
using ops::kPageTokens;

constexpr int kBoxes = kMlaCached / kBoxCols;
constexpr int kSummedBoxes = kMlaLatent / kBoxCols / 2;  // by one warpgroup
constexpr int kBoxStrips = kBoxCols / kStripRows;
constexpr int kKeySteps = kPageTokens / kProductDepth;
constexpr int kSlack = 8;  // so that the sums are seldom rescaled
constexpr int kThreads = 4 * kGroupThreads;
static_assert(kPageTokens == kGroupRows);

using Latents = Box<kGroupRows>[kBoxes];

// A thread of a summing warpgroup takes the weights of the scoring thread in its place.
struct Weights {
  Left of_thread[kKeySteps][kGroupThreads];
  float scales[kGroupRows];  // of the sums so far; after the last page, of the results
};

struct Shared {
  Latents queries;
  Ring<Latents, 2> pages;
  Turns<2> first_halves;  // of their keys, which come free sooner
  Ring<Weights, 1> weights;
};

struct Task {
  QueryTile tile;
  int context;
  int first_page;
  int pages;

  __device__ explicit Task(const AttentionParams& params) : tile(find_tile(params.pass, false)) {
    if (tile.count == 0) return;
    context = params.pass.reach.keys(tile.row, tile.token(tile.count - 1));
    const unsigned all_pages = ceil_div(context, kPageTokens);  // times a few hundred splits, it fits
    first_page = static_cast<int>(all_pages * tile.split / tile.splits);
    pages = static_cast<int>(all_pages * (tile.split + 1) / tile.splits) - first_page;
  }
};

__device__ int group_thread() { return static_cast<int>(threadIdx.x % kGroupThreads); }
__device__ int own_query(int q) { return warp_id() % kGroupWarps * kTileRows + sum_row(2 * q); }

// With zeros from row `count` on.
template <typename RowAt>
__device__ void copy_half(Latents& to, int half, int count, RowAt row_at) {
  constexpr int kRowThreads = kBoxCols / kVector;
  const int run = group_thread() % kRowThreads;
#pragma unroll
  for (int first = 0; first < kGroupRows / 2; first += kGroupThreads / kRowThreads) {
    const int row = half * kGroupRows / 2 + first + group_thread() / kRowThreads;
    const Bf16* from = row_at(min(row, count - 1)) + run * kVector;
#pragma unroll
    for (int box = 0; box < kBoxes; ++box)
      copy_to_shared(to[box].run(row, run), from + box * kBoxCols, row < count);
  }
}

struct Pages {
  const AttentionParams& params;
  const Task& task;

  // Past the task's end, its last.
  __device__ const std::byte* at(int index) const {
    return params.cache.page_of<std::byte>(task.tile.row.slot,
                                           (task.first_page + min(index, task.pages - 1)) * kPageTokens);
  }
  __device__ int keys(int index) const {
    return index < task.pages ? task.context - (task.first_page + index) * kPageTokens : 0;
  }
};

__device__ void copy_queries(const Pages& pages, Shared& shared) {
  await_inputs();
#pragma unroll 1
  for (int half = 0; half < 2; ++half)
    copy_half(shared.queries, half, pages.task.tile.count,
              [&](int query) { return pages.task.tile.of_query(pages.params.queries, kMlaCached, query); });
}

// A page's bytes wait in registers for their stage to come free, and each is refilled as soon as it is
// widened. Eight threads take two rows, which are nine whole cache lines: little of L1 is left for loads in
// flight.
__device__ void widen_pages(const Pages& pages, Shared& shared) {
  constexpr int kLineThreads = 8;
  constexpr int kRowRuns = kMlaCached / kFp8Run;
  constexpr int kLines = 2 * kRowRuns / kLineThreads;
  constexpr int kRowsAtOnce = 2 * kGroupThreads / kLineThreads;
  constexpr int kHeld = kPageTokens / kRowsAtOnce * kLines;
  const auto run_in_pair = [](int i) { return i % kLines * kLineThreads + group_thread() % kLineThreads; };
  const auto is_second = [&](int i) {
    return i % kLines == kLines / 2 ? run_in_pair(i) >= kRowRuns : i % kLines > kLines / 2;
  };
  const auto row_of = [&](int i) {
    return i / kLines * kRowsAtOnce + group_thread() / kLineThreads * 2 + (is_second(i) ? 1 : 0);
  };
  const auto run_of = [&](int i) { return run_in_pair(i) - (is_second(i) ? kRowRuns : 0); };
  const auto load = [&](const std::byte* page, int keys, int i) {
    // Rows past the end repeat the last, which is finite and gets no weight.
    return load_weights(reinterpret_cast<const Strip*>(page + max(0, min(row_of(i), keys - 1)) * kMlaCached) +
                        run_of(i));
  };
  Strip held[kHeld];
  const std::byte* first_page = pages.at(0);
  const std::byte* next = pages.at(1);
#pragma unroll
  for (int i = 0; i < kHeld; ++i) held[i] = load(first_page, pages.keys(0), i);
  copy_queries(pages, shared);
  await_copies();
#pragma unroll 1
  for (int index = 0; index < pages.task.pages; ++index) {
    const std::byte* page = next;
    next = pages.at(index + 2);
    Latents& to = shared.pages.wait_until_empty(index);
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      const int run = 2 * (group_thread() % 4);
      auto& box = to[group_thread() % kLineThreads / 4 + i % kLines * 2 - (is_second(i) ? kBoxes : 0)];
      widen_fp8(box.run(row_of(i), run), box.run(row_of(i), run + 1), held[i]);
      held[i] = load(page, pages.keys(index + 1), i);
    }
    shared.pages.filling(index).arrive();
  }
}

__device__ void copy_pages(const Pages& pages, Shared& shared) {
#pragma unroll 1
  for (int index = 0; index < pages.task.pages; ++index) {
    const auto* page = reinterpret_cast<const Bf16*>(pages.at(index));
#pragma unroll 1
    for (int half = 0; half < 2; ++half) {
      const int stage = (half == 0 ? shared.first_halves : shared.pages.turns).wait_until_empty(index);
      copy_half(shared.pages.stages[stage], half, pages.keys(index),
                [&](int key) { return page + key * kMlaCached; });
    }
    if (index == 0) copy_queries(pages, shared);
    shared.pages.filling(index).arrive_after_copies();
  }
  await_copies();
}

__device__ void hand_on_scales(Shared& shared, Weights& weights, int index, const float (&scales)[2]) {
  if (strip_part() < 2) weights.scales[own_query(strip_part())] = strip_part() == 0 ? scales[0] : scales[1];
  shared.weights.filling(index).arrive();
}

__device__ void score_pages(const AttentionParams& params, const Task& task, Shared& shared) {
  const QueryTile& tile = task.tile;
  RunningSoftmax softmax;
  int visible[2];
#pragma unroll
  for (int q = 0; q < 2; ++q)
    visible[q] = params.pass.reach.keys(tile.row, tile.token(own_query(q))) - task.first_page * kPageTokens;
  Sums scores[kPageTokens / kStripRows] = {};
  for (int index = 0; index < task.pages; ++index) {
    const Latents& page = shared.pages.wait_until_full(index);
    fence_shared_for_async();
    pin(scores);
    begin_products();
#pragma unroll
    for (int col = 0; col < kMlaCached; col += kProductDepth) {
      multiply(scores, shared.queries[col / kBoxCols].operand(0, col % kBoxCols),
               page[col / kBoxCols].operand(0, col % kBoxCols), col > 0 ? 1 : 0);
    }
    end_products();
    await_products<0>();
    pin(scores);
    hide_keys(scores, {visible[0] - index * kPageTokens, visible[1] - index * kPageTokens});
    softmax.weigh<kSlack>(scores);
    Weights& weights = shared.weights.wait_until_empty(index);
#pragma unroll
    for (int step = 0; step < kKeySteps; ++step)
      weights.of_thread[step][group_thread()] = as_left(scores, step);
    hand_on_scales(shared, weights, index, softmax.shrinks);
  }

  float scales[2];
#pragma unroll
  for (int q = 0; q < 2; ++q) {
    const Softmax whole{softmax.peaks[q] * RunningSoftmax::kScale, softmax.total(q)};
    scales[q] = inverse_total(whole);
    if (strip_part() == 0 && own_query(q) < tile.count) tile.store_softmax(params, own_query(q), whole);
  }
  hand_on_scales(shared, shared.weights.wait_until_empty(task.pages), task.pages, scales);
}

// A warp's results pass through `boxes`, which the queries have left, since stores of less than whole lines
// take several times as long.
__device__ void store_averages(const AttentionParams& params, const QueryTile& tile,
                               const Sums (&sums)[kSummedBoxes][kBoxStrips], Box<kGroupRows>* boxes,
                               int first_col) {
  static_assert(kSummedBoxes * kBoxStrips == kLanes);
  const int first_query = warp_id() % kGroupWarps * kTileRows;
  if (first_query >= tile.count) return;
#pragma unroll
  for (int i = 0; i < 2 * kLanes; ++i) {
    const int box = i / 2 / kBoxStrips;
    const int strip = i / 2 % kBoxStrips;
    const float* values = sums[box][strip].values + i % 2 * 2;
    reinterpret_cast<uint32_t*>(boxes[box].run(own_query(i % 2), strip))[strip_part()] =
        pack_pair(values[0], values[1]);
  }
  Bf16* first = tile.average_of(params, first_query);
  const auto own_offset =
      static_cast<int>(tile.average_of(params, first_query + lane_id()) - first) + first_col;
  __syncwarp();
#pragma unroll 4
  for (int row = 0; row < min(kTileRows, tile.count - first_query); ++row) {
    store_packed(first + __shfl_sync(0xffffffffU, own_offset, row) + lane_id() * kVector,
                 load_packed(boxes[lane_id() / kBoxStrips].run(first_query + row, lane_id() % kBoxStrips)));
  }
}

__device__ void sum_pages(const AttentionParams& params, const Task& task, Shared& shared, int first_box) {
  Sums sums[kSummedBoxes][kBoxStrips] = {};
  const auto scale_sums = [&](const Weights& weights) {
    const float scales[] = {weights.scales[own_query(0)], weights.scales[own_query(1)]};
    if (__all_sync(0xffffffffU, scales[0] == 1 && scales[1] == 1)) return;
    for (auto& of_box : sums) scale_rows(of_box, scales);
  };
  for (int index = 0; index < task.pages; ++index) {
    const Weights& weights = shared.weights.wait_until_full(index);
    scale_sums(weights);
    const Latents& page = shared.pages.wait_until_full(index);
    // In two batches, for want of registers.
#pragma unroll
    for (int first = 0; first < kKeySteps; first += 2) {
      Left lefts[] = {weights.of_thread[first][group_thread()], weights.of_thread[first + 1][group_thread()]};
      for (Left& left : lefts) pin(left);
      if (first > 0) shared.weights.release(index);
      for (auto& of_box : sums) pin(of_box);
      begin_products();
#pragma unroll
      for (int i = 0; i < 2 * kSummedBoxes; ++i) {
        multiply<kDepthFirst>(
            sums[i % kSummedBoxes], lefts[i / kSummedBoxes],
            page[first_box + i % kSummedBoxes].operand((first + i / kSummedBoxes) * kProductDepth, 0));
      }
      end_products();
      await_products<0>();
      for (auto& of_box : sums) pin(of_box);
      (first == 0 ? shared.first_halves : shared.pages.turns).release(index);
    }
  }
  scale_sums(shared.weights.wait_until_full(task.pages));
  store_averages(params, task.tile, sums, shared.queries + first_box, first_box * kBoxCols);
}

template <bool kFp8>
__global__ void __launch_bounds__(kThreads, 1)
    absorbed_mla_kernel(const __grid_constant__ AttentionParams params) {
  auto& shared = aligned_shared<Shared>();
  if (thread_id() == 0) {
    shared.pages.init(kGroupThreads, 2 * kGroupThreads);
    shared.first_halves.init(1, 2 * kGroupThreads);
    shared.weights.init(kGroupThreads, 2 * kGroupThreads);
    Barrier::publish();
  }
  // The plan and the cache are settled, and only the queries are waited for.
  const Task task(params);  // synchronises the block
  const int group = uniform(thread_id() / kGroupThreads);
  if (group < 3 || task.tile.count == 0 || task.pages == 0) await_inputs();
  if (task.tile.count == 0) return;
  if (group < 2) {
    take_registers<168>();
    sum_pages(params, task, shared, group * kSummedBoxes);
  } else if (group == 2) {
    give_up_registers<64>();
    score_pages(params, task, shared);
  } else {
    give_up_registers<112>();
    if (task.pages > 0) (kFp8 ? widen_pages : copy_pages)({params, task}, shared);
  }
}

}  // namespace

void absorbed_mla(const Queue& queue, const AttentionParams& params) {
  queue.launch(params.cache.fp8 ? absorbed_mla_kernel<true> : absorbed_mla_kernel<false>,
               {dim3(params.pass.max_tasks()), kThreads, sizeof(Shared)}, params);
}

}  // namespace causeway::gpu::hopper
