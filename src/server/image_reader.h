#pragma once

#include <cstdint>
#include <functional>
#include <string>

#include "server/field.h"
#include "server/route_context.h"
#include "text/conversation.h"

namespace causeway {

// Fetches and measures one request's images, and refuses them as soon as they could not fit.
class ImageReader {
 public:
  explicit ImageReader(const RouteContext& context) : context_(context) {}

  ImageFile from_url(const Field& url);
  ImageFile from_base64(const Field& data);

 private:
  ImageFile read(const Field& field, const std::function<std::string()>& fetch);

  const RouteContext& context_;
  int64_t tokens_ = 0;
  int64_t bytes_ = 0;
};

}  // namespace causeway
