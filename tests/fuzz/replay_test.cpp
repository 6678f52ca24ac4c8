// Runs each fuzz target on the files in inputs/: its seeds, and every input that has shown a fault.
#include <gtest/gtest.h>

#include <filesystem>
#include <fstream>
#include <sstream>

#include "fuzz/targets.h"

namespace causeway::fuzz {
namespace {

void replay(const char* name, void (*target)(std::string_view)) {
  int inputs = 0;
  for (const auto& entry :
       std::filesystem::directory_iterator(std::filesystem::path("tests/fuzz/inputs") / name)) {
    std::ostringstream bytes;
    bytes << std::ifstream(entry.path(), std::ios::binary).rdbuf();
    EXPECT_NO_THROW(target(bytes.str())) << entry.path();
    ++inputs;
  }
  EXPECT_GT(inputs, 0);
}

TEST(FuzzInputs, Safetensors) { replay("safetensors", safetensors); }
TEST(FuzzInputs, Tokenizer) { replay("tokenizer", tokenizer); }
TEST(FuzzInputs, Request) { replay("request", request); }
TEST(FuzzInputs, Output) { replay("output", output); }
TEST(FuzzInputs, Trace) { replay("trace", trace); }

}  // namespace
}  // namespace causeway::fuzz
