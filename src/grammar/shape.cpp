#include "grammar/shape.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "grammar/keywords.h"

namespace causeway::grammar {
namespace {

// Of references and combinations with no value between them.
constexpr int kMaxDepth = 100;

int64_t copying_steps(const Shape& shape) {
  return 8 + std::ssize(shape.parts) + std::ssize(shape.required) + std::ssize(shape.numbers.divisors) +
         (std::ssize(shape.names) + std::ssize(shape.exclusions) + std::ssize(shape.name_patterns)) / 4;
}

// Each name once, and the required ones that were not declared at the end.
void settle_names(Shape& shape) {
  shape.names.insert(shape.names.end(), shape.required.begin(), shape.required.end());
  std::set<std::string_view> seen;
  std::erase_if(shape.names, [&](std::string_view name) { return !seen.insert(name).second; });
}

bool has_reference(const Json& part) {
  const Json* reference = member_of(part, "$ref");
  return reference != nullptr && !reference->is_null();
}

void add_if_set(const Json* schema, AllOf& all) {
  if (schema != nullptr && !schema->is_null()) all.push_back(schema);
}

void add_property(const Json& part, const Json* declared,
                  const std::function<bool(std::string_view)>& matches, AllOf& all) {
  const size_t before = all.size();
  add_if_set(declared, all);
  if (const Json* patterns = member_of(part, "patternProperties");
      patterns != nullptr && patterns->is_object()) {
    for (const auto& [pattern, schema] : patterns->get_ref<const Json::object_t&>()) {
      if (matches(pattern)) all.push_back(&schema);
    }
  }
  if (all.size() == before) add_if_set(member_of(part, "additionalProperties"), all);
}

}  // namespace

Types type_of(const Json& value) {
  if (value.is_number()) return std::trunc(value.get<double>()) == value.get<double>() ? kInteger : kFraction;
  if (value.is_string()) return kString;
  if (value.is_structured()) return value.is_array() ? kArray : kObject;
  return value.is_null() ? kNull : kBoolean;
}

// A whole double is written out exactly, since validators compare it exactly with integers.
Decimal decimal_of(const Json& number) {
  if (!number.is_number_float()) return Decimal::parse(number.dump());
  const auto value = number.get<double>();
  return Decimal::parse(type_of(number) == kInteger ? fmt::format("{:.0f}", value)
                                                    : fmt::format("{}", value));
}

Keyword Shape::find(std::initializer_list<std::string_view> keywords) const {
  for (const std::string_view keyword : keywords) {
    for (const Json* part : parts) {
      if (member_of(*part, keyword) != nullptr) return {part, keyword};
    }
  }
  return {parts.empty() ? nullptr : parts.front(), *keywords.begin()};
}

struct Shapes::Draft {
  struct Part {
    const Json* schema;
    int depth;
  };

