// Changes to the JSON within any text that mostly leave it JSON. Each gives nothing where it finds none.
#pragma once

#include <functional>
#include <optional>
#include <random>
#include <string>
#include <string_view>

namespace causeway::fuzz {

// Puts a value or a member of `donor` into `host`.
std::optional<std::string> graft_json(std::string_view host, std::string_view donor, std::mt19937& random);

// Removes, copies or replaces a value. `mutate_bytes` changes the inside of a string or a number.
std::optional<std::string> mutate_json(std::string_view text, std::mt19937& random,
                                       const std::function<std::string(std::string_view)>& mutate_bytes);

}  // namespace causeway::fuzz
