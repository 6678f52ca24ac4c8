#include "server/chat_job.h"

#include <fmt/format.h>

#include <optional>
#include <semaphore>
#include <utility>

#include "base/error.h"
#include "image/load.h"
#include "server/job_fields.h"
#include "text/k3_chat.h"

namespace causeway {
namespace {

[[noreturn]] void rethrow_naming(const RequestError& error, std::string_view param) {
  throw RequestError(error.what(), error.param() == "prompt" ? std::string(param) : error.param());
}

void validate(const Job& job, const RouteContext& context, std::string_view param) {
  try {
    context.generator.validate(job.request_for(0));
  } catch (const RequestError& error) {
    rethrow_naming(error, param);
  }
}

// Decoding a large image can take hundreds of megabytes, so only a few do at once. Small ones never wait.
class LargeImageTurn {
 public:
  static constexpr int64_t kLeastPixels = 16'000'000;

  LargeImageTurn() { turns().acquire(); }
  ~LargeImageTurn() { turns().release(); }

  LargeImageTurn(const LargeImageTurn&) = delete;
  LargeImageTurn& operator=(const LargeImageTurn&) = delete;

 private:
  static std::counting_semaphore<>& turns() {
    static std::counting_semaphore<> semaphore(4);
    return semaphore;
  }
};

PromptImage decode(const ImagePlace& place, const image::Settings& settings) {
  std::optional<LargeImageTurn> turn;
  if (int64_t{place.image->width} * place.image->height >= LargeImageTurn::kLeastPixels) turn.emplace();
  try {
    return {place.position,
            std::make_shared<const image::Picture>(image::prepare(place.image->bytes, settings))};
  } catch (const RequestError& error) {
    const std::string& param = place.image->param;
    throw RequestError(fmt::format("{} cannot be used: {}", param, error.what()), param);
  }
}

grammar::Rules rules_for(const Conversation& conversation, const ChatPrompt& prompt,
                         const ChatFormat& format) {
  grammar::Rules rules{
      .syntax = format.name() == kK3FormatName ? grammar::Syntax::kK3 : grammar::Syntax::kChatMl,
      .call_required = conversation.tool_choice == ToolChoice::kRequired,
      .parallel_calls = conversation.parallel_calls};
  if (prompt.opens_reasoning) rules.reasoning = grammar::Reasoning::kOpened;
  if (prompt.invites_reasoning) rules.reasoning = grammar::Reasoning::kOptional;
  if (rules.reasoning != grammar::Reasoning::kOff) rules.thinking_budget = conversation.thinking_budget;
  if (conversation.response_format) rules.response = schema_to_enforce(*conversation.response_format);
  for (const Tool* tool : conversation.callable_tools()) {
    rules.tools.push_back({.name = tool->name, .may_go_without = tool->strictness != Strictness::kOn});
    if (!tool->parameters || tool->strictness == Strictness::kOff) continue;
    rules.tools.back().parameters = {tool->parameters->json, tool->parameters->param};
  }
  return rules;
}

}  // namespace

CallIds::CallIds(const Conversation& conversation) {
  std::set<std::string> used;
  for (const Message& message : conversation.messages) {
    count_ += std::ssize(message.calls);
    for (const ToolCall& call : message.calls) used.insert(call.id);
    if (message.role == Role::kTool) used.insert(message.call_id);
  }
  used_ = std::make_shared<const std::set<std::string>>(std::move(used));
}

std::string CallIds::next(std::string_view tool) {
  while (true) {
    std::string id = fmt::format("{}_{}", tool, count_++);
    if (!used_->contains(id)) return id;
  }
}

ChatPrompt render(const Conversation& conversation, const RouteContext& context, std::string_view param) {
  try {
    return context.model.text.chat().render(conversation);
  } catch (const RequestError& error) {
    rethrow_naming(error, param);
  }
}

int64_t count_prompt_tokens(const Conversation& conversation, const RouteContext& context,
                            std::string_view param) {
  const ChatPrompt prompt = render(conversation, context, param);
  return std::ssize(prompt.tokens) - prompt.unreported;
}

void add_conversation(Job& job, const Conversation& conversation, const RouteContext& context,
                      std::string_view param) {
  ChatPrompt prompt = render(conversation, context, param);
  const ChatFormat& format = context.model.text.chat();
  job.prompts.push_back(std::move(prompt.tokens));
  job.unreported_prompt_tokens = prompt.unreported;
  job.settings.preamble_tokens = prompt.preamble_tokens;
  if (!job.settings.ignore_eos) {
    for (const TokenId token : format.end_of_turn_tokens()) job.settings.stop_tokens.push_back(token);
  }
  // The quick refusals come before the slow work.
  validate(job, context, param);
  constrain(job, context.grammars->compile(rules_for(conversation, prompt, format)));
  if (prompt.images.empty()) return;
  for (const ImagePlace& place : prompt.images)
    job.settings.images.push_back(decode(place, context.image_settings));
  validate(job, context, param);
}

ReplyMode reply_mode(const Conversation& conversation) {
  return {.thinking = conversation.thinking, .may_call = !conversation.callable_tools().empty()};
}

grammar::Schema schema_to_enforce(const ResponseFormat& format) {
  if (format.schema && format.strict) return {format.schema->json, format.schema->param};
  return {R"({"type":"object"})", "response_format"};
}

}  // namespace causeway
