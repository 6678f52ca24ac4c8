// Slow work for one request, kept off the I/O thread. If it throws, the client gets the error.
#pragma once

#include <exception>
#include <functional>
#include <memory>
#include <utility>

#include "server/errors.h"
#include "server/exchange.h"

namespace causeway {

// Runs `work` on a worker thread, and then the function that it returns on the I/O thread.
inline void prepare_on_worker(const std::shared_ptr<Exchange>& exchange,
                              std::function<std::function<void()>()> work) {
  exchange->offload([exchange, work = std::move(work)] {
    try {
      exchange->post(work());
    } catch (const std::exception& error) {
      exchange->post([exchange, refusal = to_api_error(error)] { exchange->respond_error(refusal); });
    }
  });
}

inline void answer_on_worker(const std::shared_ptr<Exchange>& exchange,
                             std::function<HttpResponse()> answer) {
  prepare_on_worker(exchange, [exchange, answer = std::move(answer)] {
    return [exchange, response = answer()] { exchange->respond(response); };
  });
}

}  // namespace causeway
