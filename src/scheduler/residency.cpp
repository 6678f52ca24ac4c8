#include "scheduler/residency.h"

#include <algorithm>
#include <utility>

#include "base/error.h"

namespace causeway {
namespace {

// A request waits for another's prefill only if that saves it this many tokens.
constexpr int32_t kTokensWorthWaitingFor = 2 * kRecomputedTokens;

// A shorter text is computed again in less time than its state is copied.
constexpr int32_t kShortestTip = ops::kSnapshotStep;

Origin origin_of(const OpenRequest& request, int32_t tokens) {
  return {request.id, request.sequence.proven_length() >= tokens};
}

}  // namespace

Remains remains_of(const OpenRequest& request) {
  const Running& running = *request.running;
  const int32_t known = request.sequence.known_length();
  return {std::min(running.fed, known), running.fed <= known && running.verify_rows_in_flight == 0};
}

Residency::Residency(const SchedulerLimits& limits, std::deque<StepRecord>& in_flight, SchedulerStats& totals)
    : limits_(limits),
      in_flight_(in_flight),
      totals_(totals),
      pool_(limits.cache),
      cache_(pool_),
      features_(limits.feature_rows) {}

void Residency::set_gauges(SchedulerStats& stats) const {
  const PagePool& pages = pool_.pages();
  stats.running = std::ssize(running_);
  stats.waiting = std::ssize(waiting_);
  stats.pages_used = pages.size() - pages.unused_pages();
  stats.pages_cached = pages.unused_pages() - pages.free_pages();
  stats.pages_free = pages.free_pages();
  stats.cache_usage = static_cast<double>(stats.pages_used) / pages.size();
  stats.host_pages_free = cache_.host_pages().free_pages();
  stats.host_pages_cached = cache_.host_pages().size() - stats.host_pages_free;
  stats.slots_free = pool_.free_slots();
  stats.slots_used = limits_.cache.slots - stats.slots_free;
}

void Residency::remove(OpenRequest& request, const Remains& remains) {
  waiting_.erase(request.id);
  if (!request.running) return;
  if (limits_.prefix_cache) store_remains(request, remains);
  if (request.running->feature_row) features_.release(*request.running->feature_row);
  features_.forget(request.id);
  request.running.reset();
  std::erase(running_, &request);
  ++releases_;
}

// The lease's own state becomes the snapshot, so this takes no page and no copy.
void Residency::store_remains(OpenRequest& request, const Remains& remains) {
  for (StepRecord& step : in_flight_) {
    std::erase_if(step.snapshots, [&](const PendingSnapshot& snapshot) {
      if (snapshot.request != request.id) return false;
      if (snapshot.position && *snapshot.position <= remains.tokens) store(request, snapshot);
      return true;
    });
  }

  const Running& running = *request.running;
  if (limits_.cache.snapshot_pages() == 0 || (remains.has_state && remains.tokens >= kShortestTip)) {
    cache_.store(request.sequence.key(remains.tokens), running.lease.token_pages(),
                 running.lease.snapshot_pages(), origin_of(request, remains.tokens), Worth::kTip);
  } else if (remains.tokens > 0) {
    // The latest snapshot may lie past a stop string.
    const size_t count = std::min<size_t>(running.stored.size(), request.sequence.has_stop_strings() ? 2 : 1);
    for (const int32_t position : std::span(running.stored).last(count)) {
      cache_.make_tip(request.sequence.key(position));
    }
  }
}

// Strictly in order, so that a long prompt is not starved by short ones. Only a request that waits for
// another's prefill is passed.
void Residency::admit(StepPlan& plan) {
  for (auto next = waiting_.begin(); next != waiting_.end() && pool_.free_slots() > 0;) {
    OpenRequest& request = *next->second;
    // A token drawn just before a preemption has to reach the host: the new slot does not hold it.
    if (request.sequence.awaits_results() || request.refused_at == releases_) return;
    switch (is_following(request) ? Admission::kFollows : try_to_start(request, plan)) {
      case Admission::kStarted:
        next = waiting_.erase(next);
        break;
      case Admission::kFollows:
        ++next;
        break;
      case Admission::kNoRoom:
        request.refused_at = releases_;
        return;
    }
  }
}

// A request takes the pages for its whole text at once, and so is never preempted for its own prefill.
Residency::Admission Residency::try_to_start(OpenRequest& request, StepPlan& plan) {
  Sequence& sequence = request.sequence;
  const CacheKey key = sequence.key(limits_.prefix_cache ? sequence.next_output() : 0);
  PrefixHit hit = cache_.find(key);
  if (find_leader(request, hit.tokens)) return Admission::kFollows;
  if (!has_room_for(sequence, hit)) {
    if (!running_.empty()) return Admission::kNoRoom;
    hit = cache_.find({});  // the pool cannot hold both the sequence and what it would be copied from
  }

  const int32_t start = std::max(hit.tokens, std::exchange(request.skipped_tokens, 0));
  const Fork fork = cache_.find_fork(key);
  Running& running = request.running.emplace(
      Running{.lease = cache_.resume(key, hit, sequence.prefill_length(), plan.copies_before),
              .first_step = plan.number,
              .fed = start,
              .completed = start});
  running_.insert(std::ranges::upper_bound(running_, request.id, {}, &OpenRequest::id), &request);
  if (limits_.prefix_cache) {
    running.snapshots.emplace(limits_.cache, sequence.key(sequence.prompt_length()).symbols, start, fork);
    running.snapshots->add_preamble(sequence.preamble_tokens());
  }
  if (hit.tokens > 0) running.stored.push_back(hit.tokens);

  sequence.count_prompt_tokens(start);
  if (!request.cached_tokens) {
    request.cached_tokens = hit.tokens;
    started_.push_back(request.id);
    totals_.prefix_queried_tokens += limits_.prefix_cache ? sequence.prompt_length() : 0;
    totals_.prefix_hit_tokens += hit.tokens;
    totals_.host_hit_tokens += hit.host_tokens;
  }
  return Admission::kStarted;
}

// Whether, with the sequence admitted, every sequence could still take one more page. If so, no preemption is
// needed for a while. The sources of its copies are held only until then.
bool Residency::has_room_for(const Sequence& sequence, const PrefixHit& hit) const {
  const CacheShape& shape = limits_.cache;
  const int32_t now = shape.pages_for(sequence.prefill_length());
  const int32_t soon = std::min(now + 1, shape.pages_for(sequence.final_fed())) + growing_sequences();
  return std::max(now, soon - hit.on_device.size()) - hit.shared.size() <= pool_.pages().unused_pages();
}

int32_t Residency::growing_sequences() const {
  return static_cast<int32_t>(std::ranges::count_if(running_, [](const OpenRequest* request) {
    return request->running->lease.missing_for(request->sequence.final_fed()) > 0;
  }));
}

// Requests that arrive together often start alike, and only the first should compute what they share.
bool Residency::find_leader(OpenRequest& request, int32_t cached) {
  request.following.reset();
  const int32_t least = cached + kTokensWorthWaitingFor;
  if (!limits_.prefix_cache || request.sequence.next_output() < least) return false;
  const CacheKey own = request.sequence.key(request.sequence.next_output());

  for (OpenRequest* leader : running_) {
    Running& running = *leader->running;
    const int32_t length = leader->sequence.prompt_length() - 1;
    if (length < least || running.completed >= length) continue;
    // What is already cached may be long, so it is compared last.
    const CacheKey theirs = leader->sequence.key(length);
    const int32_t fork = cached + common_length(own.symbols.subspan(cached), theirs.symbols.subspan(cached));
    if (fork < least || own.salt != theirs.salt) continue;
    if (common_length(own.symbols.first(cached), theirs.symbols) < cached) continue;

    if (const auto position = running.snapshots->promise(fork, running.fed, running.completed)) {
      running.awaited = std::max(running.awaited, *position);
      request.following = {leader->id, *position};
      return true;
    }
  }
  return false;
}

bool Residency::is_following(const OpenRequest& request) const {
  if (!request.following) return false;
  const auto leader = std::ranges::lower_bound(running_, request.following->leader, {}, &OpenRequest::id);
  return leader != running_.end() && (*leader)->id == request.following->leader &&
         (*leader)->running->completed < request.following->position;
}

Residency::Growth Residency::grow(OpenRequest& request, int32_t tokens, StepPlan& plan) {
  const int32_t missing = request.running->lease.missing_for(tokens);
  if (missing == 0) return Growth::kDone;
  while (!cache_.make_room(missing, plan.copies_before)) {
    // A snapshot's pages can be evicted as soon as its step completes.
    const auto holds_pages = [](const PendingSnapshot& snapshot) { return snapshot.pages.size() > 0; };
    for (const StepRecord& step : in_flight_) {
      if (std::ranges::any_of(step.snapshots, holds_pages)) return Growth::kNotNow;
    }

    OpenRequest& youngest = *running_.back();
    const Remains remains = remains_of(youngest);
    if (limits_.prefix_cache && limits_.cache.snapshot_pages() > 0 && !remains.has_state) {
      return Growth::kAwaitsYoungest;
    }
    remove(youngest, remains);
    enqueue(youngest);
    ++totals_.preemptions;
    if (&youngest == &request) return Growth::kNotNow;
  }
  ensure(request.running->lease.grow_to(tokens), "pages that were freed can be taken");
  return Growth::kDone;
}

bool Residency::has_room_for_snapshot() const {
  const int32_t pages = limits_.cache.snapshot_pages();
  return pages == 0 || pages + growing_sequences() <= pool_.pages().unused_pages();
}

std::optional<PageList> Residency::take_snapshot_pages(StepPlan& plan) {
  if (!has_room_for_snapshot() || !cache_.make_room(limits_.cache.snapshot_pages(), plan.copies_before)) {
    ++totals_.snapshots_skipped;
    return std::nullopt;
  }
  PageList pages(pool_.pages());
  pages.add_free(limits_.cache.snapshot_pages());
  return pages;
}

void Residency::store(OpenRequest& request, const PendingSnapshot& snapshot) {
  Running& running = *request.running;
  const int32_t position = *snapshot.position;
  cache_.store(request.sequence.key(position), running.lease.token_pages(), snapshot.pages.pages(),
               origin_of(request, position), snapshot.worth);
  ++releases_;

  // Of a reply's snapshots, only the latest two are of use.
  std::vector<int32_t>& stored = running.stored;
  stored.push_back(position);
  if (stored.size() > 2 && stored[stored.size() - 3] >= request.sequence.prompt_length()) {
    cache_.drop_spare(request.sequence.key(stored[stored.size() - 3]));
    stored.erase(stored.end() - 3);
  }
}

}  // namespace causeway
