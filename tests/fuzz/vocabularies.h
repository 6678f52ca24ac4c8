// The smallest tokenizer files that can write any text: a token for each byte, and a chat format's own.
#pragma once

#include <string>

#include "support/temp_folder.h"

namespace causeway::fuzz {

// The first 256 lines of a tiktoken.model.
std::string byte_ranks();

// Each writes the files that make `folder` a model with that chat format.
void write_k3_tokenizer(const TempFolder& folder);
void write_chatml_tokenizer(const TempFolder& folder);

}  // namespace causeway::fuzz
