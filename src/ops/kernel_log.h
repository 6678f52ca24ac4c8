#pragma once

#include <cstdint>
#include <initializer_list>
#include <map>
#include <string>
#include <vector>

namespace causeway::ops {

// Collects the kernel that a back end chose for each op and shape, so that start-up can report them.
class KernelLog {
 public:
  void start();

  // Cheap unless started. `shape` holds the sizes that do not change from step to step.
  void note(const char* op, std::initializer_list<int64_t> shape, int64_t tokens, const char* kernel);

  // Lines such as "linear 7168x1536: stream (1-16 tokens), cublaslt (24-8192 tokens)".
  std::vector<std::string> stop();

  // Of kernels and calls to a vendor's library, whether or not the log has started.
  void count_launch() { ++launches_; }
  int64_t launches() const { return launches_; }

 private:
  struct Use {
    std::string kernel;
    int64_t fewest_tokens;
    int64_t most_tokens;
  };

  bool started_ = false;
  int64_t launches_ = 0;
  std::map<std::string, std::vector<Use>> uses_;
};

}  // namespace causeway::ops
