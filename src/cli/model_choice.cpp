#include "cli/model_choice.h"

#include <cstdlib>
#include <vector>

#include "checkpoint/hub.h"
#include "doctor/start_up_check.h"
#include "engine/engine.h"
#include "engine/start_up.h"
#include "ranks/job.h"
#include "ranks/launcher.h"

namespace causeway::cli {
namespace {

DraftKind draft_kind(const std::string& draft) {
  if (draft.empty()) return DraftKind::kNone;
  return draft == "ngram" ? DraftKind::kNgram : DraftKind::kModel;
}

FetchedModel resolve(const ModelChoice& choice, bool want_weights) {
  FetchedModel model{resolve_model(choice.name, want_weights), choice.engine};
  DraftOptions& draft = model.engine.draft;
  draft.kind = draft_kind(choice.draft);
  if (draft.kind == DraftKind::kModel) draft.folder = resolve_model(choice.draft, want_weights);
  return model;
}

// From the configs alone, so that a mistake shows before ranks start or weights download.
void check_configs(const ModelChoice& choice) {
  FetchedModel model = resolve(choice, /*want_weights=*/false);
  model.engine.load_format = LoadFormat::kDummy;
  open_source(model.folder, model.engine, {model.engine.layout});
}

int32_t usable_gpus(const BackendOptions& options) {
  return options.device == DeviceChoice::kCpu || options.float32 ? 0 : gpu_count();
}

}  // namespace

void ModelChoice::run(const std::function<void(ranks::Job&)>& lead) const {
  const ops::Layout& layout = engine.layout;
  const int32_t launched = ranks::launched_ranks();
  if (launched == 1 && layout.ranks() == 1) {
    ranks::Job alone;
    lead(alone);
    return;
  }
  if (launched == 1) {
    check_configs(*this);
    std::exit(ranks::launch_ranks(layout.ranks()));
  }

  ranks::Job job(layout, usable_gpus(engine.backend), engine.start_up_seconds);
  job.guard([&] {
    if (job.is_leader()) {
      lead(job);
    } else {
      const FetchedModel model = fetch(job);
      follow_engine(model.folder, model.engine, open_checked_device(job), job);
    }
    job.leave();
  });
}

FetchedModel ModelChoice::fetch(ranks::Job& job) const {
  const int32_t fetcher = job.seat().host_leader;
  FetchedModel model{.engine = engine};
  model.engine.draft.kind = draft_kind(draft);
  if (job.place().rank == fetcher) {
    if (job.size() > 1 || model.engine.draft.kind == DraftKind::kModel) check_configs(*this);
    model = resolve(*this, engine.load_format != LoadFormat::kDummy);
  }

  std::string folder = model.folder;
  std::string draft_folder = model.engine.draft.folder;
  const std::vector<ranks::Bytes> found = job.gather(ranks::Writer()(folder, draft_folder).take());
  ranks::Reader{found[fetcher]}(folder, draft_folder);
  model.folder = folder;
  model.engine.draft.folder = draft_folder;
  return model;
}

std::unique_ptr<ops::Backend> ModelChoice::open_checked_device(const ranks::Job& job) const {
  return job.watch().bound("opening and checking its device", engine.start_up_seconds, [&] {
    std::unique_ptr<ops::Backend> backend = open_device(engine.backend, job.seat());
    doctor::check_at_start_up(*backend);
    return backend;
  });
}

}  // namespace causeway::cli
