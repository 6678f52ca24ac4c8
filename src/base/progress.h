// Progress on standard error: a bar that is redrawn on a terminal, and a log line now and then elsewhere.
#pragma once

#include <chrono>
#include <string>
#include <string_view>

namespace causeway {

class Progress {
 public:
  explicit Progress(std::string label);
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  ~Progress();

  // Whether `update` would show anything, for callers whose detail costs something to write.
  bool is_due() const;
  // `done` is from 0 to 1.
  void update(double done, std::string_view detail = {});
  // Leaves a last bar on a terminal, which would otherwise be erased.
  void leave(double done, std::string_view detail);

 private:
  void draw(double done, std::string_view detail);

  std::string label_;
  bool on_terminal_;
  bool has_drawn_ = false;
  std::chrono::steady_clock::time_point last_shown_ = std::chrono::steady_clock::now();
};

}  // namespace causeway
