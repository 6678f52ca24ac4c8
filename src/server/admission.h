#pragma once

#include <cstdint>
#include <memory>
#include <optional>

#include "server/exchange.h"
#include "server/quota.h"

namespace causeway {

// vLLM's two limits on the queue.
struct QueueLimits {
  int64_t requests = 8192;            // choices, from their arrival to their end
  int64_t tokens = int64_t{1} << 29;  // of prompts, until their first token is out
};

// The bounds on work that has been accepted and not yet done. For the I/O thread.
class Admission {
 public:
  // One request's room in the queue. It is given back when the last copy goes, if not before.
  struct Place {
    std::shared_ptr<QuotaShare> choices;
    std::shared_ptr<QuotaShare> tokens;
  };

  struct Refusals {
    int64_t for_requests = 0;
    int64_t for_tokens = 0;
  };

  explicit Admission(QueueLimits limits) : choices_(limits.requests), tokens_(limits.tokens) {}

  Place empty_place() const { return {choices_.share(), tokens_.share()}; }
  // Enlarges the place to these amounts, or gives the 429.
  std::optional<ApiError> admit(const Place& place, int64_t choices, int64_t tokens);

  Refusals refusals() const { return refusals_; }

 private:
  Quota choices_;
  Quota tokens_;
  Refusals refusals_;
};

}  // namespace causeway
