#include "text/conversation.h"

#include <set>
#include <utility>

namespace causeway {

std::string Message::text(std::string_view separator) const {
  std::string joined;
  std::string_view before;
  for (const Part& part : parts) {
    const auto* piece = std::get_if<std::string>(&part);
    if (piece != nullptr) joined.append(std::exchange(before, separator)).append(*piece);
  }
  return joined;
}

std::vector<const Tool*> Conversation::declared_tools() const {
  std::vector<const Tool*> declared;
  declared.reserve(tools.size());
  for (const Tool& tool : tools) declared.push_back(&tool);
  for (const Message& message : messages) {
    for (const Tool& tool : message.tools) declared.push_back(&tool);
  }
  return declared;
}

std::vector<const Tool*> Conversation::callable_tools() const {
  if (tool_choice == ToolChoice::kNone) return {};
  std::vector<const Tool*> callable = declared_tools();
  if (chosen_tools.empty()) return callable;
  const std::set<std::string_view> chosen(chosen_tools.begin(), chosen_tools.end());
  std::erase_if(callable, [&](const Tool* tool) { return !chosen.contains(tool->name); });
  return callable;
}

}  // namespace causeway
