// Kimi K3's MXFP4 experts for a few tokens each: the grouping and both products in one kernel, so that the
// stream of weights never pauses.
// Layout:   one block on each multiprocessor. Each groups all the choices for itself, and then takes tasks
//           from one queue: runs of gate-up panels first, then runs of down panels. A warp copies weights
//           into shared memory in rounds, and sixteen warps take 6 or 7 steps of each.
//           Gate-up: they share out the depth of one panel, with their inputs in registers, and two helper
//           warps add up their sums and activate them.
//           Down: each has a panel, and the helpers fetch a segment's hidden values once all are stored.
// Floor:    reading each chosen expert once.
// Numerics: as the portable kernels', with the depth summed in another order.
#include "backend/cuda/hopper.cuh"
#include "backend/cuda/hopper_kernels.h"
#include "backend/cuda/segment_table.cuh"
#include "backend/gpu/expert_work.cuh"

namespace causeway::gpu::hopper {
namespace {

constexpr int kMultipliers = 16;
constexpr int kHelpers = 2;
constexpr int kThreads = (kMultipliers + kHelpers + 1) * kLanes;

constexpr int kGateUpSteps = 7;  // of one warp in a round
constexpr int kDownSteps = 6;
constexpr int kWidth = kMultipliers * kGateUpSteps * kTileDepth;
constexpr int kDownDepth = kDownSteps * kTileDepth;
constexpr int kDownTasks = kWidth / kPanelRows / kMultipliers;  // of a segment
constexpr int kHiddenPadding = 32;                              // spreads a strip's rows over the banks
constexpr int kMostInner = 960;

using Table = SegmentTable<kThreads>;

// All zero between launches.
struct Progress {
  unsigned tickets;
  unsigned leavers;
  unsigned hidden_panels[Table::kMostSegments];
};
static_assert(sizeof(Progress) <= kStreamedExpertsProgressBytes);

struct Params {
  ops::ExpertsArgs args;
  Bf16* hidden;   // [choices, inner]
  Bf16* outputs;  // [choices, width]
  Progress* progress;
  int task_panels;  // of gate-up

  __device__ int gate_up_panels() const { return args.weights.inner / kTileRows; }
  __device__ int hidden_stride() const { return args.weights.inner + kHiddenPadding; }
};

struct alignas(16) Task {
  enum Kind : int { kGateUp, kDown, kNone };

