#include "runtime/models/layers.h"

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
                                   const std::string& suffix, size_t width)
    : backend_(&loader.backend()),
      gate_(loader, block + "ffn_gate" + suffix, width, loader.size("embedding_length")),
      up_(loader, block + "ffn_up" + suffix, width, loader.size("embedding_length")),
      down_(loader, block + "ffn_down" + suffix, loader.size("embedding_length"), width) {}

Activations GatedFeedForward::operator()(View in) const {
  const Activations gated = gate_(in);
  backend_->swiglu(gated, up_(in));
  return down_(gated);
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
