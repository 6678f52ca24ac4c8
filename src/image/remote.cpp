#include "image/remote.h"

#include <fmt/format.h>
#include <strings.h>

#include <algorithm>
#include <new>

#include "base/error.h"
#include "checkpoint/curl_setup.h"

namespace causeway::image {
namespace {

bool is_in_domain(const std::string& host, const std::string& domain) {
  if (!domain.starts_with("*.")) return strcasecmp(host.c_str(), domain.c_str()) == 0;
  const size_t suffix = domain.size() - 1;
  return host.size() > suffix && strcasecmp(host.c_str() + host.size() - suffix, domain.c_str() + 1) == 0;
}

// The transfer is given this parsed URL, so the host that was checked is the one that is reached.
CurlUrl checked_url(const std::string& text, const std::vector<std::string>& allowed_domains) {
  CurlUrl url = new_curl_url();
  const bool parses = curl_url_set(url.get(), CURLUPART_URL, text.c_str(), 0) == CURLUE_OK;
  const std::string scheme = parses ? part_of(url, CURLUPART_SCHEME) : "";
  if (scheme != "http" && scheme != "https") {
    throw RequestError("the image's URL must be a data URL, or a valid http or https one");
  }
  const std::string host = part_of(url, CURLUPART_HOST);
  if (std::ranges::none_of(allowed_domains, [&](const auto& domain) { return is_in_domain(host, domain); })) {
    throw RequestError(
        fmt::format("this server may not fetch images from {}: send a data URL, or have the domain added to "
                    "--allowed-media-domains",
                    host));
  }
  return url;
}

struct Answer {
  int64_t max_bytes = 0;
  long status = 0;
  std::string body;
  std::string redirect;
};

size_t on_body(char* data, size_t /*one*/, size_t size, void* context) {
  Answer& answer = *static_cast<Answer*>(context);
  if (static_cast<int64_t>(answer.body.size() + size) > answer.max_bytes) return CURL_WRITEFUNC_ERROR;
  try {
    answer.body.append(data, size);
  } catch (const std::bad_alloc&) {
    return CURL_WRITEFUNC_ERROR;
  }
  return size;
}

Answer get(const CurlUrl& url, int64_t max_bytes, std::chrono::milliseconds time) {
  const CurlHandle transfer = new_curl_handle();
  CURL* handle = transfer.get();
  Answer answer{.max_bytes = max_bytes};
  curl_easy_setopt(handle, CURLOPT_CURLU, url.get());
  set_common_options(handle);
  curl_easy_setopt(handle, CURLOPT_TIMEOUT_MS, std::max<long>(1, time.count()));
  curl_easy_setopt(handle, CURLOPT_MAXFILESIZE_LARGE, curl_off_t{max_bytes});
  curl_easy_setopt(handle, CURLOPT_WRITEFUNCTION, on_body);
  curl_easy_setopt(handle, CURLOPT_WRITEDATA, &answer);

  const CURLcode code = curl_easy_perform(handle);
  if (code == CURLE_FILESIZE_EXCEEDED || code == CURLE_WRITE_ERROR) {
    throw RequestError(fmt::format("the remote image is too large: the most is {} bytes", max_bytes));
  }
  if (code != CURLE_OK) {
    throw RequestError(fmt::format("cannot fetch the image from {}: {}", part_of(url, CURLUPART_HOST),
                                   curl_easy_strerror(code)));
  }
  char* redirect = nullptr;
  curl_easy_getinfo(handle, CURLINFO_RESPONSE_CODE, &answer.status);
  curl_easy_getinfo(handle, CURLINFO_REDIRECT_URL, &redirect);
  if (redirect != nullptr && answer.status / 100 == 3) answer.redirect = redirect;
  return answer;
}

}  // namespace

std::string download(std::string_view url, const std::vector<std::string>& allowed_domains,
                     const DownloadLimits& limits) {
  using Clock = std::chrono::steady_clock;
  const Clock::time_point deadline = Clock::now() + limits.time;
  std::string next(url);
  for (int32_t redirects = 0; redirects <= limits.redirects; ++redirects) {
    const CurlUrl checked = checked_url(next, allowed_domains);
    Answer answer = get(checked, limits.bytes,
                        std::chrono::duration_cast<std::chrono::milliseconds>(deadline - Clock::now()));
    if (answer.status == 200) return std::move(answer.body);
    if (answer.redirect.empty()) {
      throw RequestError(fmt::format("cannot fetch the image from {}: HTTP {}",
                                     part_of(checked, CURLUPART_HOST), answer.status));
    }
    next = std::move(answer.redirect);
  }
  throw RequestError(fmt::format("the image's URL redirects more than {} times", limits.redirects));
}

}  // namespace causeway::image
