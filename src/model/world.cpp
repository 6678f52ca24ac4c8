#include "model/world.h"

#include <utility>

namespace causeway::model {
namespace {

using ops::Group;

int64_t bytes_of(const Matrix& matrix) { return matrix.rows * matrix.cols * size_of(matrix.dtype); }

}  // namespace

Traffic& Traffic::operator+=(const Traffic& more) {
  peer_collectives += more.peer_collectives;
  nccl_collectives += more.nccl_collectives;
  wire_bytes += more.wire_bytes;
  cross_node_collectives += more.cross_node_collectives;
  cross_node_bytes += more.cross_node_bytes;
  hand_over_bytes += more.hand_over_bytes;
  return *this;
}

World::World(const ops::Place& place, const Device& device, std::optional<StandIns> stand_ins)
    : place_(place), device_(device), stand_ins_(std::move(stand_ins)) {}

void World::begin_step() {
  traffic_ = {};
  if (stand_ins_) stand_ins_->rewind();
}

void World::all_reduce(const Matrix& values) {
  if (place_.size(Group::kTensor) == 1) return;
  count(Group::kTensor, bytes_of(values), 2);
  device_.backend().all_reduce({.values = values, .stand_in = stand_in(values)});
}

ops::Reduction World::reduction(const Matrix& values) {
  if (place_.size(Group::kTensor) == 1) return {};
  count(Group::kTensor, bytes_of(values), 2);
  return {.pending = true, .stand_in = stand_in(values)};
}

void World::reduce_scatter(const Matrix& in, const Matrix& out) {
  count(Group::kTensor, bytes_of(in), 1);
  device_.backend().reduce_scatter({.in = in, .out = out, .stand_in = stand_in(out)});
}

void World::all_gather(Group group, ops::Axis axis, const ops::Transfer& first, const ops::Transfer& second) {
  device_.backend().all_gather(gathering(group, axis, first, second));
}

ops::AllGatherArgs World::gathering(Group group, ops::Axis axis, const ops::Transfer& first,
                                    const ops::Transfer& second) {
  return {.group = group, .axis = axis, .transfers = prepare(group, first, second)};
}

void World::all_to_all(const ops::Transfer& first, const ops::Transfer& second) {
  device_.backend().all_to_all({.transfers = prepare(Group::kContext, first, second)});
}

void World::hand_over(ops::HandOverArgs::Direction direction, const std::array<Matrix, 3>& values) {
  if (direction == ops::HandOverArgs::Direction::kSend) {
    for (const Matrix& matrix : values) traffic_.hand_over_bytes += bytes_of(matrix);
  }
  device_.backend().hand_over({.direction = direction, .values = values});
}

Matrix World::stand_in(const Matrix& like) {
  return stand_ins_ && !like.empty() ? stand_ins_->take_like(like) : Matrix{};
}

ops::Transfers World::prepare(Group group, const ops::Transfer& first, const ops::Transfer& second) {
  count(group, bytes_of(first.out) + bytes_of(second.out), 1);
  return {{{first.in, first.out, stand_in(first.out)}, {second.in, second.out, stand_in(second.out)}}};
}

// A rank sends all but its own part of the whole: twice in an all-reduce, and otherwise once.
void World::count(Group group, int64_t whole_bytes, int32_t crossings) {
  const int32_t ranks = place_.size(group);
  const int64_t sent = crossings * whole_bytes * (ranks - 1) / ranks;
  const bool is_within_node = place_.layout.is_within_node(group);
  const bool is_peer = is_within_node && whole_bytes <= ops::kPeerMemoryBytes;
  traffic_ += {.peer_collectives = is_peer ? 1 : 0,
               .nccl_collectives = is_peer ? 0 : 1,
               .wire_bytes = sent,
               .cross_node_collectives = is_within_node ? 0 : 1,
               .cross_node_bytes = is_within_node ? 0 : sent};
}

}  // namespace causeway::model
