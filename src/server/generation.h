#pragma once

#include <chrono>
#include <memory>
#include <optional>
#include <vector>

#include "server/admission.h"
#include "server/choice_decoder.h"
#include "server/exchange.h"
#include "server/generator.h"
#include "server/job.h"
#include "server/metrics/request_metrics.h"

namespace causeway {

// Runs one job on the engine and answers its client. It lives on the I/O thread, for as long as the engine
// holds one of its requests. However it ends, it leaves none of them running.
class Generation : public std::enable_shared_from_this<Generation> {
 public:
  using Clock = std::chrono::steady_clock;

  Generation(std::shared_ptr<ReplyWriter> writer, std::shared_ptr<Exchange> exchange, Generator& generator,
             RequestMetrics& metrics, Admission::Place place, Clock::time_point arrival);

  // Refuses the job if the queue has no room for it.
  void start(Admission& admission);

 private:
  struct Choice {
    ChoiceDecoder decoder;
    std::optional<RequestId> request;  // until the choice has finished
    int64_t generated = 0;
    int64_t cached = 0;
    double queued_seconds = 0;
    Clock::time_point first_token;
    Clock::time_point last_token;
  };

  void submit(size_t index);
  void receive(size_t index, Update update);
  void count_tokens(size_t index, int64_t tokens);
  void finish_choice(size_t index, FinishReason reason);
  void send(const std::vector<Event>& events);
  void complete();
  void fail(const ApiError& error);
  void end(FinishReason unfinished_reason);
  Usage usage_of(size_t index) const;
  Usage total_usage() const;

  std::shared_ptr<ReplyWriter> writer_;
  const Job& job_;
  std::shared_ptr<Exchange> exchange_;
  Generator& generator_;
  RequestMetrics& metrics_;
  Admission::Place place_;
  Clock::time_point arrival_;
  Clock::time_point submitted_;
  std::optional<double> first_token_seconds_;  // of any choice
  std::vector<Choice> choices_;
  std::vector<ChoiceOutput> unsent_;  // by choice
  size_t unfinished_ = 0;
};

}  // namespace causeway
