// Llama, and the models that differ from it only in details: Mistral, Mixtral and Qwen.
#include "convert/models/decoder.h"
#include "runtime/models/families.h"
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

// The queries, keys and values, from three matrices or from one that has the rows of all.
class Projections {
 public:
  Projections(Loader& loader, const std::string& block, const Sizes& n)
      : queries_(n.heads * n.head), keys_(n.key_heads * n.head) {
    if (loader.has(block + "attn_qkv.weight")) {
      matrices_.emplace_back(loader, block + "attn_qkv", queries_ + 2 * keys_, n.hidden);
      return;
    }
    matrices_.emplace_back(loader, block + "attn_q", queries_, n.hidden);
    matrices_.emplace_back(loader, block + "attn_k", keys_, n.hidden);
    matrices_.emplace_back(loader, block + "attn_v", keys_, n.hidden);
  }

  std::array<Activations, 3> operator()(View in) const {
    const Activations first = matrices_[0](in);
    if (matrices_.size() == 3) return {first, matrices_[1](in), matrices_[2](in)};
    return {{{first.part(0, queries_), first.memory},
             {first.part(queries_, keys_), first.memory},
             {first.part(queries_ + keys_, keys_), first.memory}}};
  }

 private:
  size_t queries_, keys_;
  std::vector<Linear> matrices_;
};

std::optional<Norm> load_head_norm(Loader& loader, const std::string& module, const Sizes& n,
                                   const Variant& variant) {
  if (!variant.normalizes_heads) return std::nullopt;
  return Norm(loader, module, n.head, n.epsilon);
}

struct Layer {
  Layer(Loader& loader, size_t layer, const Sizes& n, const Variant& variant)
      : attention_norm(loader, block_name(layer) + "attn_norm", n.hidden, n.epsilon),
        project(loader, block_name(layer), n),
        query_norm(load_head_norm(loader, block_name(layer) + "attn_q_norm", n, variant)),
        key_norm(load_head_norm(loader, block_name(layer) + "attn_k_norm", n, variant)),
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
  Projections project;
  std::optional<Norm> query_norm, key_norm;
  Linear output;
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
    const auto [queries, keys, values] = layer.project(layer.attention_norm(x));
    const auto rotated = [&](View heads, const std::optional<Norm>& norm) {
      if (norm) norm->apply(heads, heads);
      backend().rotate(rotary_.rotation, position, heads.part(0, rotary_.dimensions));
      return heads;
    };
    const Activations mixed = self_attention(
        backend(), past, position, rotated(queries.split(n_.heads), layer.query_norm),
        rotated(keys.split(n_.key_heads), layer.key_norm), values.split(n_.key_heads),
        rotary_.score_scale, layer.window);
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
