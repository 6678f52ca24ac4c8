// The load generator's files. The choice: 0 a trace, 1 one with every flag given, 2 a result, 3 quality
// scores.
#include "load/trace.h"

#include <fmt/format.h>

#include <cmath>
#include <sstream>
#include <string>

#include "fuzz/input.h"
#include "fuzz/targets.h"
#include "load/compare.h"
#include "load/result_file.h"
#include "load/scores.h"
#include "load/serve_report.h"
#include "support/temp_folder.h"
#include "text/json_text.h"
#include "text/utf8.h"

namespace causeway::fuzz {
namespace {

std::filesystem::path save(std::string_view content) {
  static const TempFolder folder;
  return folder.write("file", content);
}

// Checks the trace, and gives all that was read as text.
std::string read_trace(std::string_view content, bool with_flags) {
  load::TraceOptions options{.path = save(content)};
  if (with_flags) options = {options.path, /*seconds_per_tick=*/1, /*block_tokens=*/16};
  const load::Workload workload = load::read_trace(options, /*max_rows=*/with_flags ? 3 : 1000,
                                                   with_flags ? std::optional(8) : std::nullopt);
  ensure(!workload.trace().empty() && workload.trace().front().arrival == 0, "a trace starts at time 0");
  std::string read;
  double last_arrival = 0;
  for (const load::Conversation& row : workload.trace()) {
    ensure(std::isfinite(row.arrival) && row.arrival >= last_arrival, "arrivals are finite and in order");
    last_arrival = row.arrival;
    const load::Turn& turn = row.turns.at(0);
    ensure(turn.output_tokens > 0, "each request asks for output");
    ensure(turn.spans.empty() != (turn.text.empty() && turn.messages.empty()), "each request has a prompt");
    ensure(to_valid_utf8(turn.text) == turn.text && (turn.messages.empty() || is_json(turn.messages)),
           "a prompt can be sent as JSON");
    read += fmt::format("\n{} {} {} {}", row.arrival, turn.output_tokens, turn.text, turn.messages);
    for (const load::Span& span : turn.spans) {
      ensure(span.tokens > 0, "each part of a prompt has tokens");
      read += fmt::format(" {}:{}", span.key, span.tokens);
    }
  }
  return read + load::describe_requests(workload, /*conversations=*/2);
}

// With a byte-order mark and CRLF.
std::string as_saved_on_windows(std::string_view content) {
  std::string saved = "\uFEFF";
  for (const char byte : content) saved += byte == '\n' ? std::string("\r\n") : std::string(1, byte);
  return saved;
}

void check_trace(std::string_view content, bool with_flags) {
  const auto read = unless_refused([&] { return read_trace(content, with_flags); });
  const bool is_clean = to_valid_utf8(content) == content && !content.starts_with("\uFEFF") &&
                        content.find_first_of(std::string_view("\r\0", 2)) == std::string_view::npos;
  if (!read || !is_clean) return;
  ensure(read_trace(as_saved_on_windows(content), with_flags) == *read,
         "a trace reads alike from any editor");
}

void check_result(std::string_view content) {
  const auto result = unless_refused([&] { return load::read_result(save(content)); });
  if (!result) return;
  ensure(!load::to_text(*result).empty() && !load::to_html(*result).empty(), "a result can be shown");
  const std::string written = load::to_json(*result, load::Detail::kEveryRequest);
  const std::string path = save(written);
  ensure(load::read_result(path).levels.size() == result->levels.size(),
         "a result that we wrote can be read");
  std::ostringstream comparison;
  load::run_compare({.files = {path, path}, .json = true}, comparison);
  ensure(is_json(comparison.str()), "a comparison is JSON");
}

void check_scores(std::string_view content) {
  const auto scores = unless_refused([&] { return load::read_scores(save(content)); });
  if (!scores) return;
  const std::string written = load::to_json(*scores);
  ensure(load::to_json(load::read_scores(save(written))) == written, "scores survive being saved");
}

}  // namespace

void trace(std::string_view bytes) {
  Input input(bytes);
  const size_t kind = input.choose(4);
  if (kind <= 1) check_trace(input.rest(), /*with_flags=*/kind == 1);
  if (kind == 2) check_result(input.rest());
  if (kind == 3) check_scores(input.rest());
}

}  // namespace causeway::fuzz
