// DeepSeek V3 and Kimi K2 (arXiv:2412.19437).
#include "runtime/models/latent_attention.h"

namespace kconv {
namespace {

struct Layer {
  Layer(Loader& loader, size_t layer, size_t hidden, float epsilon)
      : attention_norm(loader, block_name(layer) + "attn_norm", hidden, epsilon),
        attention(loader, block_name(layer)),
        feed_forward_norm(loader, block_name(layer) + "ffn_norm", hidden, epsilon),
        experts(load_experts(loader, layer, hidden)),
        feed_forward(load_feed_forward(loader, layer, experts.has_value())) {}

  Norm attention_norm;
  LatentAttention attention;
  Norm feed_forward_norm;
  std::optional<RoutedExperts> experts;
  GatedFeedForward feed_forward;
};

class Deepseek2 final : public Decoder {
 public:
  Deepseek2(Loader& loader, float epsilon)
      : Decoder(loader, epsilon),
        layers_(load_layers<Layer>(loader, loader.size("embedding_length"), epsilon)),
        rotary_(loader, loader.size("rope.dimension_count")) {}

  Activations advance(std::span<const Token> tokens, size_t position) override {
    Activations x = embed(tokens);
    for (const Layer& layer : layers_) {
      backend().add(layer.attention(layer.attention_norm(x), position, &rotary_), x);
      const Activations normed = layer.feed_forward_norm(x);
      const std::unique_ptr<Routing> routing =
          layer.experts ? backend().route(*layer.experts, normed) : nullptr;
      backend().add(layer.feed_forward(normed), x);
      if (layer.experts) backend().add_experts(*layer.experts, *routing, normed, x);
    }
    return x;
  }

 private:
  std::vector<Layer> layers_;
  Rotary rotary_;
};

}  // namespace

std::unique_ptr<Network> make_deepseek2(Loader& loader) {
  return std::make_unique<Deepseek2>(loader, loader.real("attention.layer_norm_rms_epsilon"));
}

}  // namespace kconv
