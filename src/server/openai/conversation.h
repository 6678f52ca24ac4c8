#pragma once

#include "server/field.h"
#include "server/route_context.h"
#include "text/conversation.h"

namespace causeway::openai {

// The fields of a chat request that make its prompt. Throws RequestError for any that would not be honoured.
Conversation read_conversation(const Field& body, const RouteContext& context);

}  // namespace causeway::openai
