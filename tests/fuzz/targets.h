// The fuzz targets. Each takes any bytes, and throws if a parser breaks one of its promises or lets out an
// exception that is not meant for users. libFuzzer calls them, and so does the replay in the ordinary tests.
#pragma once

#include <string_view>

namespace causeway::fuzz {

void safetensors(std::string_view bytes);
void tokenizer(std::string_view bytes);
void request(std::string_view bytes);
void output(std::string_view bytes);
void trace(std::string_view bytes);

}  // namespace causeway::fuzz