  Kind kind;
  int index;  // of the segment
  Table::Entry segment;
  int panel;  // the first
};

// A helper's buffer holds sums until the block's last gate-up task, and hidden values afterwards.
union Handed {
  Sums sums[kMultipliers][kPanelTiles][kLanes];
  Bf16 hidden[kStripRows * (kMostInner + kHiddenPadding)];
};

struct Shared {
  union {
    Mxfp4Step weights[3][kMultipliers][kGateUpSteps];
    Table::Workspace workspace;
  };
  Handed handed[kHelpers];
  Task tasks[4];
  Strip zeros[kDownDepth / kVector];
  Turns<3> weight_turns;
  Turns<kHelpers> sum_turns;
  Turns<kHelpers> hidden_turns;
  Turns<4> task_turns;
  Table table;  // last, so that a small step leaves room for the next kernel to start early
};
static_assert(sizeof(Shared) + 128 <= 227 << 10);

__device__ Task decode_task(const Params& params, const Table& table, int number) {
  const int segments = table.size();
  const int runs = params.gate_up_panels() / params.task_panels;
  if (number < segments * runs) {
    return {Task::kGateUp, number / runs, table[number / runs], number % runs * params.task_panels};
  }
  number -= segments * runs;
  if (number >= segments * kDownTasks) return {Task::kNone};
  return {Task::kDown, number / kDownTasks, table[number / kDownTasks], number % kDownTasks * kMultipliers};
}

// A block's first two tasks are fixed, which spares the smallest steps a trip to the queue.
__device__ void copy_weights(const Params& params, Shared& shared) {
  const ops::ExpertWeights& weights = params.args.weights;
  const int down_steps = weights.inner / kTileDepth;
  unsigned round = 0;
  const auto begin_round = [&](int steps) -> auto& {
    auto& stage = shared.weights[shared.weight_turns.wait_until_empty(round)];
    if (lane_id() == 0)
      shared.weight_turns.filling(round).arrive_expecting(kMultipliers * steps * sizeof(Mxfp4Step));
    __syncwarp();
    return stage;
  };
  unsigned number = blockIdx.x;
  for (unsigned turn = 0;; ++turn) {
    const Task task = decode_task(params, shared.table, static_cast<int>(number));
    const int place = shared.task_turns.wait_until_empty(turn);
    if (lane_id() == 0) {
      shared.tasks[place] = task;
      shared.task_turns.filling(turn).arrive();
    }
    if (task.kind == Task::kNone) return;

    const bool is_down = task.kind == Task::kDown;
    const Mxfp4Step* from = first_step<Mxfp4Step>(weights, task.segment.expert(), is_down);
    const int rounds = is_down ? down_steps / kDownSteps : params.task_panels;
    unsigned ticket = 0;
    for (int i = 0; i < rounds; ++i, ++round) {
      auto& stage = begin_round(is_down ? kDownSteps : kGateUpSteps);
      Barrier& filling = shared.weight_turns.filling(round);
      if (is_down && lane_id() < kMultipliers) {
        stream_bulk(stage[lane_id()], from + (task.panel + lane_id()) * down_steps + i * kDownSteps,
                    kDownSteps * sizeof(Mxfp4Step), filling);
      } else if (!is_down && lane_id() == 0) {
        stream_bulk(stage, from + (task.panel + i) * (kWidth / kTileDepth), sizeof(stage), filling);
      }
      if (turn > 0 && i == rounds - 1 && lane_id() == 0) ticket = atomicAdd(&params.progress->tickets, 1);
    }
    number = turn == 0 ? gridDim.x + blockIdx.x : 2 * gridDim.x + uniform(static_cast<int>(ticket));
  }
}

template <typename GateUp, typename Down>
__device__ void for_each_task(Shared& shared, GateUp gate_up, Down down) {
  unsigned turn = 0;
  const auto take = [&] {
    const Task task = shared.tasks[shared.task_turns.wait_until_full(turn)];
    shared.task_turns.release(turn++);
    return task;
  };
  Task task = take();
  for (; task.kind == Task::kGateUp; task = take()) gate_up(task);
  for (; task.kind == Task::kDown; task = take()) down(task);
}

template <int kSteps, typename InputAt>
__device__ void multiply_round(Shared& shared, unsigned round, Sums (&sums)[kPanelTiles], InputAt input_at) {
  const auto& weights = shared.weights[shared.weight_turns.wait_until_full(round)][warp_id()];
  Mxfp4Step::Fetched fetched[kSteps];
#pragma unroll
  for (int i = 0; i < kSteps; ++i) fetched[i] = weights[i].read();
  fence_shared_for_async();
  shared.weight_turns.release(round);
#pragma unroll
  for (int i = 0; i < kSteps; ++i) {
    const Strip input = input_at(i);
    Tile tiles[kPanelTiles];
    unpack_step<Mxfp4Step>(fetched[i], tiles);
#pragma unroll
    for (int t = 0; t < kPanelTiles; ++t) multiply_add(sums[t], tiles[t], input);
  }
}

__device__ uint32_t transpose_pairs(uint32_t pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

__device__ void multiply_tasks(const Params& params, Shared& shared) {
  unsigned round = 0;
  unsigned down_tasks = 0;
  // Lanes past the segment's end multiply zeros, which takes less of the power that limits the clock.
  const auto has_choice = [](const Task& task) { return strip_row() < task.segment.count(); };
  const auto own_choice = [&](const Task& task) {
    return shared.table.choice(task.segment, min(strip_row(), task.segment.count() - 1));
  };
  const auto gate_up = [&](const Task& task) {
    const Bf16* from = params.args.in.row<Bf16>(own_choice(task) / params.args.top_k) +
                       warp_id() * kGateUpSteps * kTileDepth + strip_part() * kVector;
    Strip inputs[kGateUpSteps];
#pragma unroll
    for (int i = 0; i < kGateUpSteps; ++i)
      inputs[i] = has_choice(task) ? load_packed(from + i * kTileDepth) : Strip{};
#pragma unroll 1
    for (int panel = 0; panel < params.task_panels; ++panel, ++round) {
      Sums sums[kPanelTiles] = {};
      multiply_round<kGateUpSteps>(shared, round, sums, [&](int i) { return inputs[i]; });
      auto& handed = shared.handed[shared.sum_turns.wait_until_empty(round)].sums[warp_id()];
#pragma unroll
      for (int t = 0; t < kPanelTiles; ++t) handed[t][lane_id()] = sums[t];
      shared.sum_turns.filling(round).arrive();
    }
  };
  const auto down = [&](const Task& task) {
    const Bf16* hidden = shared.handed[shared.hidden_turns.wait_until_full(down_tasks)].hidden;
    Sums sums[kPanelTiles] = {};
#pragma unroll 1
    for (int depth = 0; depth < params.args.weights.inner; depth += kDownDepth) {
      const Bf16* from = has_choice(task) ? hidden + strip_row() * params.hidden_stride() + depth
                                          : reinterpret_cast<const Bf16*>(shared.zeros);
      multiply_round<kDownSteps>(shared, round++, sums, [&](int i) {
        return load_packed(from + strip_part() * kVector + i * kTileDepth);
      });
    }
    shared.hidden_turns.release(down_tasks++);
    auto* out = reinterpret_cast<uint32_t*>(params.outputs + own_choice(task) * kWidth +
                                            (task.panel + warp_id()) * kPanelRows);
#pragma unroll
    for (int strip = 0; strip < kPanelStrips; ++strip) {
      const float* values = sums[strip / 2].values + strip % 2 * 2;
      const uint32_t pair =
          transpose_pairs(pack_pair(values[0] * Mxfp4Step::kSumScale, values[1] * Mxfp4Step::kSumScale));
      if (has_choice(task)) out[strip * 4 + strip_part()] = pair;
    }
  };
  for_each_task(shared, gate_up, down);
}

__device__ void activate_panel(const Params& params, const Shared& shared, const Task& task, int panel,
                               const Sums (&sums)[kPanelTiles]) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float value = gated_activation(sums[0].values[i] * Mxfp4Step::kSumScale,
                                         sums[1].values[i] * Mxfp4Step::kSumScale, params.args.activation);
    if (sum_col(i) >= task.segment.count()) continue;
    params.hidden[shared.table.choice(task.segment, sum_col(i)) * params.args.weights.inner +
                  panel * kTileRows + sum_row(i)] = narrow(value);
  }
}

// The helpers take turns: at rounds of gate-up, and at tasks of down.
__device__ void help_tasks(const Params& params, Shared& shared) {
  const int own = warp_id() - kMultipliers;
  Handed& handed = shared.handed[own];
  unsigned round = 0;
  unsigned down_tasks = 0;
  const auto gate_up = [&](const Task& task) {
    unsigned stored = 0;
    for (int panel = task.panel; panel < task.panel + params.task_panels; ++panel, ++round) {
      if (round % kHelpers != own) continue;
      shared.sum_turns.wait_until_full(round);
      Sums sums[kPanelTiles] = {};
#pragma unroll
      for (int i = 0; i < kMultipliers * kPanelTiles; ++i)
        add(sums[i % kPanelTiles], handed.sums[i / kPanelTiles][i % kPanelTiles][lane_id()]);
      shared.sum_turns.release(round);
      activate_panel(params, shared, task, panel, sums);
      ++stored;
    }
    __syncwarp();
    if (lane_id() == 0) add_releasing(&params.progress->hidden_panels[task.index], stored);
  };
  const auto down = [&](const Task& task) {
    const unsigned turn = down_tasks++;
    if (turn % kHelpers != own) return;
    while (load_acquiring(&params.progress->hidden_panels[task.index]) < params.gate_up_panels()) {
    }
    shared.hidden_turns.wait_until_empty(turn);
    const int inner = params.args.weights.inner;
    for (int token = 0; token < task.segment.count(); ++token) {
      const Bf16* from = params.hidden + shared.table.choice(task.segment, token) * inner;
      for (int col = lane_id() * kVector; col < inner; col += kLanes * kVector)
        copy_to_shared(handed.hidden + token * params.hidden_stride() + col, from + col, true);
    }
    shared.hidden_turns.filling(turn).arrive_after_copies();
  };
  for_each_task(shared, gate_up, down);
  await_copies();
}

// For each warp that uses it, when it is done. The last of them all clears it.
__device__ void leave(Progress& progress, int segments) {
  __syncwarp();
  __threadfence();
  const int before = uniform(lane_id() == 0 ? static_cast<int>(atomicAdd(&progress.leavers, 1)) : 0);
  if (before + 1 < (kHelpers + 1) * gridDim.x) return;
  for (int segment = lane_id(); segment < segments; segment += kLanes) progress.hidden_panels[segment] = 0;
  progress.tickets = progress.leavers = 0;
}

__global__ void __launch_bounds__(kThreads, 1)
    streamed_experts_kernel(const __grid_constant__ Params params) {
  auto& shared = dynamic_shared<Shared>();
  if (thread_id() == 0) {
    shared.weight_turns.init(1, kMultipliers * kLanes);
    shared.sum_turns.init(kMultipliers * kLanes, kLanes);
    shared.hidden_turns.init(kLanes, kMultipliers * kLanes);
    shared.task_turns.init(1, (kMultipliers + kHelpers) * kLanes);
    Barrier::publish();
  }
  if (thread_id() < std::size(shared.zeros)) shared.zeros[thread_id()] = {};
  shared.workspace.clear();
  await_inputs();
  shared.table.build(params.args, shared.workspace);
  if (warp_id() < kMultipliers) {
    multiply_tasks(params, shared);
    return;
  }
  if (warp_id() < kMultipliers + kHelpers) {
    help_tasks(params, shared);
  } else {
    fence_shared_for_async();  // the copies overwrite the workspace
    copy_weights(params, shared);
  }
  leave(*params.progress, shared.table.size());
}

}  // namespace

