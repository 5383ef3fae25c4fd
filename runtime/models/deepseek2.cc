// DeepSeek V3 and Kimi K2 (arXiv:2412.19437).
#include "runtime/models/families.h"
#include "runtime/models/latent_attention.h"

namespace kconv {
namespace deepseek2 {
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
        rotary_(loader, loader.size("rope.dimension_count"), true) {
    loader.expect(loader.real("attention.temperature_scale", 0) == 0,
                  "attention.temperature_scale");
  }

  bool has_experts(size_t layer) const override { return layers_[layer].experts.has_value(); }
  Past make_past(size_t layer, size_t context) const override {
    return layers_[layer].attention.make_past(context);
  }

  void attend(size_t index, const Past& past, size_t position, View x) const override {
    const Layer& layer = layers_[index];
    backend().add(layer.attention(layer.attention_norm(x), past, position, &rotary_), x);
  }

  void feed_forward(size_t index, View x) const override {
    const Layer& layer = layers_[index];
    const Activations normed = layer.feed_forward_norm(x);
    const std::unique_ptr<Routing> routing =
        layer.experts ? backend().route(*layer.experts, normed) : nullptr;
    layer.feed_forward.add(normed, x);
    if (layer.experts) backend().add_experts(*layer.experts, *routing, normed, x);
  }

 private:
  std::vector<Layer> layers_;
  Rotary rotary_;
};

}  // namespace
}  // namespace deepseek2

std::unique_ptr<Network> make_deepseek2(Loader& loader) {
  return std::make_unique<deepseek2::Deepseek2>(loader,
                                                loader.real("attention.layer_norm_rms_epsilon"));
}

}  // namespace kconv
