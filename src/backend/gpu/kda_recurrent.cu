// KDA for single and verify rows: the decay's projection, convolution, gates, delta rule and output norm in
// one kernel. And kda_commit, which repeats its update from the log.
// Layout:   a block for each row and head. Eight threads own a row of the state, which is loaded once, while
//           the kernel before this one still runs, and stored once or not at all.
// Floor:    memory: 128 KiB for each single row and head, and half of that for a verify row.
// Numerics: float32 throughout; a row's bits depend on no other row.
#include "backend/gpu/kda.cuh"
#include "backend/gpu/kernels.h"
#include "backend/gpu/reduce.cuh"

namespace causeway::gpu {
namespace {

constexpr int kDecayPart = kKdaParts;
constexpr int kAllParts = kKdaParts + 1;
constexpr int kThreads = kAllParts * kKdaDim;  // a thread for each channel of q, k, v and the decay
constexpr int kRowThreads = 8;
constexpr int kRowsAtOnce = kThreads / kRowThreads;
constexpr int kRowsPerThread = kKdaDim / kRowsAtOnce;
constexpr int kQuads = kKdaDim / 4 / kRowThreads;
constexpr int kPartWarps = kKdaDim / kLanes;

using Log = ops::KdaHeadLog<Bf16>;

// A thread's share of one head's matrix. The two halves of its update round alike wherever they are called.
// Neighbouring lanes have neighbouring keys, which suits device memory, or with kSharesKeys the same keys of
// other rows, which halves the cost of reading a token's vectors from shared memory.
template <bool kSharesKeys>
struct StateShare {
  static constexpr int kWarpRows = kLanes / kRowThreads;
  static constexpr int kKeyLanes = kSharesKeys ? kWarpRows : 1;  // between the threads of a row

  float4 quads[kRowsPerThread][kQuads];

  __device__ static int row_thread() { return lane_id() / kKeyLanes % kRowThreads; }
  __device__ static int value_at(int r) {
    return r * kRowsAtOnce +
           (kSharesKeys ? warp_id() * kWarpRows + lane_id() % kWarpRows : thread_id() / kRowThreads);
  }

  // This thread's q-th four keys.
  template <typename Float>
  __device__ static auto& quad_of(Float* keys, int q) {
    using Quad = std::conditional_t<std::is_const_v<Float>, const float4, float4>;
    return reinterpret_cast<Quad*>(keys)[q * kRowThreads + row_thread()];
  }

  template <typename Visit>
  __device__ void for_each(Visit visit) {
#pragma unroll
    for (int q = 0; q < kQuads; ++q) {
#pragma unroll
      for (int r = 0; r < kRowsPerThread; ++r) visit(r, q, quads[r][q]);
    }
  }

  __device__ void load(const ops::KdaHeadState& state, bool fresh) {
    for_each([&](int r, int q, float4& quad) {
      quad = fresh ? make_float4(0, 0, 0, 0) : quad_of(state.matrix[value_at(r)], q);
    });
  }

  __device__ void store(ops::KdaHeadState& state) {
    for_each([&](int r, int q, float4& quad) { quad_of(state.matrix[value_at(r)], q) = quad; });
  }

  __device__ void decay(const float* decays) {
    for_each([&](int, int q, float4& quad) { quad = multiply4(quad, quad_of(decays, q)); });
  }

  __device__ void write(const float* key, const float (&deltas)[kRowsPerThread]) {
    for_each([&](int r, int q, float4& quad) {
      const float4 k = quad_of(key, q);
      quad = make_float4(fmaf(k.x, deltas[r], quad.x), fmaf(k.y, deltas[r], quad.y),
                         fmaf(k.z, deltas[r], quad.z), fmaf(k.w, deltas[r], quad.w));
    });
  }

  // The product of each of this thread's rows with a vector.
  __device__ void read(const float* vector, float (&results)[kRowsPerThread]) {
    for (float& result : results) result = 0;
    for_each(
        [&](int r, int q, float4& quad) { results[r] = add_dot4(results[r], quad, quad_of(vector, q)); });
#pragma unroll
    for (int mask = kRowThreads / 2; mask > 0; mask /= 2) {
      for (float& result : results) result += shuffle_xor(result, mask * kKeyLanes);
    }
  }
};

// Each warp forms one strip of the head's decay logits. There are no registers to spare, so each thread's
// weights wait in shared memory.
class DecayProjection {
  static constexpr int kSteps = kKdaDim / kTileDepth;
  static_assert(kThreads / kLanes * kStripRows == kKdaDim && ops::kVerifyTokens <= kStripRows);

 public:
  using Weights = Strip[kSteps][kThreads];

