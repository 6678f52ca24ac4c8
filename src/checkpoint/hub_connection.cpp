#include "checkpoint/hub_connection.h"

#include <algorithm>
#include <cctype>
#include <exception>
#include <thread>

#include "base/log.h"
#include "checkpoint/curl_setup.h"

namespace causeway {
namespace {

struct Transfer {
  CURL* handle;
  const HubRequest& request;
  int64_t received = 0;
  std::exception_ptr failure;  // exceptions must not cross libcurl's frames
};

long status_of(CURL* handle) {
  long status = 0;
  curl_easy_getinfo(handle, CURLINFO_RESPONSE_CODE, &status);
  return status;
}

bool is_success(long status) { return status == 200 || status == 206; }

std::string header_of(CURL* handle, const char* name) {
  curl_header* header = nullptr;
  return curl_easy_header(handle, name, 0, CURLH_HEADER, -1, &header) == CURLHE_OK ? header->value : "";
}

size_t on_body(char* data, size_t /*one*/, size_t size, void* context) {
  Transfer& transfer = *static_cast<Transfer*>(context);
  const long status = status_of(transfer.handle);
  if (!is_success(status)) return size;
  try {
    const int64_t start = status == 206 ? transfer.request.offset : 0;
    transfer.request.receive(start + transfer.received, {data, size});
  } catch (...) {
    transfer.failure = std::current_exception();
    return CURL_WRITEFUNC_ERROR;
  }
  transfer.received += static_cast<int64_t>(size);
  return size;
}

[[noreturn]] void fail_transport(const std::string& url, CURLcode code, std::string_view detail) {
  const std::string message =
      fmt::format("cannot fetch {}: {}", url, detail.empty() ? curl_easy_strerror(code) : detail);
  switch (code) {
    case CURLE_PEER_FAILED_VERIFICATION:
    case CURLE_SSL_CACERT_BADFILE:
      throw Error(message + " (SSL_CERT_FILE chooses the trusted certificates)");
    case CURLE_UNSUPPORTED_PROTOCOL:
    case CURLE_URL_MALFORMAT:
    case CURLE_TOO_MANY_REDIRECTS:
      throw Error(message + " (check HF_ENDPOINT)");
    default:
      throw TransientError(message);
  }
}

[[noreturn]] void fail_status(CURL* handle, const std::string& url, bool has_token) {
  const long status = status_of(handle);
  const std::string answer = fmt::format("HTTP {} from {}", status, url);
  if (status == 408 || status == 429 || status >= 500) {
    curl_off_t retry_after = 0;
    curl_easy_getinfo(handle, CURLINFO_RETRY_AFTER, &retry_after);
    throw TransientError(answer, std::chrono::seconds(retry_after));
  }
  const std::string code = header_of(handle, "X-Error-Code");
  const char* token_advice = has_token ? "check that your token may read it" : "set HF_TOKEN";
  if (code == "GatedRepo") {
    throw Error(
        fmt::format("the model is gated: accept its terms on the hub and {} ({})", token_advice, answer));
  }
  if (code == "RevisionNotFound") throw Error(fmt::format("the model has no such revision ({})", answer));
  if (code != "EntryNotFound" && (status == 401 || status == 403 || status == 404)) {
    throw Error(fmt::format("the hub has no such model; if it is private, {} ({})", token_advice, answer));
  }
  throw Error(answer);
}

// From a header such as: <https://host/path?cursor=abc>; rel="next"
std::string next_page(std::string_view links) {
  const size_t relation = links.find("rel=\"next\"");
  if (relation == std::string_view::npos) return "";
  const size_t begin = links.rfind('<', relation) + 1;
  return std::string(links.substr(begin, links.find('>', begin) - begin));
}

}  // namespace

void TransientError::wait_to_retry(int failures) const {
  using Seconds = std::chrono::duration<double>;
  constexpr Seconds kLongest(300);  // the length of the hub's rate-limit window
  const Seconds delay = std::min(std::max<Seconds>(retry_after_, Seconds(0.25 * (1 << failures))), kLongest);
  log_warning("{}; trying again in {:g} s", what(), delay.count());
  std::this_thread::sleep_for(delay);
}

HubConnection::HubConnection(const HubSettings& settings) : settings_(settings), handle_(new_curl_handle()) {}

std::string HubConnection::get(const HubRequest& request) {
  CURL* handle = handle_.get();
  Transfer transfer{handle, request};
  char detail[CURL_ERROR_SIZE] = "";
  const auto timeout = static_cast<long>(request.timeout.count());

  curl_easy_reset(handle);  // keeps open connections
  curl_easy_setopt(handle, CURLOPT_URL, request.url.c_str());
  set_common_options(handle);
  curl_easy_setopt(handle, CURLOPT_FOLLOWLOCATION, 1L);
  curl_easy_setopt(handle, CURLOPT_CONNECTTIMEOUT, timeout);
  curl_easy_setopt(handle, CURLOPT_LOW_SPEED_LIMIT, 1L);
  curl_easy_setopt(handle, CURLOPT_LOW_SPEED_TIME, timeout);
  curl_easy_setopt(handle, CURLOPT_BUFFERSIZE, 1L << 20);
  curl_easy_setopt(handle, CURLOPT_ERRORBUFFER, detail);
  curl_easy_setopt(handle, CURLOPT_WRITEFUNCTION, on_body);
  curl_easy_setopt(handle, CURLOPT_WRITEDATA, &transfer);
  if (request.offset > 0) curl_easy_setopt(handle, CURLOPT_RANGE, fmt::format("{}-", request.offset).c_str());
  // libcurl drops credentials when a redirect changes the host, the port or the scheme.
  if (!settings_.token.empty() && request.url.starts_with(settings_.endpoint + "/")) {
    curl_easy_setopt(handle, CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
    curl_easy_setopt(handle, CURLOPT_XOAUTH2_BEARER, settings_.token.c_str());
  }

  const CURLcode code = curl_easy_perform(handle);
  curl_easy_setopt(handle, CURLOPT_ERRORBUFFER, nullptr);
  if (transfer.failure) std::rethrow_exception(transfer.failure);
  if (code != CURLE_OK) fail_transport(request.url, code, detail);
  if (!is_success(status_of(handle))) fail_status(handle, request.url, !settings_.token.empty());
  return next_page(header_of(handle, "Link"));
}

std::string escape_url(std::string_view text, std::string_view kept) {
  std::string escaped;
  for (const char letter : text) {
    const auto byte = static_cast<unsigned char>(letter);
    const bool unreserved =
        std::isalnum(byte) != 0 || std::string_view("-._~").find(letter) != std::string_view::npos;
    if (unreserved || kept.find(letter) != std::string_view::npos) {
      escaped += letter;
    } else {
      escaped += fmt::format("%{:02X}", byte);
    }
  }
  return escaped;
}

}  // namespace causeway