std::optional<ChoiceOutputs> try_streamed_experts(const Queue& queue, const ops::ExpertsArgs& args,
                                                  std::byte* progress) {
  const ops::ExpertWeights& weights = args.weights;
  const int choices = static_cast<int>(args.in.rows) * args.top_k;
  // Its blocks wait for each other, so it needs the whole device. With more choices than a strip for each
  // expert, most would be unpacked twice.
  if (!weights.is_mxfp4() || weights.width != kWidth || weights.inner % kDownDepth != 0 ||
      weights.inner > kMostInner || !queue.launch_early || !Table::holds(choices, weights.count) ||
      choices > std::max(weights.count * kStripRows, 256)) {
    return std::nullopt;
  }
  queue.log->note("experts mxfp4", {weights.count, weights.width, weights.inner}, args.in.rows,
                  "hopper stream");
  Scratch scratch = queue.scratch;
  const Params params{args, scratch.take<Bf16>(int64_t{choices} * weights.inner),
                      scratch.take<Bf16>(int64_t{choices} * kWidth), reinterpret_cast<Progress*>(progress),
                      choices <= 128 ? 3 : 6};
  queue.launch(streamed_experts_kernel,
               {dim3(queue.multiprocessors), kThreads, sizeof(Shared) - Table::unused_bytes(choices)},
               params);
  return ChoiceOutputs{args.choices, args.top_k, nullptr, params.outputs, kWidth};
}

}  // namespace causeway::gpu::hopper
