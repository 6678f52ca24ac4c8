#include "backend/cpu/vectors.h"

#include <cmath>
#include <limits>

#include "backend/cpu/simd_targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/vectors.cpp"
#include <hwy/foreach_target.h>

#include "backend/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace causeway::cpu::HWY_NAMESPACE {
namespace {

// One vector of a row.
struct Whole {
  int64_t first;

  HWY_INLINE Floats read(const float* row, float /*padding*/ = 0) const { return load(row + first); }
  HWY_INLINE void write(Floats values, float* row) const { store(values, row + first); }
};

// The end of a row, which fills only part of a vector.
struct Partial {
  int64_t first;
  int64_t count;

  HWY_INLINE Floats read(const float* row, float padding = 0) const {
    return hn::LoadNOr(splat(padding), kFloats, row + first, count);
  }
  HWY_INLINE void write(Floats values, float* row) const { hn::StoreN(values, kFloats, row + first, count); }
};

template <typename Body>
HWY_INLINE void for_each_vector(int64_t size, const Body& body) {
  int64_t first = 0;
  for (; first + kLanes <= size; first += kLanes) body(Whole{first});
  if (first < size) body(Partial{first, size - first});
}

HWY_FLATTEN float dot(const float* a, const float* b, int64_t size) {
  Floats sums[4] = {splat(0), splat(0), splat(0), splat(0)};
  for (; size >= 4 * kLanes; size -= 4 * kLanes) {
    HWY_UNROLL(4)
    for (Floats& sum : sums) {
      sum = hn::MulAdd(load(a), load(b), sum);
      a += kLanes;
      b += kLanes;
    }
  }
  Floats sum = (sums[0] + sums[1]) + (sums[2] + sums[3]);
  for_each_vector(size, [&](auto at) HWY_ATTR { sum = hn::MulAdd(at.read(a), at.read(b), sum); });
  return sum_of(sum);
}

HWY_FLATTEN void add_scaled(float* sum, float factor, const float* addend, int64_t size) {
  for_each_vector(size, [&](auto at) HWY_ATTR {
    at.write(hn::MulAdd(splat(factor), at.read(addend), at.read(sum)), sum);
  });
}

HWY_FLATTEN void rms_norm_part(const float* in, const float* gain, float epsilon, float* out, int64_t size,
                               int64_t first, int64_t count) {
  const Floats scale = splat(1 / std::sqrt(dot(in, in, size) / static_cast<float>(size) + epsilon));
  for_each_vector(
      count, [&](auto at) HWY_ATTR { at.write(at.read(in + first) * scale * at.read(gain + first), out); });
}

void rms_norm(const float* in, const float* gain, float epsilon, float* out, int64_t size) {
  rms_norm_part(in, gain, epsilon, out, size, 0, size);
}

HWY_INLINE Floats capped(Floats x, float cap) { return cap == 0 ? x : splat(cap) * tanh(x * splat(1 / cap)); }

HWY_FLATTEN void activate(const float* gate, const float* up, ops::Activation activation, float* out,
                          int64_t size) {
  for_each_vector(size, [&](auto at) HWY_ATTR {
    const Floats g = at.read(gate);
    at.write(capped(g, activation.gate_cap) * sigmoid(g) * capped(at.read(up), activation.up_cap), out);
  });
}

HWY_FLATTEN void apply_gate(float* values, const float* gate, int64_t size) {
  for_each_vector(size,
                  [&](auto at) HWY_ATTR { at.write(at.read(values) * sigmoid(at.read(gate)), values); });
}

// (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel where u is negative.
HWY_FLATTEN void gelu(float* values, int64_t size) {
  for_each_vector(size, [&](auto at) HWY_ATTR {
    const Floats x = at.read(values);
    at.write(x * sigmoid(splat(1.59576912F) * hn::MulAdd(splat(0.044715F) * x, x * x, x)), values);
  });
}

HWY_FLATTEN void rotate(float* first, float* second, const float* cosines, const float* sines, int64_t size) {
  for_each_vector(size, [&](auto at) HWY_ATTR {
    const Floats x = at.read(first);
    const Floats y = at.read(second);
    at.write(hn::NegMulAdd(y, at.read(sines), x * at.read(cosines)), first);
    at.write(hn::MulAdd(x, at.read(sines), y * at.read(cosines)), second);
  });
}

HWY_FLATTEN float finite_max(const float* values, int64_t size) {
  constexpr float kLowest = std::numeric_limits<float>::lowest();
  Floats top = splat(kLowest);
  auto finite = hn::FirstN(kFloats, kLanes);
  for_each_vector(size, [&](auto at) HWY_ATTR {
    const Floats x = at.read(values, kLowest);
    top = hn::Max(top, x);
    finite = hn::And(finite, hn::IsFinite(x));
  });
  return hn::AllTrue(kFloats, finite) ? hn::ReduceMax(kFloats, top) : std::numeric_limits<float>::quiet_NaN();
}

// The sum is compensated, or a likely token would swallow the thousands of unlikely ones in its lane.
HWY_FLATTEN float exponentials(const float* in, float top, float temperature, float* out, int64_t size) {
  Floats sum = splat(0);
  Floats lost = splat(0);
  for_each_vector(size, [&](auto at) HWY_ATTR {
    const Floats x = at.read(in, -std::numeric_limits<float>::infinity());
    const Floats term = exp((x - splat(top)) / splat(temperature));
    at.write(term, out);
    const Floats next = sum + term;
    lost += hn::Min(sum, term) - (next - hn::Max(sum, term));
    sum = next;
  });
  return sum_of(sum + lost);
}

int64_t find_at_least(const float* values, float bound, int64_t from, int64_t size) {
  for (; from + kLanes <= size; from += kLanes) {
    const intptr_t lane = hn::FindFirstTrue(kFloats, load(values + from) >= splat(bound));
    if (lane >= 0) return from + lane;
  }
  for (; from < size; ++from) {
    if (values[from] >= bound) break;
  }
  return from;
}

HWY_FLATTEN int64_t list_at_least(const float* values, float bound, int32_t* out, int64_t size) {
  const hn::RebindToSigned<FloatTag> tag;
  int64_t count = 0;
  for_each_vector(size, [&](auto at) HWY_ATTR {
    const auto listed = at.read(values, std::numeric_limits<float>::quiet_NaN()) >= splat(bound);
    if (hn::AllFalse(kFloats, listed)) return;
    count += hn::CompressBlendedStore(hn::Iota(tag, at.first), hn::RebindMask(tag, listed), tag, out + count);
  });
  return count;
}

const VectorKernels* vectors() {
  static const VectorKernels kernels = {.target = hwy::TargetName(HWY_TARGET),
                                        .dot = dot,
                                        .add_scaled = add_scaled,
                                        .rms_norm = rms_norm,
                                        .rms_norm_part = rms_norm_part,
                                        .activate = activate,
                                        .apply_gate = apply_gate,
                                        .gelu = gelu,
                                        .rotate = rotate,
                                        .finite_max = finite_max,
                                        .exponentials = exponentials,
                                        .find_at_least = find_at_least,
                                        .list_at_least = list_at_least};
  return &kernels;
}

}  // namespace
}  // namespace causeway::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace causeway::cpu {

HWY_EXPORT(vectors);
const VectorKernels& vectors() { return *HWY_DYNAMIC_DISPATCH(vectors)(); }

}  // namespace causeway::cpu
#endif
