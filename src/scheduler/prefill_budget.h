#pragma once

#include <cstdint>

#include "scheduler/step_costs.h"

namespace causeway {

// What one step has left for prompts: tokens and, while streams are running, time.
class PrefillBudget {
 public:
  // The step has `tokens` left, and prompts may add `ms` to it.
  PrefillBudget(const StepCosts& costs, int32_t tokens, double ms)
      : costs_(costs), tokens_(tokens), ms_(ms) {}

  // How many of `wanted` tokens at `position` fit, if prompts may take this share of the budget. With
  // `must_advance` a few do, however long they take.
  int32_t fit(int32_t position, int32_t wanted, double share, bool must_advance) const;

  void spend(int32_t position, int32_t tokens);

 private:
  double attention_ms(int32_t position, int32_t tokens) const;

  const StepCosts& costs_;
  int32_t tokens_;
  double ms_;
  int32_t spent_tokens_ = 0;
  double spent_attention_ms_ = 0;
};

}  // namespace causeway
