#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <utility>

namespace causeway {

// One holder's part of a Quota, which it gives back when it is destroyed. That may be on any thread, and
// after the quota has gone. Only one thread takes from a quota.
class QuotaShare {
 public:
  QuotaShare(int64_t limit, std::shared_ptr<std::atomic<int64_t>> total)
      : limit_(limit), total_(std::move(total)) {}
  ~QuotaShare() { give_back(held_); }

  QuotaShare(const QuotaShare&) = delete;
  QuotaShare& operator=(const QuotaShare&) = delete;

  // A lone holder is never refused, since trying again could not help it.
  bool grow_to(int64_t amount) {
    if (amount <= held_) return true;
    const int64_t others = *total_ - held_;
    if (others > 0 && amount > limit_ - others) return false;
    *total_ += amount - std::exchange(held_, amount);
    return true;
  }

  void give_back(int64_t amount) {
    *total_ -= amount;
    held_ -= amount;
  }

 private:
  int64_t limit_;
  std::shared_ptr<std::atomic<int64_t>> total_;
  int64_t held_ = 0;
};

// A bound on what all requests hold together.
class Quota {
 public:
  explicit Quota(int64_t limit) : limit_(limit) {}

  int64_t limit() const { return limit_; }
  // It starts empty.
  std::shared_ptr<QuotaShare> share() const { return std::make_shared<QuotaShare>(limit_, total_); }

 private:
  int64_t limit_;
  std::shared_ptr<std::atomic<int64_t>> total_ = std::make_shared<std::atomic<int64_t>>(0);
};

}  // namespace causeway
