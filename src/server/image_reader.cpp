#include "server/image_reader.h"

#include "base/error.h"
#include "base/log.h"
#include "image/load.h"

namespace causeway {
namespace {

constexpr int64_t kMaxImageBytesInAll = 256 << 20;

}  // namespace

ImageFile ImageReader::from_url(const Field& url) {
  return read(url, [this, text = url.text()] {
    return image::read_url(text, context_.options.allowed_media_domains);
  });
}

ImageFile ImageReader::from_base64(const Field& data) {
  return read(data, [text = data.text()] { return image::decode_base64(text); });
}

ImageFile ImageReader::read(const Field& field, const std::function<std::string()>& fetch) {
  const EngineInfo& engine = context_.generator.info();
  if (engine.max_image_tokens == 0) {
    field.fail("is an image, but the model has no vision tower, or is served with --language-model-only");
  }
  ImageFile file{.param = field.path()};
  try {
    file.bytes = fetch();
    const image::Size size = image::measure(file.bytes);
    file.width = size.width;
    file.height = size.height;
    file.tokens = context_.image_settings.tokens(size);
  } catch (const RequestError& error) {
    field.fail(fmt::format("cannot be used: {}", error.what()));
  }
  if (file.tokens > engine.max_image_tokens) {
    field.fail(
        fmt::format("is an image of {} tokens; the limit is {}", file.tokens, engine.max_image_tokens));
  }
  tokens_ += file.tokens;
  bytes_ += std::ssize(file.bytes);
  if (tokens_ > engine.max_model_len) {
    field.fail(fmt::format("brings the images to {} tokens, but this model's maximum context length is {}",
                           tokens_, engine.max_model_len));
  }
  if (bytes_ > kMaxImageBytesInAll) {
    field.fail(
        fmt::format("brings the images' files past the limit of {}", format_bytes(kMaxImageBytesInAll)));
  }
  return file;
}

}  // namespace causeway
