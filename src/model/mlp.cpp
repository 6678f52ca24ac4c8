#include "model/mlp.h"

namespace causeway::model {

Mlp::Mlp(const Loading& loading, const Module& module) : activation_(loading.config.activation) {
  const int64_t hidden = loading.config.hidden;
  const int64_t inner = loading.config.mlp_inner;
  const Range mine = loading.shard.slice(inner, kWidthUnit, "intermediate_size");
  gate_and_up_ = loading.weights.matrix({module.weight("gate_proj", {inner, hidden}).only_rows(mine),
                                         module.weight("up_proj", {inner, hidden}).only_rows(mine)});
  down_ = loading.weights.matrix({module.weight("down_proj", {hidden, inner}).only_cols(mine)});

  loading.demands.fit(Temporary::kProjected, gate_and_up_.rows);
  loading.demands.fit(Temporary::kInner, down_.cols);
}

void Mlp::run(Pass& pass, const Matrix& x) const {
  const Matrix inner = pass.temporary(Temporary::kInner, down_.cols);
  pass.backend().activate(
      activation_of(pass.linear(x, gate_and_up_, Temporary::kProjected), activation_, inner));
  pass.add_feed_forward(inner, down_);
}

}  // namespace causeway::model
