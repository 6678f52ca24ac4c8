// Vectorised loops over one row of `size` floats, which may be any number. An output may be an input.
#pragma once

#include <cstdint>

#include "base/numbers.h"
#include "ops/layers.h"

namespace causeway::cpu {

struct VectorKernels {
  const char* target;  // the instruction set

  float (*dot)(const float* a, const float* b, int64_t size);

  // sum += factor * addend.
  void (*add_scaled)(float* sum, float factor, const float* addend, int64_t size);

  // out = gain * in / sqrt(mean(in^2) + epsilon).
  void (*rms_norm)(const float* in, const float* gain, float epsilon, float* out, int64_t size);
  // The same, where `out` takes only `count` results from `first` on.
  void (*rms_norm_part)(const float* in, const float* gain, float epsilon, float* out, int64_t size,
                        int64_t first, int64_t count);

  void (*activate)(const float* gate, const float* up, ops::Activation activation, float* out, int64_t size);

  // values *= sigmoid(gate).
  void (*apply_gate)(float* values, const float* gate, int64_t size);

  // The tanh form, in place.
  void (*gelu)(float* values, int64_t size);

  // Turns each pair (first[i], second[i]) by an angle.
  void (*rotate)(float* first, float* second, const float* cosines, const float* sines, int64_t size);

  // The largest value, or NaN if any is NaN or infinite.
  float (*finite_max)(const float* values, int64_t size);

  // out = exp((in - top) / temperature), where no input is above `top`. Returns their sum.
  float (*exponentials)(const float* in, float top, float temperature, float* out, int64_t size);

  // The first index in [from, size) whose value is at least `bound`, or `size`.
  int64_t (*find_at_least)(const float* values, float bound, int64_t from, int64_t size);

  // Lists every index whose value is at least `bound`, ascending, in out[size]. Returns their number.
  int64_t (*list_at_least)(const float* values, float bound, int32_t* out, int64_t size);
};

// For the best instruction set that this machine has.
const VectorKernels& vectors();

}  // namespace causeway::cpu
