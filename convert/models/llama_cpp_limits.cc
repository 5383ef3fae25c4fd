#include "convert/models/llama_cpp_limits.h"

#include <fmt/format.h>

#include <algorithm>

namespace kconv {
namespace {

constexpr uint64_t kMostLlamaCppLayers = 512;
constexpr uint64_t kMostLlamaCppExperts = 1024;

// llama.cpp sizes its graph by the number of tensors, but each chosen expert adds two nodes to its
// layer. The nodes counted here are the fewest that any of its flags give.
bool overflows_graph(const Model& model, uint64_t layers, uint64_t used_experts) {
  const uint64_t tensors = model.tensors.size();
  const uint64_t routers = std::ranges::count_if(model.tensors, [](const NamedTensor& named) {
    return named.name.ends_with("ffn_gate_inp.weight");
  });
  const bool is_kimi_k3 = model.metadata.string("general.architecture").starts_with("kimi-k3");
  // A tied head counts as one more.
  const uint64_t room = std::max<uint64_t>(1024, (is_kimi_k3 ? 64 : 8) * (tensors + 1));
  return routers != 0 && tensors + 32 * layers + 2 * used_experts * routers > room;
}

}  // namespace

std::vector<std::string> exceeded_limits(const Model& model) {
  const auto count = [&](std::string_view name) {
    return model.metadata.first_count(model.key(name), 0);
  };
  const uint64_t layers = count("block_count");
  const uint64_t experts = count("expert_count");
  std::vector<std::string> causes;
  if (layers > kMostLlamaCppLayers) {
    causes.push_back(fmt::format("has {} layers, but llama.cpp loads no more than {}", layers,
                                 kMostLlamaCppLayers));
  }
  if (experts > kMostLlamaCppExperts) {
    causes.push_back(fmt::format("has {} experts in a layer, but llama.cpp loads no more than {}",
                                 experts, kMostLlamaCppExperts));
  }
  if (experts == 1 && count("expert_group_count") == 1) {
    causes.emplace_back("has one routed expert, but llama.cpp loads no group of only one");
  }
  if (const uint64_t used = count("expert_used_count"); overflows_graph(model, layers, used)) {
    causes.push_back(fmt::format(
        "uses {} experts for each token, but llama.cpp loads no graph with so many", used));
  }
  return causes;
}

}  // namespace kconv
