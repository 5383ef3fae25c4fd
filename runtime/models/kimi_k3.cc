// Kimi K3 and K3.1. The equations are in docs/kimi-k3-model.md.
#include "runtime/models/families.h"
#include "runtime/models/latent_attention.h"

namespace kconv {
namespace kimi_k3 {
namespace {

struct Sizes {
  explicit Sizes(const Loader& loader)
      : hidden(loader.size("embedding_length")),
        heads(loader.size("kda.head_count", loader.size("attention.head_count"))),
        head(loader.size("kda.head_dim")),
        taps(loader.size("ssm.conv_kernel")),
        narrow(loader.size("expert_latent_length")),
        block_layers(loader.size("attn_res.block_size")),
        epsilon(loader.real("attention.layer_norm_rms_epsilon")),
        lowest_log_decay(loader.real("kda.gate_lower_bound")),
        gating{loader.real("activation.situ_beta"), loader.real("activation.situ_linear_beta")} {}

  size_t channels() const { return heads * head; }

  size_t hidden, heads, head, taps, narrow, block_layers;
  float epsilon, lowest_log_decay;
  Gating gating;
};

Activations zeros(Backend& backend, size_t tokens, size_t width) {
  Activations values = backend.allocate(tokens, width);
  backend.clear(values);
  return values;
}

// A projection, and then a convolution over the last few tokens.
class ShortConvolution {
 public:
  ShortConvolution(Loader& loader, const std::string& block, const std::string& role,
                   const Sizes& n)
      : backend_(&loader.backend()),
        project_(loader, block + "attn_" + role, n.channels(), n.hidden),
        taps_(loader.weight(block + "ssm_conv1d_" + role + ".weight", {n.channels(), 1, n.taps})) {}

  Activations operator()(View in, View history) const {
    Activations values = project_(in);
    backend_->convolve(*taps_, history, values);
    return values;
  }

 private:
  Backend* backend_;
  Linear project_;
  WeightPtr taps_;
};

class DeltaAttention {
 public:
  DeltaAttention(Loader& loader, const std::string& block, const Sizes& n)
      : backend_(&loader.backend()),
        n_(n),
        query_(loader, block, "q", n),
        key_(loader, block, "k", n),
        value_(loader, block, "v", n),
        decay_down_(loader, block + "ssm_f_a", n.head, n.hidden),
        decay_up_(loader, block + "ssm_f_b", n.channels(), n.head),
        decay_bias_(loader.weight(block + "ssm_dt.bias", {n.channels()})),
        rates_(loader.weight(block + "ssm_a", {n.heads})),
        strength_(loader, block + "ssm_beta", n.heads, n.hidden),
        norm_(loader, block + "ssm_norm", n.head, n.epsilon),
        gate_(loader, block + "ssm_g", n.channels(), n.hidden),
        output_(loader, block + "attn_output", n.hidden, n.channels()) {}

  Past make_past() const {
    return {.recent_inputs = zeros(*backend_, n_.taps - 1, 3 * n_.channels()),
            .sums = zeros(*backend_, n_.heads, n_.head * n_.head)};
  }

  Activations operator()(View in, const Past& past) const {
    const View recent = past.recent_inputs.split(3);
    const Activations decays = decay_up_(decay_down_(in));
    backend_->add_bias(*decay_bias_, decays);
    const Activations read = backend_->allocate(in.tokens, n_.channels());
    backend_->apply_delta_rule(
        {query_(in, recent.head(0)).split(n_.heads), key_(in, recent.head(1)).split(n_.heads),
         value_(in, recent.head(2)).split(n_.heads), decays.split(n_.heads), *rates_,
         n_.lowest_log_decay, strength_(in)},
        past.sums, read.split(n_.heads));
    norm_.apply(read.split(n_.heads), read.split(n_.heads));
    backend_->scale_by_sigmoid(gate_(in), read);
    return output_(read);
  }

 private:
  Backend* backend_;
  Sizes n_;
  ShortConvolution query_, key_, value_;
  Linear decay_down_, decay_up_;
  WeightPtr decay_bias_, rates_;
  Linear strength_;
  Norm norm_;
  Linear gate_, output_;
};

// The way into and out of the narrower space that the routed experts work in.
struct Narrowing {
  Narrowing(Loader& loader, const std::string& block, const Sizes& n)
      : down(loader, block + "ffn_routed_down", n.narrow, n.hidden),
        norm(loader, block + "ffn_routed_norm", n.narrow, n.epsilon),
        up(loader, block + "ffn_routed_up", n.hidden, n.narrow) {}