  Shape shape;
  std::vector<Part> pending;  // the last is next
};

AllOf Shapes::simplest(const AllOf& schema) const {
  const auto assertions = [&](const Json& part) {
    const auto& members = part.get_ref<const Json::object_t&>();
    effort_.spend(1 + std::ssize(members) / 8);
    return std::ranges::count_if(members, [](const auto& member) { return is_assertion(member.first); });
  };
  std::set<const Json*> seen;
  AllOf simple;
  for (const Json* part : schema) {
    for (int depth = 0; depth < kMaxDepth && has_reference(*part) && assertions(*part) == 1; ++depth) {
      part = &document_.target_of(*part);
    }
    const bool always_holds = part->is_object() ? assertions(*part) == 0 : *part == true;
    if (!always_holds && seen.insert(part).second) simple.push_back(part);
  }
  return simple;
}

std::span<const Json> Shapes::branches(const Json& part, std::string_view keyword) const {
  const Json* list = member_of(part, keyword);
  if (list == nullptr || list->is_null()) return {};
  if (!list->is_array() || list->empty()) document_.refuse(part, keyword, "it must be an array of schemas");
  return list->get_ref<const Json::array_t&>();
}

// Applies the draft's next part, and puts what results, which may be nothing, on `drafts`.
void Shapes::take_part(Draft& draft, std::vector<Draft>& drafts) {
  const auto [schema, depth] = draft.pending.back();
  const Json& part = *schema;
  draft.pending.pop_back();
  if (part.is_boolean()) {
    if (part.get<bool>()) drafts.push_back(std::move(draft));
    return;
  }
  if (!part.is_object()) document_.refuse(part, "type", "a schema must be an object or a boolean");
  if (depth > kMaxDepth) document_.refuse(part, "$ref", "it leads back to itself, or nests too deeply");
  read_keywords(document_, part, draft.shape);
  draft.shape.parts.push_back(&part);
  effort_.spend(copying_steps(draft.shape) + std::ssize(part));
  if (draft.shape.types == 0) return;

  const std::span<const Json> all_of = branches(part, "allOf");
  for (size_t index = all_of.size(); index-- > 0;) draft.pending.push_back({&all_of[index], depth + 1});
  if (has_reference(part)) draft.pending.push_back({&document_.target_of(part), depth + 1});

  std::vector<Draft> results;
  results.push_back(std::move(draft));
  for (const std::string_view keyword : {"anyOf", "oneOf"}) {
    const std::span<const Json> options = branches(part, keyword);
    if (options.empty()) continue;
    for (const Draft& before : std::exchange(results, {})) {
      for (const Json& option : options) {
        Draft& after = results.emplace_back(before);
        after.pending.push_back({&option, depth + 1});
        for (const Json& other : keyword == "oneOf" ? options : std::span<const Json>{}) {
          if (&other != &option) after.shape.exclusions.push_back({&other, {&part, keyword}});
        }
        enforcing({&part, keyword},
                  [&] { effort_.spend(copying_steps(after.shape) + std::ssize(after.pending)); });
      }
    }
  }
  drafts.insert(drafts.end(), std::make_move_iterator(results.rbegin()),
                std::make_move_iterator(results.rend()));
}

const std::vector<Shape>& Shapes::of(const AllOf& schema) {
  if (const auto known = shapes_.find(schema); known != shapes_.end()) return known->second;
  std::vector<Draft> drafts(1);
  for (size_t index = schema.size(); index-- > 0;) drafts[0].pending.push_back({schema[index], 0});
  std::vector<Shape> shapes;
  while (!drafts.empty()) {
    Draft draft = std::move(drafts.back());
    drafts.pop_back();
    if (draft.pending.empty()) {
      settle_names(draft.shape);
      shapes.push_back(std::move(draft.shape));
    } else {
      take_part(draft, drafts);
    }
  }
  return shapes_[schema] = std::move(shapes);
}

AllOf Shapes::item(const Shape& shape, size_t index) const {
  AllOf all;
  for (const Json* part : shape.parts) {
    const Json* leading = member_of(*part, "prefixItems");
    const Json* rest = member_of(*part, "items");
    if (rest != nullptr && rest->is_array()) {  // the older spelling
      leading = std::exchange(rest, member_of(*part, "additionalItems"));
    }
    add_if_set(leading != nullptr && index < leading->size() ? &(*leading)[index] : rest, all);
  }
  effort_.spend(std::ssize(shape.parts));
  return simplest(all);
}

AllOf Shapes::property(const Shape& shape, std::string_view name) {
  AllOf all;
  for (const Json* part : shape.parts) {
    const Json* properties = member_of(*part, "properties");
    effort_.spend(1 + (properties == nullptr ? 0 : std::ssize(*properties) / 128));
    const auto matches = [&](std::string_view pattern) {
      return automaton({pattern, {part, "patternProperties"}}, Reading::kWide).matches(name);
    };
    add_property(*part, properties == nullptr ? nullptr : member_of(*properties, name), matches, all);
  }
  return simplest(all);
}

AllOf Shapes::other_property(const Shape& shape, const std::function<bool(std::string_view)>& matches) const {
  AllOf all;
  for (const Json* part : shape.parts) add_property(*part, nullptr, matches, all);
  return simplest(all);
}

const Automaton& Shapes::automaton(const Pattern& pattern, Reading reading) {
  effort_.spend(1);
  if (const auto known = automata_.find({pattern.text, reading}); known != automata_.end())
    return known->second;
  Automaton made =
      enforcing(pattern.keyword, [&] { return search_automaton(pattern.text, reading, effort_); });
  return automata_.emplace(std::pair{pattern.text, reading}, std::move(made)).first->second;
}

}  // namespace causeway::grammar
