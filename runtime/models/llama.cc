// Llama, and the models that differ from it only in details: Mistral, Mixtral and Qwen.
#include "convert/models/decoder.h"
#include "runtime/models/layers.h"
#include "runtime/models/rotary.h"

namespace kconv {
namespace llama {
namespace {

struct Variant {
  bool pairs_halves = false;      // as in Rotation
  bool normalizes_heads = false;  // those of the queries and keys
};

struct Sizes {
  explicit Sizes(const Loader& loader)
      : hidden(loader.size("embedding_length")),
        heads(loader.size("attention.head_count")),
        key_heads(loader.size("attention.head_count_kv", heads)),
        head(loader.size("attention.key_length", hidden / heads)),
        epsilon(loader.real("attention.layer_norm_rms_epsilon")) {
    loader.expect(heads % key_heads == 0, "attention.head_count_kv");
  }

  size_t hidden, heads, key_heads, head;
  float epsilon;
};

// The queries or the keys.
class RotatedHeads {
 public:
  RotatedHeads(Loader& loader, const std::string& module, size_t heads, const Sizes& n,
               const Variant& variant)
      : backend_(&loader.backend()),
        heads_(heads),
        project_(loader, module, heads * n.head, n.hidden) {
    if (variant.normalizes_heads) norm_.emplace(loader, module + "_norm", n.head, n.epsilon);
  }

  Activations operator()(View in, const Rotary& rotary, size_t position) const {
    const Activations projected = project_(in);
    const View heads = projected.split(heads_);
    if (norm_) norm_->apply(heads, heads);
    backend_->rotate(rotary.rotation, position, heads.part(0, rotary.dimensions));
    return {heads, projected.memory};
  }

 private:
  Backend* backend_;
  size_t heads_;
  Linear project_;
  std::optional<Norm> norm_;
};

struct Layer {
  Layer(Loader& loader, size_t layer, const Sizes& n, const Variant& variant)
      : attention_norm(loader, block_name(layer) + "attn_norm", n.hidden, n.epsilon),
        query(loader, block_name(layer) + "attn_q", n.heads, n, variant),
        key(loader, block_name(layer) + "attn_k", n.key_heads, n, variant),
        value(loader, block_name(layer) + "attn_v", n.key_heads * n.head, n.hidden),
        output(loader, block_name(layer) + "attn_output", n.hidden, n.heads * n.head),
        window(loader.for_layer(kWindowedLayersKey, layer, 1) != 0
                   ? loader.count("attention.sliding_window", 0)
                   : 0),
        feed_forward_norm(loader, block_name(layer) + "ffn_norm", n.hidden, n.epsilon),
        experts(load_experts(loader, layer, n.hidden)) {
    if (experts) {
      // llama.cpp always does so for these models, and its converter writes no key.
      experts->normalizes = loader.flag("expert_weights_norm", true);
    } else {
      feed_forward = load_feed_forward(loader, layer, false);
    }
  }

  Norm attention_norm;
  RotatedHeads query, key;
  Linear value, output;
  size_t window;
  Norm feed_forward_norm;
  std::optional<RoutedExperts> experts;  // a layer has one of these two
  std::optional<GatedFeedForward> feed_forward;
};

class Llama final : public Decoder {
 public:
  Llama(Loader& loader, const Sizes& sizes, const Variant& variant)
      : Decoder(loader, sizes.epsilon),
        n_(sizes),
        layers_(load_layers<Layer>(loader, n_, variant)),
        rotary_(loader, n_.head) {
    rotary_.rotation.pairs_halves = variant.pairs_halves;
  }

  bool has_experts(size_t layer) const override { return layers_[layer].experts.has_value(); }
  Past make_past(size_t /*layer*/, size_t context) const override {
    return make_attention_past(backend(), context, n_.key_heads, n_.head);
  }

  void attend(size_t index, const Past& past, size_t position, View x) const override {
    const Layer& layer = layers_[index];
    const Activations in = layer.attention_norm(x);
    const Activations queries = layer.query(in, rotary_, position);
    const Activations keys = layer.key(in, rotary_, position);
    const Activations mixed =
        self_attention(backend(), past, position, queries, keys,
                       layer.value(in).split(n_.key_heads), rotary_.score_scale, layer.window);
    backend().add(layer.output(mixed), x);
  }

  void feed_forward(size_t index, View x) const override {
    const Layer& layer = layers_[index];
    const Activations in = layer.feed_forward_norm(x);
    if (layer.feed_forward) layer.feed_forward->add(in, x);
    if (!layer.experts) return;
    backend().add_experts(*layer.experts, *backend().route(*layer.experts, in), in, x);
  }

 private:
  Sizes n_;
  std::vector<Layer> layers_;
  Rotary rotary_;
};

}  // namespace
}  // namespace llama

std::unique_ptr<Network> make_llama(Loader& loader) {
  return std::make_unique<llama::Llama>(loader, llama::Sizes(loader), llama::Variant{});
}

std::unique_ptr<Network> make_qwen2(Loader& loader) {
  return std::make_unique<llama::Llama>(loader, llama::Sizes(loader),
                                        llama::Variant{.pairs_halves = true});
}

std::unique_ptr<Network> make_qwen3(Loader& loader) {
  return std::make_unique<llama::Llama>(
      loader, llama::Sizes(loader), llama::Variant{.pairs_halves = true, .normalizes_heads = true});
}

}  // namespace kconv
