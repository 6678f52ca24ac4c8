// libFuzzer's entry points, for the target named CAUSEWAY_FUZZ_TARGET. Most of our inputs are JSON, which few
// changes to bytes leave valid, so half of the mutations move whole values instead.
#include <algorithm>
#include <cstdint>
#include <random>
#include <string>
#include <string_view>

#include "base/log.h"
#include "fuzz/json_mutation.h"
#include "fuzz/targets.h"

namespace {

std::string_view view_of(const uint8_t* data, size_t size) {
  return {reinterpret_cast<const char*>(data), size};
}

size_t copy_out(std::string_view text, uint8_t* out, size_t capacity) {
  return text.copy(reinterpret_cast<char*>(out), capacity);
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming): these are libFuzzer's names.
extern "C" {

size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t capacity);

int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  causeway::set_log_level(causeway::LogLevel::kError);
  causeway::fuzz::CAUSEWAY_FUZZ_TARGET(view_of(data, size));
  return 0;
}

size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t capacity, unsigned seed) {
  std::mt19937 random(seed);
  const auto mutate_bytes = [](std::string_view text) {
    constexpr size_t kMostGrowth = 32;
    std::string bytes(text);
    bytes.resize(text.size() + kMostGrowth);
    bytes.resize(LLVMFuzzerMutate(reinterpret_cast<uint8_t*>(bytes.data()), text.size(), bytes.size()));
    return bytes;
  };
  if (random() % 2 == 0) {
    if (const auto mutated = causeway::fuzz::mutate_json(view_of(data, size), random, mutate_bytes)) {
      return copy_out(*mutated, data, capacity);
    }
  }
  return LLVMFuzzerMutate(data, size, capacity);
}

size_t LLVMFuzzerCustomCrossOver(const uint8_t* first, size_t first_size, const uint8_t* second,
                                 size_t second_size, uint8_t* out, size_t capacity, unsigned seed) {
  std::mt19937 random(seed);
  const std::string_view host = view_of(first, first_size);
  const std::string_view donor = view_of(second, second_size);
  if (const auto grafted = causeway::fuzz::graft_json(host, donor, random))
    return copy_out(*grafted, out, capacity);
  return copy_out(std::string(host.substr(0, random() % (host.size() + 1)))
                      .append(donor.substr(random() % (donor.size() + 1))),
                  out, capacity);
}

}  // extern "C"
// NOLINTEND(readability-identifier-naming)
