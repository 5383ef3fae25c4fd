#include <cmath>
#include <numeric>

#include "runtime/models/layers.h"

namespace kconv {
namespace {

struct Sizes {
  explicit Sizes(const Loader& loader)
      : hidden(loader.size("embedding_length")),
        width(loader.size("feed_forward_length")),
        heads(loader.size("attention.head_count")),
        epsilon(loader.real("attention.layer_norm_epsilon")) {
    loader.expect(hidden % heads == 0, "attention.head_count");
  }

  size_t hidden, width, heads;
  float epsilon;
};

struct Layer {
  Layer(Loader& loader, size_t layer, const Sizes& n) : Layer(loader, block_name(layer), n) {}
  Layer(Loader& loader, const std::string& block, const Sizes& n)
      : attention_norm(loader, block + "attn_norm", n.hidden, n.epsilon),
        qkv(loader, block + "attn_qkv", 3 * n.hidden, n.hidden),
        output(loader, block + "attn_output", n.hidden, n.hidden),
        feed_forward_norm(loader, block + "ffn_norm", n.hidden, n.epsilon),
        up(loader, block + "ffn_up", n.width, n.hidden),
        down(loader, block + "ffn_down", n.hidden, n.width),
        cache(loader.backend().allocate(loader.context(), 2 * n.hidden)) {}

  Norm attention_norm;
  Linear qkv, output;
  Norm feed_forward_norm;
  Linear up, down;
  Activations cache;  // keys, then values
};

class Gpt2 final : public Decoder {
 public:
  Gpt2(Loader& loader, const Sizes& sizes)
      : Decoder(loader, sizes.epsilon),
        n_(sizes),
        positions_(
            loader.weight("position_embd.weight", {loader.size("context_length"), n_.hidden})),
        layers_(load_layers<Layer>(loader, n_)) {}

  Activations advance(std::span<const Token> tokens, size_t position) override {
    Activations x = embed(tokens);
    std::vector<Token> places(tokens.size());
    std::iota(places.begin(), places.end(), position);
    const Activations placed = backend().allocate(x.tokens, n_.hidden);
    backend().look_up(*positions_, places, placed);
    backend().add(placed, x);

    for (const Layer& layer : layers_) {
      backend().add(attend(layer, layer.attention_norm(x), position), x);
      const Activations inner = layer.up(layer.feed_forward_norm(x));
      backend().gelu(inner);
      backend().add(layer.down(inner), x);
    }
    return x;
  }

 private:
  Activations attend(const Layer& layer, View in, size_t position) const {
    const Activations qkv = layer.qkv(in);
    backend().copy(qkv.part(n_.hidden, 2 * n_.hidden), layer.cache.rows(position, in.tokens));
    const View seen = layer.cache.rows(0, position + in.tokens);
    const View queries = qkv.part(0, n_.hidden).split(n_.heads);
    const Activations mixed = backend().allocate(in.tokens, n_.hidden);
    backend().attend(queries, seen.part(0, n_.hidden).split(n_.heads),
                     seen.part(n_.hidden, n_.hidden).split(n_.heads),
                     1 / std::sqrt(static_cast<float>(queries.width)), nullptr,
                     mixed.split(n_.heads));
    return layer.output(mixed);
  }

  Sizes n_;
  WeightPtr positions_;
  std::vector<Layer> layers_;
};

}  // namespace

std::unique_ptr<Network> make_gpt2(Loader& loader) {
  return std::make_unique<Gpt2>(loader, Sizes(loader));
}

}  // namespace kconv
