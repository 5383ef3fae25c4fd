#include "runtime/models/network.h"

#include <algorithm>

#include "convert/models/decoder.h"
#include "quant/error.h"
#include "runtime/models/families.h"
#include "runtime/models/loader.h"

namespace kconv {

namespace {

struct NetworkKind {
  std::string_view architecture;
  std::unique_ptr<Network> (*make)(Loader& loader);
};

constexpr std::array kNetworks{
    NetworkKind{"gpt2", make_gpt2},       NetworkKind{"llama", make_llama},
    NetworkKind{"qwen2", make_qwen2},     NetworkKind{"qwen3", make_qwen3},
    NetworkKind{"qwen3moe", make_qwen3},  NetworkKind{"deepseek2", make_deepseek2},
    NetworkKind{"kimi-k3", make_kimi_k3}, NetworkKind{"kimi-k31", make_kimi_k3}};

// Such a file's matrices expect their inputs rotated.
void refuse_rotated_inputs(const GgufMetadata& metadata) {
  for (const GgufMetadata::Entry& entry : metadata.entries()) {
    if (!entry.key.starts_with("prism.hadamard.")) continue;
    fail_input("{}: key \"{}\" asks for a rotation that krun does not apply; try llama.cpp",
               metadata.origin(), entry.key);
  }
}

}  // namespace

std::unique_ptr<Network> make_network(const Model& model, ExpertCache* experts, Backend& backend) {
  const std::string_view architecture = model.metadata.string("general.architecture");
  std::string known;
  for (const NetworkKind& kind : kNetworks) {
    known += fmt::format("{}{}", known.empty() ? "" : ", ", kind.architecture);
    if (kind.architecture != architecture) continue;
    Loader loader(model, experts, backend);
    refuse_rotated_inputs(model.metadata);
    loader.expect(loader.flag("attention.causal", true), "attention.causal");
    std::unique_ptr<Network> network = kind.make(loader);
    loader.refuse_unused();
    return network;
  }
  fail_input("{}: the architecture \"{}\" is not supported by krun, which runs {}; try llama.cpp",
             model.metadata.origin(), architecture, known);
}

size_t trained_context(const Model& model) {
  const GgufMetadata& keys = model.metadata;
  auto context = static_cast<double>(
      std::max(keys.count(model.key("context_length")), keys.count(kWholeContextKey, 0)));
  // llama.cpp's converter leaves the context at the length that YaRN extends.
  if (keys.string(model.key("rope.scaling.type"), "") == "yarn") {
    const uint64_t original = keys.count(model.key("rope.scaling.original_context_length"), 0);
    context = std::max(
        context, static_cast<double>(original) * keys.real(model.key("rope.scaling.factor"), 1));
  }
  return static_cast<size_t>(std::min<double>(context, INT32_MAX));
}

}  // namespace kconv