  __device__ static void fetch(const ops::KdaArgs& args, int head) {
    const Bf16* row = reinterpret_cast<const Bf16*>(args.decay_up.data) +
                      (head * kKdaDim + warp_id() * kStripRows + strip_row()) * kKdaDim +
                      strip_part() * kVector;
#pragma unroll
    for (int step = 0; step < kSteps; ++step)
      copy_to_shared(reinterpret_cast<Bf16*>(&own(step)), row + step * kTileDepth, true);
  }

  template <typename Store>
  __device__ static void apply(const Matrix& input, int first_token, int tokens, Store store) {
    constexpr int kStride = kKdaDim + kTileDepth;  // keeps load_strip's rows in different banks
    constexpr int kRowRuns = kKdaDim / kVector;
    __shared__ __align__(16) Bf16 inputs[kStripRows * kStride];
    if (const int t = thread_id() / kRowRuns; t < kStripRows) {
      const int col = thread_id() % kRowRuns * kVector;
      copy_to_shared(inputs + t * kStride + col, input.row<Bf16>(first_token + min(t, tokens - 1)) + col,
                     true);
    }
    await_copies();
    __syncthreads();
    Sums sums[1][1] = {};
#pragma unroll
    for (int step = 0; step < kSteps; ++step)
      multiply_add(sums[0][0], Tile{{load_strip(inputs + step * kTileDepth, kStride)}}, own(step));
    for_each_sum(sums, [&](int token, int col, float sum) {
      if (token < tokens) store(token, warp_id() * kStripRows + col, to_float(narrow(sum)));
    });
  }

