#include "runtime/eval/reach.h"

#include <algorithm>
#include <cmath>

#include "convert/models/decoder.h"
#include "runtime/models/rotary.h"

namespace kconv {

Reach reach_of(const Model& model, Backend& backend) {
  Reach reach{.context = trained_context(model)};
  const std::string_view architecture = model.metadata.string("general.architecture");
  if (architecture == kGpt2.gguf_name || architecture.starts_with(kKimiK3.gguf_name)) return reach;

  Loader loader(model, nullptr, backend);
  const auto window = static_cast<int32_t>(loader.count("attention.sliding_window", 0));
  for (size_t layer = 0; layer < loader.layer_count(); ++layer) {
    reach.windows.push_back(loader.for_layer(kWindowedLayersKey, layer, 1) != 0 ? window : 0);
  }
  const uint64_t head =
      loader.count("attention.key_length",
                   loader.size("embedding_length") / loader.size("attention.head_count"));
  reach.frequencies = rotary_frequencies(loader, loader.size("rope.dimension_count", head));
  return reach;
}

std::vector<std::string> unjudged_settings(const Reach& one, const Reach& other, size_t length) {
  const size_t context = std::min(one.context, other.context);
  std::vector<std::string> names;
  if (length >= context) return names;

  const auto seen = [&](const Reach& reach, size_t layer) {
    const auto window =
        static_cast<size_t>(layer < reach.windows.size() ? reach.windows[layer] : 0);
    return window == 0 ? context : std::min(window, context);
  };
  for (size_t layer = 0; layer < std::max(one.windows.size(), other.windows.size()); ++layer) {
    // A chunk's last position predicts nothing.
    if (seen(one, layer) != seen(other, layer) &&
        std::min(seen(one, layer), seen(other, layer)) >= length - 1) {
      names.emplace_back("sliding window");
      break;
    }
  }
  // The angles part in proportion to the distance. Tools round the frequencies differently.
  const auto is_near = [](float a, float b) { return std::abs(a - b) <= 1e-4F * std::abs(b); };
  if (!std::ranges::equal(one.frequencies, other.frequencies, is_near)) names.emplace_back("RoPE");
  return names;
}

}  // namespace kconv
