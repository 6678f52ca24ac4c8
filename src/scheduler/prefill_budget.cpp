#include "scheduler/prefill_budget.h"

#include <algorithm>

#include "base/numbers.h"

namespace causeway {
namespace {

// Chunks that are cut for time are multiples of this, which suits the kernels' tiles.
constexpr int32_t kChunkStep = 32;

}  // namespace

int32_t PrefillBudget::fit(int32_t position, int32_t wanted, double share, bool must_advance) const {
  wanted = std::min(wanted, static_cast<int32_t>(tokens_ * share) - spent_tokens_);
  if (wanted <= 0) return 0;

  // What a step of one token costs is paid in any case.
  const double ms = ms_ * share + costs_.prefill.at(1) - spent_attention_ms_;
  const auto fits = [&](int32_t tokens) {
    return costs_.prefill.at(spent_tokens_ + tokens) + attention_ms(position, tokens) <= ms;
  };
  if (fits(wanted)) return wanted;
  int32_t steps = must_advance ? 1 : 0;
  for (int32_t too_many = ceil_div(wanted, kChunkStep); steps + 1 < too_many;) {
    const int32_t middle = (steps + too_many) / 2;
    (fits(middle * kChunkStep) ? steps : too_many) = middle;
  }
  return std::min(wanted, steps * kChunkStep);
}

void PrefillBudget::spend(int32_t position, int32_t tokens) {
  spent_tokens_ += tokens;
  spent_attention_ms_ += attention_ms(position, tokens);
}

// The curve already has the attention of a row's tokens to each other.
double PrefillBudget::attention_ms(int32_t position, int32_t tokens) const {
  return costs_.token_pair_ms * position * tokens;
}

}  // namespace causeway
