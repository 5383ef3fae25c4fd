#include <cmath>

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
        feed_forward(loader, block, "", loader.size("feed_forward_length")),
        keys(loader.backend().allocate(loader.context(), n.key_heads * n.head)),
        values(loader.backend().allocate(loader.context(), n.key_heads * n.head)) {}

  Norm attention_norm;
  Linear query, key, value, output;
  Norm feed_forward_norm;
  GatedFeedForward feed_forward;
  Activations keys, values;
};

class Llama final : public Decoder {
 public:
  Llama(Loader& loader, const Sizes& sizes)
      : Decoder(loader, sizes.epsilon),
        n_(sizes),
        layers_(load_layers<Layer>(loader, n_)),
        rotary_(loader, n_.head) {}

  Activations advance(std::span<const Token> tokens, size_t position) override {
    Activations x = embed(tokens);
    for (const Layer& layer : layers_) {
      backend().add(attend(layer, layer.attention_norm(x), position), x);
      backend().add(layer.feed_forward(layer.feed_forward_norm(x)), x);
    }
    return x;
  }

 private:
  Activations attend(const Layer& layer, View in, size_t position) const {
    const Activations queries = layer.query(in);
    const View new_keys = layer.keys.rows(position, in.tokens);
    layer.key.apply(in, new_keys);
    layer.value.apply(in, layer.values.rows(position, in.tokens));
    backend().rotate(rotary_.rotation, position,
                     queries.split(n_.heads).part(0, rotary_.dimensions));
    backend().rotate(rotary_.rotation, position,
                     new_keys.split(n_.key_heads).part(0, rotary_.dimensions));

    const size_t seen = position + in.tokens;
    const Activations mixed = backend().allocate(in.tokens, queries.width);
    backend().attend(queries.split(n_.heads), layer.keys.rows(0, seen).split(n_.key_heads),
                     layer.values.rows(0, seen).split(n_.key_heads),
                     rotary_.score_scale / std::sqrt(static_cast<float>(n_.head)), nullptr,
                     mixed.split(n_.heads));
    return layer.output(mixed);
  }

  Sizes n_;
  std::vector<Layer> layers_;
  Rotary rotary_;
};

}  // namespace

std::unique_ptr<Network> make_llama(Loader& loader) {
  return std::make_unique<Llama>(loader, Sizes(loader));
}

}  // namespace kconv