  Linear down;
  Norm norm;
  Linear up;
};

struct Layer {
  Layer(Loader& loader, size_t layer, const Sizes& n)
      : attention_scorer(loader.weight(block_name(layer) + "attn_res_score.weight", {n.hidden})),
        attention_norm(loader, block_name(layer) + "attn_norm", n.hidden, n.epsilon),
        feed_forward_scorer(loader.weight(block_name(layer) + "ffn_res_score.weight", {n.hidden})),
        feed_forward_norm(loader, block_name(layer) + "ffn_norm", n.hidden, n.epsilon),
        experts(load_experts(loader, layer, n.narrow, n.gating)),
        feed_forward(load_feed_forward(loader, layer, experts.has_value(), n.gating)) {
    const std::string block = block_name(layer);
    if (loader.has(block + "ssm_a")) {
      delta = std::make_unique<DeltaAttention>(loader, block, n);
    } else {
      // llama.cpp has a layer without an indexer reuse the choice of the one before.
      loader.expect(loader.count("attention.indexer.top_k", 0) == 0 ||
                        loader.has(block + "indexer.attn_k.weight"),
                    "attention.indexer.types");
      latent = std::make_unique<LatentAttention>(loader, block);
    }
    if (experts) narrowing = std::make_unique<Narrowing>(loader, block, n);
  }

  WeightPtr attention_scorer;
  Norm attention_norm;
  std::unique_ptr<DeltaAttention> delta;  // a layer has one of these two
  std::unique_ptr<LatentAttention> latent;
  WeightPtr feed_forward_scorer;
  Norm feed_forward_norm;
  std::optional<RoutedExperts> experts;
  std::unique_ptr<Narrowing> narrowing;
  GatedFeedForward feed_forward;
};

class KimiK3 final : public Decoder {
 public:
  KimiK3(Loader& loader, const Sizes& sizes)
      : Decoder(loader, sizes.epsilon),
        n_(sizes),
        layers_(load_layers<Layer>(loader, n_)),
        output_scorer_(loader.weight("output_res_score.weight", {n_.hidden})) {}

  // The embedding is a residual stream, and each block of layers adds to a new one. Every step
  // reads a mixture of all the streams so far.
  size_t state_width() const override { return streams_after(layers_.size()) * n_.hidden; }
  bool has_experts(size_t layer) const override { return layers_[layer].experts.has_value(); }
  Past make_past(size_t index, size_t context) const override {
    const Layer& layer = layers_[index];
    return layer.delta ? layer.delta->make_past() : layer.latent->make_past(context);
  }

  void embed(std::span<const Token> tokens, size_t position, View streams) const override {
    backend().clear(streams);
    Decoder::embed(tokens, position, streams.part(0, n_.hidden));
  }

  void attend(size_t index, const Past& past, size_t position, View streams) const override {
    const Layer& layer = layers_[index];
    const Activations x = layer.attention_norm(mix(streams, index, *layer.attention_scorer));
    backend().add(
        layer.delta ? (*layer.delta)(x, past) : (*layer.latent)(x, past, position, nullptr),
        stream_of(streams, index));
  }

  void feed_forward(size_t index, View streams) const override {
    const Layer& layer = layers_[index];
    const Activations in =
        layer.feed_forward_norm(mix(streams, index + 1, *layer.feed_forward_scorer));
    const View sum = stream_of(streams, index);
    const std::unique_ptr<Routing> routing =
        layer.experts ? backend().route(*layer.experts, in) : nullptr;
    layer.feed_forward.add(in, sum);
    if (!layer.experts) return;
    const Activations routed = zeros(backend(), in.tokens, n_.narrow);
    const Activations narrowed = layer.narrowing->down(in);
    backend().show_inputs(block_name(index) + "ffn_routed_input", narrowed);
    backend().add_experts(*layer.experts, *routing, narrowed, routed);
    backend().add(layer.narrowing->up(layer.narrowing->norm(routed)), sum);
  }

  Activations logits(View streams) const override {
    return Decoder::logits(mix(streams, layers_.size(), *output_scorer_));
  }

 private:
  size_t streams_after(size_t layers) const { return 1 + divide_up(layers, n_.block_layers); }
  View stream_of(View streams, size_t layer) const {
    return streams.part((streams_after(layer + 1) - 1) * n_.hidden, n_.hidden);
  }

  // Of the streams that the first `layers` have added to.
  Activations mix(View streams, size_t layers, const DeviceWeight& scorer) const {
    const size_t count = streams_after(layers);
    Activations mixed = backend().allocate(streams.tokens, n_.hidden);
    backend().mix_streams(streams.part(0, count * n_.hidden).split(count), scorer, n_.epsilon,
                          mixed);
    return mixed;
  }

  Sizes n_;
  std::vector<Layer> layers_;
  WeightPtr output_scorer_;
};

}  // namespace
}  // namespace kimi_k3

std::unique_ptr<Network> make_kimi_k3(Loader& loader) {
  return std::make_unique<kimi_k3::KimiK3>(loader, kimi_k3::Sizes(loader));
}

}  // namespace kconv
