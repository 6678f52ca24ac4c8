#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>
#include <type_traits>

#include "base/error.h"

namespace causeway::fuzz {

// An input is a digit for each of its target's choices, and then text, so that people can read and write one.
class Input {
 public:
  explicit Input(std::string_view bytes) : rest_(bytes) {}

  // Below `count`, whatever the byte.
  size_t choose(size_t count) {
    if (rest_.empty()) return 0;
    const auto digit = static_cast<uint8_t>(rest_.front() - '0');
    rest_.remove_prefix(1);
    return digit % count;
  }

  // The text up to the next form feed.
  std::string_view part() {
    const std::string_view text = rest_.substr(0, rest_.find('\f'));
    rest_.remove_prefix(std::min(text.size() + 1, rest_.size()));
    return text;
  }

  std::string_view rest() const { return rest_; }

 private:
  std::string_view rest_;
};

// Nothing if `read` refuses its input. Any other exception is a fault, and passes through.
template <typename Read>
std::optional<std::invoke_result_t<Read>> unless_refused(Read read) {
  try {
    return read();
  } catch (const Error&) {
    return std::nullopt;
  }
}

}  // namespace causeway::fuzz
