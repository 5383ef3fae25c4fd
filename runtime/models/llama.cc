#include "runtime/models/layers.h"
#include "runtime/models/rotary.h"

namespace kconv {
namespace {

struct Sizes {
  explicit Sizes(const Loader& loader)
      : hidden(loader.size("embedding_length")),
        heads(loader.size("attention.head_count")),
        key_heads(loader.size("attention.head_count_kv", heads)),
        head(loader.size("attention.key_length", hidden / heads)),
        epsilon(loader.real("attention.layer_norm_rms_epsilon")) {
    loader.expect(heads % key_heads == 0, "attention.head_count_kv");
    loader.expect(loader.count("expert_count", 0) == 0, "expert_count");
  }

  size_t hidden, heads, key_heads, head;
  float epsilon;
};

struct Layer {
  Layer(Loader& loader, size_t layer, const Sizes& n) : Layer(loader, block_name(layer), n) {}
  Layer(Loader& loader, const std::string& block, const Sizes& n)
      : attention_norm(loader, block + "attn_norm", n.hidden, n.epsilon),
        query(loader, block + "attn_q", n.heads * n.head, n.hidden),
        key(loader, block + "attn_k", n.key_heads * n.head, n.hidden),
        value(loader, block + "attn_v", n.key_heads * n.head, n.hidden),
        output(loader, block + "attn_output", n.hidden, n.heads * n.head),
        feed_forward_norm(loader, block + "ffn_norm", n.hidden, n.epsilon),
        feed_forward(loader, block, "", loader.size("feed_forward_length")) {}

  Norm attention_norm;
  Linear query, key, value, output;
  Norm feed_forward_norm;
  GatedFeedForward feed_forward;
};

class Llama final : public Decoder {
 public:
  Llama(Loader& loader, const Sizes& sizes)
      : Decoder(loader, sizes.epsilon),
        n_(sizes),
        layers_(load_layers<Layer>(loader, n_)),
        rotary_(loader, n_.head) {}

  Past make_past(size_t /*layer*/, size_t context) const override {
    return make_attention_past(backend(), context, n_.key_heads, n_.head);
  }

  void attend(size_t index, const Past& past, size_t position, View x) const override {
    const Layer& layer = layers_[index];
    const Activations in = layer.attention_norm(x);
    const Activations queries = layer.query(in);
    const Activations keys = layer.key(in);
    backend().rotate(rotary_.rotation, position,
                     queries.split(n_.heads).part(0, rotary_.dimensions));
    backend().rotate(rotary_.rotation, position,
                     keys.split(n_.key_heads).part(0, rotary_.dimensions));
    const Activations mixed =
        self_attention(backend(), past, position, queries.split(n_.heads), keys.split(n_.key_heads),
                       layer.value(in).split(n_.key_heads), rotary_.score_scale);
    backend().add(layer.output(mixed), x);
  }

  void feed_forward(size_t index, View x) const override {
    layers_[index].feed_forward.add(layers_[index].feed_forward_norm(x), x);
  }

 private:
  Sizes n_;
  std::vector<Layer> layers_;
  Rotary rotary_;
};

}  // namespace

std::unique_ptr<Network> make_llama(Loader& loader) {
  return std::make_unique<Llama>(loader, Sizes(loader));
}

}  // namespace kconv
