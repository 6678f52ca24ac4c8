#include "fuzz/json_mutation.h"

#include <algorithm>
#include <cstddef>
#include <vector>

namespace causeway::fuzz {
namespace {

constexpr std::string_view kEdgeValues =
    R"([null,true,false,0,-0.0,1,-1,2,7,0.5,1e-320,1e30,1e308,-1e308,255,65536,2147483647,2147483648,-2147483649,)"
    R"(4294967296,9007199254740993,9223372036854775807,-9223372036854775808,18446744073709551615,)"
    R"(100000000000000000000,"","\u0000","\ud800","\n\"\\","é中😀",[],{},[[]],[{}]])";

// Offsets into the text. In an object an item is a key, a colon and a value; in an array, the value alone.
struct Item {
  size_t begin;
  size_t value;
  size_t end;

  bool has_key() const { return begin != value; }
};

size_t end_of_string(std::string_view text, size_t quote) {
  size_t at = quote + 1;
  while (at < text.size() && text[at] != '"') at += text[at] == '\\' ? 2 : 1;
  return std::min(at + 1, text.size());
}

// The items of every object and array, at any depth.
std::vector<Item> items_of(std::string_view text) {
  std::vector<Item> items;
  std::vector<Item> open;
  for (size_t at = 0; at < text.size(); ++at) {
    const char byte = text[at];
    if (byte == '{' || byte == '[') open.push_back({at + 1, at + 1, 0});
    if (open.empty()) continue;
    if (byte == '"') at = end_of_string(text, at) - 1;
    if (byte == ':') open.back().value = at + 1;
    if (byte != ',' && byte != '}' && byte != ']') continue;
    if (at > open.back().value) items.push_back({open.back().begin, open.back().value, at});
    open.back() = {at + 1, at + 1, 0};
    if (byte != ',') open.pop_back();
  }
  return items;
}

std::string replaced(std::string_view text, size_t begin, size_t end, std::string_view replacement) {
  return std::string(text).replace(begin, end - begin, replacement);
}

}  // namespace

std::optional<std::string> graft_json(std::string_view host, std::string_view donor, std::mt19937& random) {
  const std::vector<Item> places = items_of(host);
  const std::vector<Item> gifts = items_of(donor);
  if (places.empty() || gifts.empty()) return std::nullopt;
  const Item place = places[random() % places.size()];
  const Item gift = gifts[random() % gifts.size()];
  if (place.has_key() == gift.has_key() && random() % 3 != 0) {
    return replaced(host, place.end, place.end,
                    ',' + std::string(donor.substr(gift.begin, gift.end - gift.begin)));
  }
  return replaced(host, place.value, place.end, donor.substr(gift.value, gift.end - gift.value));
}

std::optional<std::string> mutate_json(std::string_view text, std::mt19937& random,
                                       const std::function<std::string(std::string_view)>& mutate_bytes) {
  const std::vector<Item> items = items_of(text);
  if (items.empty()) return std::nullopt;
  const Item item = items[random() % items.size()];
  const std::string_view value = text.substr(item.value, item.end - item.value);
  switch (random() % 5) {
    case 0:
      if (text[item.end] == ',') return replaced(text, item.begin, item.end + 1, "");
      return replaced(text, item.begin - (text[item.begin - 1] == ',' ? 1 : 0), item.end, "");
    case 1:
      return graft_json(text, text, random);
    case 2: {
      static const std::vector<Item> edges = items_of(kEdgeValues);
      const Item edge = edges[random() % edges.size()];
      return replaced(text, item.value, item.end, kEdgeValues.substr(edge.value, edge.end - edge.value));
    }
    default: {
      const size_t first = value.find('"');
      const size_t last = value.rfind('"');
      if (first == last) return replaced(text, item.value, item.end, mutate_bytes(value));
      return replaced(text, item.value + first + 1, item.value + last,
                      mutate_bytes(value.substr(first + 1, last - first - 1)));
    }
  }
}

}  // namespace causeway::fuzz
