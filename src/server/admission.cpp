#include "server/admission.h"

#include <fmt/format.h>

#include "server/errors.h"

namespace causeway {

std::optional<ApiError> Admission::admit(const Place& place, int64_t choices, int64_t tokens) {
  const auto full = [](const Quota& quota, const char* unit) {
    return try_again_later(429, "queue_full",
                           fmt::format("the queue is full: its limit is {} {}", quota.limit(), unit));
  };
  if (!place.choices->grow_to(choices)) {
    ++refusals_.for_requests;
    return full(choices_, "requests");
  }
  if (!place.tokens->grow_to(tokens)) {
    ++refusals_.for_tokens;
    return full(tokens_, "prompt tokens");
  }
  return std::nullopt;
}

}  // namespace causeway
