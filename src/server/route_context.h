#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "grammar/compiler.h"
#include "image/settings.h"
#include "server/admission.h"
#include "server/generator.h"
#include "server/served_model.h"

namespace causeway {

// The operator's choices.
struct ApiOptions {
  std::string api_key;  // if there is one, every route but /health and /metrics needs it
  std::vector<std::string> allowed_media_domains;
  bool pins_sampling = false;  // refuse the sampling settings that Moonshot's service refuses
  QueueLimits queue;
  std::optional<double> usd_per_gpu_hour;
};

// What every route works with. Any number of threads may use it at once.
struct RouteContext {
  // Throws Error. The model and the generator outlive it.
  RouteContext(const ServedModel& served, const Generator& engine, ApiOptions chosen);

  const ServedModel& model;
  const Generator& generator;
  ApiOptions options;
  image::Settings image_settings;
  std::unique_ptr<grammar::Compiler> grammars;  // null without a tokenizer
};

}  // namespace causeway
