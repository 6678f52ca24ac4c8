#pragma once

#include <sys/resource.h>

#include <algorithm>
#include <cstdint>

namespace causeway {

// Each connection holds a descriptor, and the usual soft limit is 1,024. Returns the limit now in force.
inline int64_t raise_descriptor_limit() {
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  const rlimit raised{limit.rlim_max, limit.rlim_max};
  if (setrlimit(RLIMIT_NOFILE, &raised) == 0) limit = raised;
  return static_cast<int64_t>(std::min<rlim_t>(limit.rlim_cur, INT64_MAX));
}

}  // namespace causeway
