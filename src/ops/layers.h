// Per-token ops. T is the step's token count.
//
// Unless a field says otherwise, a Matrix has the back end's activation type, starts on a 16-byte boundary
// and has a stride that is a multiple of 8. Vectors such as gains are float32, 16-byte aligned, on the
// device. Widths are multiples of 32. An output overlaps no input.
#pragma once

#include <cstdint>

#include "base/matrix.h"
#include "ops/batch.h"
#include "ops/collectives.h"
#include "ops/weights.h"

namespace causeway::ops {

// out[t] = table[id - first_id], or zeros where this rank's slice lacks the id.
struct EmbedArgs {
  Batch batch;
  Weight table;  // [ids on this rank, D]
  TokenId first_id = 0;
  Matrix out;  // [T, D]
};

// Says that an op's input is still this rank's part of a sum, which the op all-reduces first, with the bits
// that all_reduce gives. That saves a kernel. The input is unspecified afterwards.
struct Reduction {
  bool pending = false;
  Group group = Group::kTensor;
  Matrix stand_in;  // as in AllReduceArgs
};

// out = gain * in / sqrt(mean(in^2) + epsilon).
struct RmsNormArgs {
  Matrix in;  // [T, D]
  const float* gain = nullptr;
  float epsilon = 0;
  Matrix out;             // [T, up to D]: the result's columns from first_col on, perhaps none
  Reduction reduction;    // of `in`
  int32_t first_col = 0;  // a multiple of 32
};

constexpr int kMaxBankEntries = 127;

// The way into a sublayer: closes the last one's residual, mixes in the bank, and normalises.
//   running += addend + second_addend                      (rounded once to the activation type)
//   sources  = bank[0 .. bank_size), running
//   mixed    = sum of softmax_i(score . rms(source_i)) * source_i;   just `running` if bank_size is 0
//   out      = gain * rms(mixed)
//   if bank_running: bank[bank_size] = running, then running = 0
struct MixNormArgs {
  Matrix running;         // [T, D], updated
  Matrix addend;          // [T, D], or empty
  Matrix second_addend;   // [T, D], or empty
  Matrix bank;            // [T, entries * D], or empty
  int32_t bank_size = 0;  // at most kMaxBankEntries
  bool bank_running = false;
  const float* score = nullptr;  // [D], the site's norm gain times its projection
  const float* gain = nullptr;   // [D]
  float epsilon = 0;
  Matrix out;           // [T, D]
  Matrix mixed;         // [T, D], written if not empty: what a draft model reads
  Reduction reduction;  // of `addend`
};

// to = from, bit for bit. They have one shape and type, and any width, stride and alignment.
struct CopyArgs {
  Matrix from;
  Matrix to;
};

// in * weight^T with float32 sums. The first out.cols columns go to `out`, the rest to `precise_out`;
// either may be empty. The two widths are any numbers, but `out` may be overwritten up to a multiple of 8.
struct LinearArgs {
  Matrix in;      // [T, K]
  Weight weight;  // [N, K]
  Matrix out;
  Matrix precise_out;  // float32
};

// cap(g, gate_cap) * sigmoid(g) * cap(u, up_cap), where cap(x, c) = c * tanh(x / c), or x if c is 0.
// That is SiTU; with both caps 0 it is silu(g) * u.
struct Activation {
  float gate_cap = 0;
  float up_cap = 0;

  bool operator==(const Activation&) const = default;
};

struct ActivateArgs {
  Matrix gate;  // [T, I]
  Matrix up;    // [T, I]
  Activation activation;
  Matrix out;  // [T, I]
};

constexpr int32_t kNoExpert = -1;
constexpr int kMaxExperts = 2048;
constexpr int kMaxExpertsPerToken = 64;

struct ExpertChoice {
  int32_t expert;  // kNoExpert for padding, with weight 0
  float weight;
};

// With s = sigmoid(logits), chooses the top_k largest of s + bias, best first, lowest index first on ties.
// weight = scale * s, divided by (the chosen s' sum + 1e-20) if `renormalise`.
// NaN logits still give distinct, valid experts.
struct RouteArgs {
  Batch batch;
  Matrix logits;                // [T, E] float32
  const float* bias = nullptr;  // [E]
  int32_t top_k = 0;
  bool renormalise = false;
  float scale = 1;
  ExpertChoice* choices = nullptr;  // [T, top_k], device, written
};

// out[t] = sum over t's choices, in their order, of weight * down * activation(gate * in[t], up * in[t]).
struct ExpertsArgs {
  Matrix in;                              // [T, width]
  const ExpertChoice* choices = nullptr;  // [T, top_k], distinct within a token
  int32_t top_k = 0;
  ExpertWeights weights;
  Activation activation;
  Matrix out;  // [T, width]
};

}  // namespace causeway::ops
