#include <numeric>

#include "runtime/models/families.h"
#include "runtime/models/layers.h"

namespace kconv {
namespace gpt2 {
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
        down(loader, block + "ffn_down", n.hidden, n.width) {}

  Norm attention_norm;
  Linear qkv, output;
  Norm feed_forward_norm;
  Linear up, down;
};

class Gpt2 final : public Decoder {
 public:
  Gpt2(Loader& loader, const Sizes& sizes)
      : Decoder(loader, sizes.epsilon),
        n_(sizes),
        positions_(
            loader.weight("position_embd.weight", {loader.size("context_length"), n_.hidden})),
        layers_(load_layers<Layer>(loader, n_)) {}

  Past make_past(size_t /*layer*/, size_t context) const override {
    return make_attention_past(backend(), context, n_.heads, n_.hidden / n_.heads);
  }

  void embed(std::span<const Token> tokens, size_t position, View x) const override {
    Decoder::embed(tokens, position, x);
    std::vector<Token> places(tokens.size());
    std::iota(places.begin(), places.end(), position);
    const Activations placed = backend().allocate(x.tokens, n_.hidden);
    backend().look_up(*positions_, places, placed);
    backend().add(placed, x);
  }

  void attend(size_t index, const Past& past, size_t position, View x) const override {
    const Layer& layer = layers_[index];
    const Activations qkv = layer.qkv(layer.attention_norm(x));
    const auto third = [&](size_t i) { return qkv.part(i * n_.hidden, n_.hidden).split(n_.heads); };
    backend().add(
        layer.output(self_attention(backend(), past, position, third(0), third(1), third(2))), x);
  }

  void feed_forward(size_t index, View x) const override {
    const Layer& layer = layers_[index];
    const Activations inner = layer.up(layer.feed_forward_norm(x));
    backend().gelu(inner);
    backend().add(layer.down(inner), x);
  }

 private:
  Sizes n_;
  WeightPtr positions_;
  std::vector<Layer> layers_;
};

}  // namespace
}  // namespace gpt2

std::unique_ptr<Network> make_gpt2(Loader& loader) {
  return std::make_unique<gpt2::Gpt2>(loader, gpt2::Sizes(loader));
}

}  // namespace kconv
