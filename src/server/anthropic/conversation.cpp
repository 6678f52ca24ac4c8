#include "server/anthropic/conversation.h"

#include <algorithm>
#include <array>
#include <utility>

#include "server/chat_fields.h"
#include "server/image_reader.h"

namespace causeway::anthropic {
namespace {

constexpr Unsupported kUnsupported[] = {{"mcp_servers", "[]"}, {"container"}};

// Some clients begin the system prompt with a line that differs in every request. It is not meant for the
// model, and would spoil every cached prefix.
std::string without_billing_lines(std::string_view text) {
  constexpr std::string_view kHeader = "x-anthropic-billing-header:";
  std::string kept;
  for (std::string_view rest = text; !rest.empty();) {
    const std::string_view line = rest.substr(0, std::min(rest.find('\n'), rest.size() - 1) + 1);
    if (!line.starts_with(kHeader)) kept += line;
    rest.remove_prefix(line.size());
  }
  return kept;
}

Message read_system(const Field& content) {
  Message message{.role = Role::kSystem};
  if (!content.is_string() && !content.is_array())
    content.fail("must be a string or an array of text blocks");
  for (const Field& block : content.is_string() ? std::vector{content} : content.items()) {
    if (!content.is_string()) block["type"].one_of({"text"});
    std::string text = without_billing_lines((content.is_string() ? block : block["text"]).text());
    if (!text.empty()) message.parts.emplace_back(std::move(text));
  }
  return message;
}

Part read_part(const Field& block, ImageReader& images) {
  const std::string type = block["type"].one_of({"text", "image", "document", "tool_reference"});
  if (type == "text") return block["text"].text();
  if (type == "tool_reference") return block["tool_name"].text();
  const Field source = block["source"];
  if (type == "document") {
    source["type"].one_of({"text"});
    return source["data"].text();
  }
  if (source["type"].one_of({"base64", "url"}) == "url") return images.from_url(source["url"]);
  return images.from_base64(source["data"]);
}

Message read_result(const Field& block, ImageReader& images) {
  Message result{.role = Role::kTool, .call_id = block["tool_use_id"].text()};
  if (const Field content = block["content"]; content.is_string()) {
    result.parts.emplace_back(content.text());
  } else {
    for (const Field& part : content.items_or_none()) result.parts.push_back(read_part(part, images));
  }
  return result;
}

// Each tool's result is a message of its own, in its place among the user's other blocks.
void read_user_blocks(const Field& blocks, ImageReader& images, std::vector<Message>& messages) {
  const size_t first = messages.size();
  for (const Field& block : blocks.items()) {
    if (block["type"].text() == "tool_result") {
      messages.push_back(read_result(block, images));
      continue;
    }
    if (messages.size() == first || messages.back().role != Role::kUser) messages.emplace_back();
    messages.back().parts.push_back(read_part(block, images));
  }
  if (messages.size() == first) messages.emplace_back();
}

Message read_assistant_blocks(const Field& blocks) {
  Message message{.role = Role::kAssistant};
  for (const Field& block : blocks.items()) {
    // Only the service that redacted a thought can read it.
    const std::string type = block["type"].one_of({"text", "thinking", "redacted_thinking", "tool_use"});
    if (type == "text") message.parts.emplace_back(block["text"].text());
    if (type == "thinking") message.reasoning += block["thinking"].text();
    if (type == "tool_use") {
      message.calls.push_back({block["id"].text(), block["name"].text(), read_arguments(block["input"])});
    }
  }
  return message;
}

// A system message stays where it stands, so that the prompt before it can still be found in the cache.
void read_message(const Field& field, ImageReader& images, std::vector<Message>& messages) {
  const std::string role = field["role"].one_of({"user", "assistant", "system"});
  const Field content = field["content"];
  if (role == "system") {
    if (Message system = read_system(content); !system.parts.empty()) messages.push_back(std::move(system));
  } else if (content.is_string()) {
    messages.push_back({.role = role == "user" ? Role::kUser : Role::kAssistant, .parts = {content.text()}});
  } else if (!content.is_array()) {
    content.fail("must be a string or an array of blocks");
  } else if (role == "user") {
    read_user_blocks(content, images, messages);
  } else {
    messages.push_back(read_assistant_blocks(content));
  }
}

void read_thinking(const Field& body, Conversation& conversation) {
  std::optional<bool> switched_on;
  if (const Field thinking = body["thinking"]) {
    conversation.thinking =
        *(switched_on = thinking["type"].one_of({"enabled", "adaptive", "disabled"}) != "disabled");
    if (const Field budget = thinking["budget_tokens"]) conversation.thinking_budget = budget.integer(0);
  }
  read_effort(body["output_config"]["effort"], conversation);
  read_thinking_overrides(body, switched_on, conversation);
}

void read_calling_rules(const Field& field, Conversation& conversation) {
  if (!field) return;
  const std::string type = field["type"].one_of({"auto", "any", "tool", "none"});
  if (type != "auto") conversation.tool_choice = type == "none" ? ToolChoice::kNone : ToolChoice::kRequired;
  if (type == "tool") choose_tools(std::array{field["name"]}, conversation);
  conversation.parallel_calls = !field["disable_parallel_tool_use"].flag_or(false);
}

}  // namespace

Conversation read_conversation(const Field& body, const RouteContext& context) {
  refuse(body, kUnsupported);
  Conversation conversation;
  read_thinking(body, conversation);
  for (const Field& tool : body["tools"].items_or_none()) {
    if (const Field type = tool["type"]) type.one_of({"custom"});  // the others run on Anthropic's servers
    conversation.tools.push_back(read_flat_tool(tool, tool["input_schema"]));
  }
  for (const Field& format : {body["output_format"], body["output_config"]["format"]}) {
    if (!format) continue;
    format["type"].one_of({"json_schema"});
    conversation.response_format = read_schema_format(format);
  }
  if (const Field field = body["system"]) {
    if (Message system = read_system(field); !system.parts.empty())
      conversation.messages.push_back(std::move(system));
  }
  const Field messages = body["messages"];
  if (messages.size() == 0) messages.fail("must have at least one message");
  ImageReader images(context);
  for (const Field& message : messages.items()) read_message(message, images, conversation.messages);
  read_calling_rules(body["tool_choice"], conversation);
  check_tools(conversation);
  return conversation;
}

}  // namespace causeway::anthropic
