#pragma once

#include <memory>
#include <utility>

#include "ops/backend.h"

namespace causeway {

// Passes every call to a real back end. A test derives from it to change a few.
class ForwardingBackend : public ops::Backend {
 public:
  explicit ForwardingBackend(std::unique_ptr<ops::Backend> real) : real_(std::move(real)) {}

  std::unique_ptr<ops::Event> create_event() override { return real_->create_event(); }
  const ops::DeviceInfo& info() const override { return real_->info(); }
  int64_t free_bytes() const override { return real_->free_bytes(); }
  ops::Buffer allocate(int64_t bytes) override { return real_->allocate(bytes); }
  ops::Buffer allocate_staging(int64_t bytes) override { return real_->allocate_staging(bytes); }
  int64_t allocation_count() const override { return real_->allocation_count(); }
  int64_t scratch_bytes(const ops::WorkLimits& limits) const override { return real_->scratch_bytes(limits); }
  void reserve_scratch(const ops::WorkLimits& limits) override { real_->reserve_scratch(limits); }
  void upload(std::byte* to, const void* from, int64_t bytes) override { real_->upload(to, from, bytes); }
  void download(void* to, const std::byte* from, int64_t bytes) override { real_->download(to, from, bytes); }
  void fill_bytes(std::byte* to, uint8_t value, int64_t bytes) override {
    real_->fill_bytes(to, value, bytes);
  }
  std::unique_ptr<ops::Graph> capture(std::function<void()> run) override {
    return real_->capture(std::move(run));
  }
  DType weight_dtype(DType stored) const override { return real_->weight_dtype(stored); }
  int64_t weight_bytes(const ops::Weight& weight) const override { return real_->weight_bytes(weight); }
  int64_t expert_bytes(const ops::ExpertWeights& weights) const override {
    return real_->expert_bytes(weights);
  }
  void write_weight(const ops::Weight& weight, int64_t first_row, const HostMatrix& rows) override {
    real_->write_weight(weight, first_row, rows);
  }
  void write_expert(const ops::ExpertWeights& weights, int32_t index,
                    const ops::StoredExpert& expert) override {
    real_->write_expert(weights, index, expert);
  }
  void randomise_weight(const ops::Weight& weight, uint64_t seed, float deviation) override {
    real_->randomise_weight(weight, seed, deviation);
  }
  void randomise_experts(const ops::ExpertWeights& weights, uint64_t seed) override {
    real_->randomise_experts(weights, seed);
  }
  void randomise(const Matrix& matrix, uint64_t seed, float deviation) override {
    real_->randomise(matrix, seed, deviation);
  }
  void begin_step(const ops::BeginStepArgs& args) override { real_->begin_step(args); }
  void embed(const ops::EmbedArgs& args) override { real_->embed(args); }
  void rms_norm(const ops::RmsNormArgs& args) override { real_->rms_norm(args); }
  void mix_norm(const ops::MixNormArgs& args) override { real_->mix_norm(args); }
  void linear(const ops::LinearArgs& args) override { real_->linear(args); }
  void activate(const ops::ActivateArgs& args) override { real_->activate(args); }
  void route(const ops::RouteArgs& args) override { real_->route(args); }
  void experts(const ops::ExpertsArgs& args) override { real_->experts(args); }
  void kda(const ops::KdaArgs& args) override { real_->kda(args); }
  void mla(const ops::MlaArgs& args) override { real_->mla(args); }
  void gqa(const ops::GqaArgs& args) override { real_->gqa(args); }
  void all_reduce(const ops::AllReduceArgs& args) override { real_->all_reduce(args); }
  void all_gather(const ops::AllGatherArgs& args) override { real_->all_gather(args); }
  void gather_outputs(const ops::GatherOutputsArgs& args) override { real_->gather_outputs(args); }
  void sample(const ops::SampleArgs& args) override { real_->sample(args); }
  void copy(const ops::CopyArgs& args) override { real_->copy(args); }
  void mla_absorb(const ops::MlaAbsorbArgs& args) override { real_->mla_absorb(args); }
  void mla_partial(const ops::MlaPartialArgs& args) override { real_->mla_partial(args); }
  void mla_merge(const ops::MlaMergeArgs& args) override { real_->mla_merge(args); }
  void verify(const ops::VerifyArgs& args) override { real_->verify(args); }
  void kda_commit(const ops::KdaCommitArgs& args) override { real_->kda_commit(args); }
  void begin_draft(const ops::BeginDraftArgs& args) override { real_->begin_draft(args); }
  void window_attention(const ops::WindowAttentionArgs& args) override { real_->window_attention(args); }
  void propose(const ops::ProposeArgs& args) override { real_->propose(args); }
  void propose_ngram(const ops::ProposeNgramArgs& args) override { real_->propose_ngram(args); }
  void add_positions(const ops::AddPositionsArgs& args) override { real_->add_positions(args); }
  void image_attention(const ops::ImageAttentionArgs& args) override { real_->image_attention(args); }
  void gelu(const ops::GeluArgs& args) override { real_->gelu(args); }
  void reduce_scatter(const ops::ReduceScatterArgs& args) override { real_->reduce_scatter(args); }
  void all_to_all(const ops::AllToAllArgs& args) override { real_->all_to_all(args); }
  void hand_over(const ops::HandOverArgs& args) override { real_->hand_over(args); }
  void gather_and_route(const ops::AllGatherArgs& gather, const ops::RouteArgs& routing,
                        const ops::ActivateArgs& activation) override {
    real_->gather_and_route(gather, routing, activation);
  }
  void experts_and_norm(const ops::ExpertsArgs& products, const ops::RmsNormArgs& norm) override {
    real_->experts_and_norm(products, norm);
  }
  void connect(const ops::Place& place, ops::Peers* peers) override { real_->connect(place, peers); }

 private:
  std::unique_ptr<ops::Backend> real_;
};

}  // namespace causeway
