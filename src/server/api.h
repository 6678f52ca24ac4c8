#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "server/admission.h"
#include "server/exchange.h"
#include "server/field.h"
#include "server/generator.h"
#include "server/job.h"
#include "server/metrics/metrics.h"
#include "server/route_context.h"

namespace causeway {

// The routes, and who may use them. A body is parsed and tokenised on a worker thread, so that no stream
// waits for another's prompt.
class Api final : public HttpHandler {
 public:
  // Throws Error.
  Api(const ServedModel& model, Generator& generator, ApiOptions options);

  Api(const Api&) = delete;
  Api& operator=(const Api&) = delete;

  std::optional<ApiError> screen(const HttpRequest& head) override;
  void handle(HttpRequest request, const std::shared_ptr<Exchange>& exchange) override;
  void account_for(const ExchangeRecord& record) override;

 private:
  using Prepare = std::unique_ptr<ReplyWriter> (*)(const Field&, const RouteContext&);
  using Lookup = std::string (*)(const Field&, const RouteContext&);

  enum class Kind : uint8_t {
    kProbe,  // needs no key, is answered however full the server is, and is logged only for debugging
    kLookup,
    kGeneration,
  };

  struct Route {
    std::string_view method;
    Kind kind;
    std::function<void(HttpRequest, const std::shared_ptr<Exchange>&)> answer;
  };

  static Route get(std::string body);
  Route post_lookup(Lookup lookup);
  Route post_generation(Prepare prepare);
  Route health() const;
  Route metrics();

  const Route* find_route(std::string_view path) const;
  std::optional<ApiError> misdirection(const HttpRequest& head, const Route* route) const;
  // Why no request can be generated for, now or later.
  std::optional<ApiError> outage(const ServerState& server) const;

  RouteContext context_;
  Generator& generator_;
  Admission admission_;
  Metrics metrics_;
  std::map<std::string, Route, std::less<>> routes_;  // by path
};

}  // namespace causeway
