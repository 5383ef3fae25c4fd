#include "runtime/models/layers.h"

#include <algorithm>
#include <cmath>

#include "convert/graph/transforms.h"
#include "convert/models/decoder.h"
#include "runtime/store/expert_cache.h"

namespace kconv {
namespace {

WeightPtr optional_bias(Loader& loader, const std::string& module, size_t size) {
  return loader.has(module + ".bias") ? loader.weight(module + ".bias", {size}) : nullptr;
}

// From two tensors, or from one that has each expert's gate and then its up rows.
void load_gate_and_up(Loader& loader, const std::string& block, size_t inputs,
                      RoutedExperts& experts) {
  const std::string name = block + "ffn_gate_up_exps.weight";
  if (!loader.has(name)) {
    experts.gate = loader.weight(experts.names[0], {experts.count, experts.width, inputs});
    experts.up = loader.weight(experts.names[1], {experts.count, experts.width, inputs});
    return;
  }
  const TensorPtr fused = loader.tensor(name, {experts.count, 2 * experts.width, inputs});
  const auto half = [&](size_t first) {
    return loader.backend().load(name, slice_groups(fused, experts.count, first, experts.width));
  };
  experts.gate = half(0);
  experts.up = half(experts.width);
  // An imatrix has one entry for the tensor.
  experts.names[0] = name;
  experts.names[1].clear();
}

}  // namespace

Linear::Linear(Loader& loader, const std::string& module, size_t outputs, size_t inputs)
    : backend_(&loader.backend()),
      outputs_(outputs),
      weight_(loader.weight(module + ".weight", {outputs, inputs})),
      bias_(optional_bias(loader, module, outputs)) {}

Activations Linear::operator()(View in) const {
  Activations out = backend_->allocate(in.tokens, outputs_);
  backend_->multiply(*weight_, in, out);
  if (bias_) backend_->add_bias(*bias_, out);
  return out;
}

Norm::Norm(Loader& loader, const std::string& module, size_t width, float epsilon)
    : backend_(&loader.backend()),
      epsilon_(epsilon),
      gain_(loader.weight(module + ".weight", {width})),
      bias_(optional_bias(loader, module, width)) {}

void Norm::apply(View in, View out) const {
  backend_->normalize(in, *gain_, epsilon_, bias_ != nullptr, out);
  if (bias_) backend_->add_bias(*bias_, out);
}

Activations Norm::operator()(View in) const {
  Activations out = backend_->allocate(in.tokens, in.width);
  apply(in, out);
  return out;
}

GatedFeedForward::GatedFeedForward(Loader& loader, const std::string& block,
                                   const std::string& suffix, size_t width, Gating gating)
    : backend_(&loader.backend()),
      gating_(gating),
      gate_(loader, block + "ffn_gate" + suffix, width, loader.size("embedding_length")),
      up_(loader, block + "ffn_up" + suffix, width, loader.size("embedding_length")),
      down_(loader, block + "ffn_down" + suffix, loader.size("embedding_length"), width) {}

void GatedFeedForward::add(View in, View sum) const {
  for_each_slice(in.tokens, [&](size_t first, size_t count) {
    const Activations gated = gate_(in.rows(first, count));
    backend_->apply_gating(gating_, gated, up_(in.rows(first, count)));
    backend_->add(down_(gated), sum.rows(first, count));
  });
}

Past make_attention_past(Backend& backend, size_t context, size_t key_heads, size_t width) {
  return {backend.make_cache(CacheKind::kKeys, context, key_heads, width),
          backend.make_cache(CacheKind::kValues, context, key_heads, width)};
}

Activations self_attention(Backend& backend, const Past& past, size_t position, View queries,
                           View keys, View values, float score_scale, size_t window) {
  backend.remember(keys, position, *past.keys);
  backend.remember(values, position, *past.values);
  Activations mixed = backend.allocate(queries.tokens, queries.heads * values.width);
  backend.attend({queries, position, *past.keys, past.values.get(),
                  score_scale / std::sqrt(static_cast<float>(queries.width)), nullptr, window},
                 mixed.split(queries.heads));
  return mixed;
}

std::string block_name(size_t layer) { return "blk." + std::to_string(layer) + "."; }

std::optional<RoutedExperts> load_experts(Loader& loader, size_t layer, size_t inputs,
                                          Gating gating) {
  const std::string block = block_name(layer);
  if (!loader.has(block + "ffn_gate_inp.weight")) return std::nullopt;
  // Only sigmoids come with a bias. llama.cpp's converter omits the key if the config names none.
  const bool has_bias = loader.has(block + "exp_probs_b.bias");
  // In these keys, 0 is as good as absent.
  uint64_t function = loader.count("expert_gating_func", 0);
  if (function == 0) function = has_bias ? kSigmoidGating : kSoftmaxGating;
  const size_t groups = std::max<size_t>(loader.count("expert_group_count", 0), 1);
  const float scale = loader.real("expert_weights_scale", 0);
  loader.expect(function == kSigmoidGating || function == kSoftmaxGating, "expert_gating_func");
  const size_t count = loader.size("expert_count");
  RoutedExperts experts{
      .router =
          loader.weight(block + "ffn_gate_inp.weight", {count, loader.size("embedding_length")}),
      .bias = has_bias || function == kSigmoidGating
                  ? loader.weight(block + "exp_probs_b.bias", {count})
                  : nullptr,
      .cache = loader.experts(),
      .layer = static_cast<uint32_t>(layer),
      .names = {block + "ffn_gate_exps.weight", block + "ffn_up_exps.weight",
                block + "ffn_down_exps.weight"},
      .count = count,
      .width = loader.size("expert_feed_forward_length", loader.count("feed_forward_length", 0)),
      .gating = gating,
      .used = loader.size("expert_used_count"),
      .groups = groups,
      .used_groups = groups == 1 ? 1 : loader.size("expert_group_used_count", 1),
      .normalizes = loader.flag("expert_weights_norm", false),
      .scale = scale == 0 ? 1 : scale,
      .is_softmax = function == kSoftmaxGating};
  loader.expect(count % experts.groups == 0 && experts.used_groups <= experts.groups,
                "expert_group_count");
  loader.expect(experts.used <= count / experts.groups * experts.used_groups, "expert_used_count");
  if (experts.cache != nullptr) {
    const Spine& spine = experts.cache->spine();
    loader.expect(layer >= spine.geometry.first_layer, "leading_dense_block_count");
    loader.expect(spine.gate_shape == Shape{experts.width, inputs}, "expert_feed_forward_length");
    return experts;
  }
  load_gate_and_up(loader, block, inputs, experts);
  experts.down = loader.weight(experts.names[2], {count, inputs, experts.width});
  return experts;
}

GatedFeedForward load_feed_forward(Loader& loader, size_t layer, bool has_experts, Gating gating) {
  if (!has_experts) {
    return {loader, block_name(layer), "", loader.size("feed_forward_length"), gating};
  }
  return {loader, block_name(layer), "_shexp",
          loader.size("expert_feed_forward_length") * loader.size("expert_shared_count"), gating};
}

Decoder::Decoder(Loader& loader, float epsilon)
    : backend_(loader.backend()),
      layer_count_(loader.layer_count()),
      hidden_(loader.size("embedding_length")),
      vocabulary_size_(loader.vocabulary_size()),
      embedding_(loader.weight("token_embd.weight", {loader.vocabulary_size(), hidden_})),
      norm_(loader, "output_norm", hidden_, epsilon),
      head_(loader, loader.has("output.weight") ? "output" : "token_embd", loader.vocabulary_size(),
            hidden_) {}

}  // namespace kconv
