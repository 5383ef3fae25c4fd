#include "tests/support/decoders.h"

#include <algorithm>
#include <iterator>

#include "runtime/cpu/cpu_backend.h"
#include "runtime/sequence.h"
#include "tests/support/files.h"
#include "tests/support/tensors.h"

namespace kconv {

void write_decoder(const std::string& folder, const std::string& class_name,
                   const std::string& settings) {
  write_file(folder + "/config.json",
             fmt::format(R"({{"architectures": ["{}"], "vocab_size": 768, "hidden_size": 32,
                 "intermediate_size": 64, "moe_intermediate_size": 64, "num_hidden_layers": 2,
                 "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8,
                 "num_local_experts": 3, "num_experts_per_tok": 2, "norm_topk_prob": true,
                 "eos_token_id": 514{}{}}})",
                         class_name, settings.empty() ? "" : ", ", settings));
  for (const std::string name : {"/tiktoken.model", "/tokenizer_config.json"}) {
    write_file(folder + name, read_file(data_path("kimi-k2") + name));
  }

  RawTensors tensors;
  const auto add = [&](const std::string& name, const Shape& shape) {
    const auto seed = static_cast<uint32_t>(tensors.size());
    const float deviation = shape.size() == 1 ? 1 : 0.2F;
    tensors[name] = float_tensor(kBF16, shape, gaussian(element_count(shape), seed, deviation));
  };
  add("model.embed_tokens.weight", {768, 32});
  add("model.norm.weight", {32});
  add("lm_head.weight", {768, 32});
  for (const std::string layer : {"model.layers.0.", "model.layers.1."}) {
    add(layer + "input_layernorm.weight", {32});
    add(layer + "post_attention_layernorm.weight", {32});
    for (const auto& [role, rows] :
         {std::pair<char, uint64_t>('q', 32), {'k', 16}, {'v', 16}, {'o', 32}}) {
      const std::string module = layer + "self_attn." + role;
      add(module + "_proj.weight", {rows, 32});
      if (class_name.starts_with("Qwen2") && role != 'o') add(module + "_proj.bias", {rows});
      if (class_name.starts_with("Qwen3") && (role == 'q' || role == 'k')) {
        add(module + "_norm.weight", {8});
      }
    }
    if (class_name.starts_with("Mixtral") || class_name.starts_with("Qwen3Moe")) {
      add(layer + "mlp.gate.weight", {3, 32});
      add(layer + "mlp.experts.gate_up_proj", {3, 128, 32});
      add(layer + "mlp.experts.down_proj", {3, 32, 64});
    } else {
      add(layer + "mlp.gate_proj.weight", {64, 32});
      add(layer + "mlp.up_proj.weight", {64, 32});
      add(layer + "mlp.down_proj.weight", {32, 64});
    }
  }
  write_tensors(folder + "/model.safetensors", tensors);
}

std::vector<float> logits_in_steps(const std::string& model, size_t tokens, size_t step) {
  const LoadedModel loaded(system_files(), model);
  const std::unique_ptr<Backend> backend = make_cpu_backend({});
  Sequence sequence(loaded, *backend, tokens);
  std::vector<float> logits;
  for (size_t first = 0; first < tokens; first += step) {
    std::vector<Token> some(step);
    for (size_t i = 0; i < step; ++i) some[i] = (first + i) * 37 % 500;
    std::ranges::copy(sequence.feed(some, Sequence::Logits::kAll), std::back_inserter(logits));
  }
  return logits;
}

}  // namespace kconv