 private:
  __device__ static Strip& own(int step) { return dynamic_shared<Weights>()[step][thread_id()]; }
};

struct Params {
  ops::KdaArgs args;
  bool is_settled;  // the state
  int ahead;        // each block asks for the state of the one so many after it
};

// A block's state then comes from the cache, and memory stays busy while blocks compute, end and begin.
__device__ void prefetch_state(const Params& params, const ops::Row* rows) {
  const auto block = static_cast<int>(blockIdx.y * gridDim.x + blockIdx.x) + params.ahead;
  const int head = block / static_cast<int>(gridDim.x);
  if (thread_id() != kThreads - 1 || head >= params.args.heads) return;
  const SlotId slot = rows[block % gridDim.x].slot;
  if (slot != SlotId::kNone) prefetch_span(params.args.state.head(slot, head), sizeof(ops::KdaHeadState));
}

// How many a launch has. A few have registers to spare. In one wave they fetch their state before they wait,
// and can form the decay. In more, each fetches all that it needs at once.
enum class Crowd : uint8_t { kFew, kOneWave, kWaves };

// Single rows if kTokens is 1, and otherwise verify rows.
template <int kTokens, Crowd kCrowd>
__global__ void __launch_bounds__(kThreads, kCrowd == Crowd::kFew && kTokens > 1 ? 1 : 2)
    recurrent_kernel(const Params params) {
  const ops::KdaArgs& args = params.args;
  __shared__ __align__(16) float inputs[kTokens][kKdaParts + 1][kKdaDim];
  __shared__ float warp_squares[kTokens][kThreads / kLanes];
  __shared__ float outputs[kTokens][kKdaDim];
  __shared__ float gates[kTokens][kKdaDim];  // times the norm's gain
  __shared__ float betas[kTokens];
  constexpr bool kLogs = kTokens > 1;
  constexpr bool kIsEarly = kCrowd != Crowd::kWaves;
  const int head = static_cast<int>(blockIdx.y);
  const int part = thread_id() / kKdaDim;
  const int channel = thread_id() % kKdaDim;
  const int head_channel = head * kKdaDim + channel;
  const int column = kda_column(args, part, head, channel);
  // The decay's threads keep their rate, bias and gain where the others keep taps.
  const float4 constants =
      part < kKdaParts
          ? kda_taps(args, column)
          : make_float4(args.decay_rate[head], args.decay_bias[head_channel], args.out_gain[channel], 0);
  const ops::Row* rows = args.batch.rows + (kLogs ? args.batch.num_single_rows : 0);
  const ops::Row row = rows[blockIdx.x];
  if (!kIsEarly || !params.is_settled || row.is_padding()) await_inputs();
  admit_next_kernel();
  if (row.is_padding()) return;

  // Every load is in flight at once: tokens past the row's end repeat its last, and are not logged.
  const int first_token = kLogs ? row.first_token : static_cast<int>(blockIdx.x);
  const int tokens = kLogs ? row.num_tokens : 1;
  const auto token_at = [&](int t) { return first_token + min(t, tokens - 1); };
  Bf16 raw[kTokens];
  Bf16 beta_logit;
  constexpr int kLogitRuns = ceil_div(kTokens, kAllParts);
  Bf16 decay_logits[kLogitRuns];
  const auto load_inputs = [&] {
    const Bf16* own =
        part < kKdaParts ? args.qkv.row<Bf16>(0) + column : args.gate.row<Bf16>(0) + head_channel;
    const int64_t stride = part < kKdaParts ? args.qkv.stride : args.gate.stride;
#pragma unroll
    for (int t = 0; t < kTokens; ++t) raw[t] = own[token_at(t) * stride];
    beta_logit = args.beta_logits.row<Bf16>(token_at(thread_id()))[head];
#pragma unroll
    for (int i = 0; i < kLogitRuns && !kIsEarly; ++i)
      decay_logits[i] = args.decay_logits.row<Bf16>(token_at(i * kAllParts + part))[head_channel];
  };
  if (!kIsEarly) load_inputs();
  ops::KdaHeadState& state = *args.state.head(row.slot, head);
  Log* log = kLogs ? args.state.log<Bf16>(row.slot, head) : nullptr;
  if (kIsEarly) DecayProjection::fetch(args, head);
  const bool fresh = row.position == 0;
  StateShare<kLogs> matrix;
  matrix.load(state, fresh);
  Convolution convolution{constants, {}};
  if (part < kKdaParts && !fresh) {
#pragma unroll
    for (int i = 0; i < kKdaHistory; ++i) convolution.history[i] = state.history[part][i][channel];
  }
  if constexpr (kIsEarly) {
    await_inputs();
    load_inputs();
    DecayProjection::apply(args.decay_input, first_token, tokens,
                           [&](int t, int col, float logit) { inputs[t][kDecayPart][col] = logit; });
  } else {
    prefetch_state(params, rows);
#pragma unroll
    for (int i = 0; i < kLogitRuns && kLogs; ++i)
      inputs[i * kAllParts + part][kDecayPart][channel] = to_float(decay_logits[i]);
  }
  if (kIsEarly || kLogs) __syncthreads();
  if (thread_id() < kTokens) betas[thread_id()] = sigmoid(to_float(beta_logit));

  float prepared[kTokens];
  if (part < kKdaParts) {
#pragma unroll
    for (int t = 0; t < kTokens; ++t) {
      prepared[t] = convolution.advance(to_float(raw[t]));
      if (kLogs && t < tokens) log->inputs[t][part][channel] = raw[t];
    }
#pragma unroll
    for (int i = 0; !kLogs && i < kKdaHistory; ++i) state.history[part][i][channel] = convolution.history[i];
  } else {
#pragma unroll
    for (int t = 0; t < kTokens; ++t) {
      gates[t][channel] = constants.z * sigmoid(to_float(raw[t]));
      const float logit =
          kIsEarly || kLogs ? inputs[min(t, tokens - 1)][kDecayPart][channel] : to_float(decay_logits[0]);
      prepared[t] = __expf(kda_log_decay(args, constants.x, logit + constants.y));
      if (kLogs && t < tokens) log->decay[t][channel] = prepared[t];
    }
  }
  const bool is_normalised = part == kQueryPart || part == kKeyPart;
  if (is_normalised) {
#pragma unroll
    for (int t = 0; t < kTokens; ++t) {
      const float squares = group_reduce<kLanes>(prepared[t] * prepared[t]);
      if (lane_id() == 0) warp_squares[t][warp_id()] = squares;
    }
  }
  __syncthreads();
#pragma unroll
  for (int t = 0; t < kTokens; ++t) {
    if (is_normalised) {
      float squares = ops::kKdaL2Epsilon;
#pragma unroll
      for (int i = 0; i < kPartWarps; ++i) squares += warp_squares[t][part * kPartWarps + i];
      prepared[t] *= rsqrtf(squares) * (part == kQueryPart ? kKdaQueryScale : 1);
    }
    inputs[t][part][channel] = prepared[t];
    if (kLogs && t < tokens && part == kKeyPart) log->key[t][channel] = prepared[t];
  }
  __syncthreads();

#pragma unroll 1
  for (int t = 0; t < tokens; ++t) {
    float deltas[kRowsPerThread];
    float results[kRowsPerThread];
    matrix.decay(inputs[t][kDecayPart]);
    matrix.read(inputs[t][kKeyPart], deltas);
#pragma unroll
    for (int r = 0; r < kRowsPerThread; ++r) {
      deltas[r] = betas[t] * (inputs[t][kValuePart][matrix.value_at(r)] - deltas[r]);
    }
    if (!kLogs) __syncthreads();  // the key is then read again, since there are no registers to keep it in
    matrix.write(inputs[t][kKeyPart], deltas);
    matrix.read(inputs[t][kQueryPart], results);
    if (!kLogs) matrix.store(state);
#pragma unroll
    for (int r = 0; r < kRowsPerThread; ++r) {
      if (matrix.row_thread() != 0) break;
      outputs[t][matrix.value_at(r)] = results[r];
      if (kLogs) log->delta[t][matrix.value_at(r)] = deltas[r];
    }
  }
  __syncthreads();

  for (int t = part; t < tokens; t += kKdaParts + 1) {
    float squares = 0;
#pragma unroll
    for (int i = 0; i < kKdaDim; i += kLanes)
      squares += outputs[t][i + lane_id()] * outputs[t][i + lane_id()];
    const float scale = inverse_rms(group_reduce<kLanes>(squares), kKdaDim, args.epsilon);
    args.out.row<Bf16>(first_token + t)[head_channel] =
        narrow(outputs[t][channel] * scale * gates[t][channel]);
  }
}

__global__ void __launch_bounds__(kThreads, 2) commit_kernel(const ops::KdaCommitArgs args) {
  __shared__ __align__(16) float terms[3][ops::kVerifyTokens][kKdaDim];  // decay, key and delta
  await_inputs();
  const ops::Verdict verdict = args.verdicts[blockIdx.y];
  if (verdict.slot == SlotId::kNone || verdict.emitted == 0) return;
  const int head = static_cast<int>(blockIdx.x);
  ops::KdaHeadState& state = *args.state.head(verdict.slot, head);
  const Log& log = *args.state.log<Bf16>(verdict.slot, head);
  StateShare<false> matrix;
  matrix.load(state, false);

  const int part = thread_id() / kKdaDim;
  const int channel = thread_id() % kKdaDim;
  if (part < kKdaParts) {
    const auto* from = part == 0 ? log.decay : (part == 1 ? log.key : log.delta);
#pragma unroll
    for (int t = 0; t < ops::kVerifyTokens; ++t) {
      if (t < verdict.emitted) terms[part][t][channel] = from[t][channel];
    }
    float history[kKdaHistory];
#pragma unroll
    for (int i = 0; i < kKdaHistory; ++i) {
      const int t = verdict.emitted - kKdaHistory + i;
      history[i] =
          t < 0 ? state.history[part][kKdaHistory + t][channel] : to_float(log.inputs[t][part][channel]);
    }
#pragma unroll
    for (int i = 0; i < kKdaHistory; ++i) state.history[part][i][channel] = history[i];
  }
  __syncthreads();
#pragma unroll 1
  for (int t = 0; t < verdict.emitted; ++t) {
    float deltas[kRowsPerThread];
#pragma unroll
    for (int r = 0; r < kRowsPerThread; ++r) deltas[r] = terms[2][t][matrix.value_at(r)];
    matrix.decay(terms[0][t]);
    matrix.write(terms[1][t], deltas);
  }
  matrix.store(state);
}

template <int kTokens>
void launch_rows(const Queue& queue, const ops::KdaArgs& args, int rows, int tokens, const char* kernel) {
  if (rows == 0) return;
  queue.log->note("kda", {args.heads}, tokens, kernel);
  const bool is_few = rows * args.heads <= queue.multiprocessors;
  queue.launch(
      args.decay_input.empty() ? recurrent_kernel<kTokens, Crowd::kWaves>
      : is_few                 ? recurrent_kernel<kTokens, Crowd::kFew>
                               : recurrent_kernel<kTokens, Crowd::kOneWave>,
      {dim3(rows, args.heads), kThreads, args.decay_input.empty() ? 0 : sizeof(DecayProjection::Weights)},
      Params{args, args.state.first_head >= queue.first_settled_head, queue.multiprocessors});
}

}  // namespace

void kda_recurrent(const Queue& queue, const ops::KdaArgs& args) {
  const ops::Batch& batch = args.batch;
  launch_rows<1>(queue, args, batch.num_single_rows, batch.num_single_rows, "recurrent");
  launch_rows<ops::kVerifyTokens>(queue, args, batch.num_verify_rows, batch.num_verify_tokens,
                                  "recurrent, logged");
}

bool kda_projects_decay(const Queue& queue, const ops::KdaArgs& args) {
  // Each block reads its head's weights, which pays only while the blocks are few.
  const ops::Batch& batch = args.batch;
  return batch.first_long_row() == batch.num_rows && batch.num_rows * args.heads <= 2 * queue.multiprocessors;
}

void kda(const Queue& queue, const ops::KdaArgs& args) {
  kda_recurrent(queue, args);
  if (args.batch.num_rows > args.batch.first_long_row()) kda_chunked(queue, args);
  queue.first_settled_head = args.state.first_head + args.heads;
}

void kda_commit(const Queue& queue, const ops::KdaCommitArgs& args) {
  queue.log->note("kda_commit", {args.heads}, args.count, "replay");
  queue.launch(commit_kernel, {dim3(args.heads, args.count), kThreads}, args);
  queue.settle();
}

}  // namespace causeway::gpu
