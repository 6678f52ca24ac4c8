#pragma once

#include <chrono>
#include <condition_variable>
#include <cstddef>
#include <deque>
#include <functional>
#include <list>
#include <mutex>
#include <thread>
#include <vector>

namespace causeway {

// Threads for the work that comes before and after a request's time in the engine. Quick tasks run `width` at
// a time, in order, so that a burst does not crowd out the engine's thread. A task that turns out slow, such
// as a hard schema or a stalled download, stops counting, so that the rest do not wait for it.
class Workers {
 public:
  explicit Workers(size_t width) : width_(width) {}
  ~Workers() { stop(); }

  Workers(const Workers&) = delete;
  Workers& operator=(const Workers&) = delete;

  // `task` must not throw.
  void run(std::function<void()> task);

  // Waits for the tasks that have begun. No other will.
  void stop();

 private:
  using Clock = std::chrono::steady_clock;

  static constexpr std::chrono::milliseconds kSlowAfter{50};
  static constexpr size_t kMaxThreads = 64;

  void work();
  // Returns false once stopped.
  bool await_turn(std::unique_lock<std::mutex>& lock);

  size_t width_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::function<void()>> queue_;
  std::list<Clock::time_point> running_;  // when each began, the latest first
  std::vector<std::thread> threads_;
  bool stopped_ = false;
};

}  // namespace causeway
