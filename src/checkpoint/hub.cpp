#include "checkpoint/hub.h"

#include <algorithm>
#include <cctype>
#include <optional>
#include <string>
#include <vector>

#include "base/error.h"
#include "base/log.h"
#include "checkpoint/hub_cache.h"
#include "checkpoint/hub_download.h"
#include "checkpoint/shard_index.h"
#include "checkpoint/weight_files.h"

namespace causeway {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kConfigFile = "config.json";

// Fetched where the model has them.
constexpr std::string_view kCompanionFiles[] = {"generation_config.json", "preprocessor_config.json",
                                                "tokenizer.json",         "tokenizer_config.json",
                                                "tiktoken.model",         "chat_template.jinja"};

struct HubModel {
  std::string id;
  std::string revision;
};

bool is_present(const fs::path& path) {
  std::error_code error;
  return fs::exists(path, error);
}

// The hub's rule for the name of an owner or a repository.
bool is_hub_name(std::string_view name) {
  const auto is_word = [](char letter) {
    return std::isalnum(static_cast<unsigned char>(letter)) != 0 || letter == '_';
  };
  return !name.empty() && is_word(name.front()) && is_word(name.back()) &&
         name.find("--") == std::string_view::npos && std::ranges::all_of(name, [&](char letter) {
           return is_word(letter) || letter == '-' || letter == '.';
         });
}

// NAME or OWNER/NAME, then an optional @REVISION. The address of the model's web page also works.
std::optional<HubModel> parse_hub_model(std::string_view text) {
  constexpr std::string_view kWebsite = "https://huggingface.co/";
  if (text.starts_with(kWebsite)) text.remove_prefix(kWebsite.size());
  const size_t at = text.find('@');
  const std::string_view id = text.substr(0, at);
  const std::string_view revision = at == std::string_view::npos ? "main" : text.substr(at + 1);
  const size_t slash = id.find('/');
  const bool is_valid = is_hub_name(id.substr(0, slash)) &&
                        (slash == std::string_view::npos || is_hub_name(id.substr(slash + 1))) &&
                        stays_inside_folder(revision);
  if (!is_valid) return std::nullopt;
  return HubModel{std::string(id), std::string(revision)};
}

fs::path check_local_folder(const fs::path& folder) {
  if (!fs::is_directory(folder)) {
    throw Error(fmt::format(
        "{} is a file: name the folder that holds config.json and the safetensors weights", folder.string()));
  }
  if (std::ranges::count(list_folder(folder), kConfigFile) == 0) {
    const char* advice =
        is_present(folder / "snapshots") ? ": name one of the folders in its snapshots/" : "";
    throw Error(fmt::format("{} has no config.json{}", folder.string(), advice));
  }
  return folder;
}

// Throws unless the cache has all that the caller wants.
fs::path find_in_cache(const HubCache& cache, const HubModel& model, bool want_weights) {
  const std::optional<std::string> commit = cache.find_commit(model.revision);
  if (!commit || !is_present(cache.snapshot(*commit) / kConfigFile)) throw Error("it is not in the cache");
  fs::path folder = cache.snapshot(*commit);
  if (want_weights && choose_weights_file(list_folder(folder), "its copy in the cache") == kShardIndexFile) {
    require_shards(folder, read_shard_index(folder / kShardIndexFile));
  }
  return folder;
}

const HubFile& require_file(const HubListing& listing, std::string_view path) {
  const HubFile* file = listing.find(path);
  if (file == nullptr) throw Error(fmt::format("its repository has no {}", path));
  return *file;
}

const HubFile& first_weights_file(const HubListing& listing) {
  std::vector<std::string> top_level;
  for (const HubFile& file : listing.files) {
    if (file.path.find('/') == std::string::npos) top_level.push_back(file.path);
  }
  return require_file(listing, choose_weights_file(top_level, "its repository"));
}

fs::path download(const HubSettings& settings, const HubCache& cache, const HubModel& model,
                  bool want_weights, int attempts) {
  const HubListing listing = list_hub_files(settings, model.id, model.revision, attempts);
  fs::path folder = cache.snapshot(listing.commit);
  const HubFile* weights = want_weights ? &first_weights_file(listing) : nullptr;
  const HubFile& config = require_file(listing, kConfigFile);

  std::vector<HubFile> companions;
  for (const std::string_view name : kCompanionFiles) {
    if (const HubFile* file = listing.find(name)) companions.push_back(*file);
  }
  download_files(settings, listing, companions);
  // Offline, nothing says which companions exist. Coming after them, config.json vouches for them.
  download_files(settings, listing, {config});

  if (weights != nullptr) download_files(settings, listing, {*weights});
  if (weights != nullptr && weights->path == kShardIndexFile) {
    std::vector<HubFile> shards;
    for (const IndexedShard& shard : read_shard_index(folder / kShardIndexFile)) {
      shards.push_back(require_file(listing, shard.file));
    }
    download_files(settings, listing, shards);
  }
  // An interrupted update leaves the revision at the snapshot that is whole.
  if (want_weights || !cache.find_commit(model.revision)) cache.record_commit(model.revision, listing.commit);
  return folder;
}

fs::path fetch(const HubModel& model, bool want_weights) {
  const HubSettings settings = HubSettings::from_environment();
  const HubCache cache(settings, model.id);
  std::optional<fs::path> cached;
  try {
    cached = find_in_cache(cache, model, want_weights);
  } catch (const Error& error) {
    if (settings.offline) {
      throw Error(fmt::format("HF_HUB_OFFLINE is set and {} (the cache is {})", error.what(),
                              settings.cache.string()));
    }
  }
  if (settings.offline) return *cached;

  try {
    // With a copy to fall back on, start-up does not wait for the hub to recover.
    return download(settings, cache, model, want_weights, cached ? 1 : 3);
  } catch (const Error& error) {
    if (!cached) throw;
    log_warning("using the cached copy of {}, revision {}: {}", model.id, cached->filename().string(),
                error.what());
    return *cached;
  }
}

}  // namespace

fs::path resolve_model(std::string_view name_or_folder, bool want_weights) {
  const fs::path local = expand_home(name_or_folder);
  std::error_code cause;
  if (fs::exists(fs::status(local, cause))) return check_local_folder(local);

  const std::optional<HubModel> model = parse_hub_model(name_or_folder);
  if (!model) {
    throw Error(
        fmt::format("cannot open the folder \"{}\": {}; nor is that a Hugging Face id such as owner/name",
                    name_or_folder, cause.message()));
  }
  try {
    return fetch(*model, want_weights);
  } catch (const Error& error) {
    throw Error(
        fmt::format("{} is not a folder, and cannot be had from the hub: {}", name_or_folder, error.what()));
  }
}

}  // namespace causeway
