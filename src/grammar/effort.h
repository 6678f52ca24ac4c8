#pragma once

#include <cstdint>

#include "base/error.h"

namespace causeway::grammar {

// Part of a schema that cannot be enforced. Whoever knows the keyword turns it into a RequestError.
class Unenforceable : public Error {
 public:
  using Error::Error;
};

// Bounds the time and memory of one request's schemas by counting steps, so that the limit is the same on
// every machine. A step is about a microsecond, or a hundred bytes.
class Effort {
 public:
  static constexpr int64_t kMaxSteps = 2'000'000;

  void spend(int64_t steps) {
    spent_ += steps;
    if (is_exhausted()) throw Unenforceable("it is too large or has too many combinations");
  }

  int64_t spent() const { return spent_; }
  bool is_exhausted() const { return spent_ > kMaxSteps; }

 private:
  int64_t spent_ = 0;
};

}  // namespace causeway::grammar
