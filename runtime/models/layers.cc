#include "runtime/models/layers.h"

#include "convert/models/decoder.h"
#include "runtime/store/expert_cache.h"

namespace kconv {
namespace {

WeightPtr optional_bias(Loader& loader, const std::string& module, size_t size) {
  return loader.has(module + ".bias") ? loader.weight(module + ".bias", {size}) : nullptr;
}

}  // namespace

Linear::Linear(Loader& loader, const std::string& module, size_t outputs, size_t inputs)
    : backend_(&loader.backend()),
      outputs_(outputs),
      weight_(loader.weight(module + ".weight", {outputs, inputs})),
      bias_(optional_bias(loader, module, outputs)) {}

void Linear::apply(View in, View out) const {
  backend_->multiply(*weight_, in, out);
  if (bias_) backend_->add_bias(*bias_, out);
}

Activations Linear::operator()(View in) const {
  Activations out = backend_->allocate(in.tokens, outputs_);
  apply(in, out);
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

Activations GatedFeedForward::operator()(View in) const {
  const Activations gated = gate_(in);
  backend_->apply_gating(gating_, gated, up_(in));
  return down_(gated);
}

std::string block_name(size_t layer) { return "blk." + std::to_string(layer) + "."; }

std::optional<RoutedExperts> load_experts(Loader& loader, size_t layer, size_t inputs,
                                          Gating gating) {
  const std::string block = block_name(layer);
  if (!loader.has(block + "ffn_gate_inp.weight")) return std::nullopt;
  loader.expect(loader.count("expert_gating_func", 1) == kSigmoidGating, "expert_gating_func");
  const size_t count = loader.size("expert_count");
  RoutedExperts experts{.router = loader.weight(block + "ffn_gate_inp.weight",
                                                {count, loader.size("embedding_length")}),
                        .bias = loader.weight(block + "exp_probs_b.bias", {count}),
                        .cache = loader.experts(),
                        .layer = static_cast<uint32_t>(layer),
                        .width = loader.size("expert_feed_forward_length"),
                        .gating = gating,
                        .used = loader.size("expert_used_count"),
                        .groups = loader.size("expert_group_count", 1),
                        .used_groups = loader.size("expert_group_used_count", 1),
                        .normalizes = loader.flag("expert_weights_norm", false),
                        .scale = loader.real("expert_weights_scale", 1)};
  loader.expect(count % experts.groups == 0 && experts.used_groups <= experts.groups,
                "expert_group_count");
  loader.expect(experts.used <= count / experts.groups * experts.used_groups, "expert_used_count");
  if (experts.cache != nullptr) {
    const Spine& spine = experts.cache->spine();
    loader.expect(layer >= spine.geometry.first_layer, "leading_dense_block_count");
    loader.expect(spine.gate_shape == Shape{experts.width, inputs}, "expert_feed_forward_length");
    return experts;
  }
  experts.gate = loader.weight(block + "ffn_gate_exps.weight", {count, experts.width, inputs});
  experts.up = loader.weight(block + "ffn_up_exps.weight", {count, experts.width, inputs});
  experts.down = loader.weight(block + "ffn_down_exps.weight", {count, inputs, experts.width});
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
      hidden_(loader.size("embedding_length")),
      embedding_(loader.weight("token_embd.weight", {loader.vocabulary_size(), hidden_})),
      norm_(loader, "output_norm", hidden_, epsilon),
      head_(loader, loader.has("output.weight") ? "output" : "token_embd", loader.vocabulary_size(),
            hidden_) {}

Activations Decoder::embed(std::span<const Token> tokens) const {
  Activations states = backend_.allocate(tokens.size(), hidden_);
  backend_.look_up(*embedding_, tokens, states);
  return states;
}

}  // namespace kconv
