#include "convert/models/pooling.h"

#include <algorithm>

#include "convert/graph/transforms.h"
#include "formats/io/path.h"
#include "quant/error.h"

namespace kconv {
namespace {

constexpr std::string_view kModulesName = "modules.json";
constexpr std::string_view kClassifierName = "cls.output.weight";
constexpr uint32_t kRankPooling = 4;

// Qwen3-Reranker was trained on this prompt.
constexpr std::string_view kRerankTemplate =
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and "
    "the Instruct provided. Note that the answer can only be \"yes\" or \"no\".<|im_end|>\n"
    "<|im_start|>user\n<Instruct>: Given a web search query, retrieve relevant passages that "
    "answer the query\n<Query>: {query}\n<Document>: {document}<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n\n</think>\n\n";

struct PoolingMode {
  std::string_view name;  // in "pooling_mode"
  std::string_view flag;  // which older configs have in its place
  uint32_t gguf_id = 0;   // 0 if llama.cpp lacks it
};

constexpr std::array kPoolingModes{
    PoolingMode{"mean", "pooling_mode_mean_tokens", 1},
    PoolingMode{"cls", "pooling_mode_cls_token", 2},
    PoolingMode{"lasttoken", "pooling_mode_lasttoken", 3},
    PoolingMode{"max", "pooling_mode_max_tokens"},
    PoolingMode{"mean_sqrt_len_tokens", "pooling_mode_mean_sqrt_len_tokens"},
    PoolingMode{"weightedmean", "pooling_mode_weightedmean_tokens"},
};

std::string module_class(const Json& module) {
  const std::string& type = module["type"].text();
  return type.substr(type.rfind('.') + 1);
}

// sentence-transformers joins the vectors of several modes, which llama.cpp cannot.
void describe_pooling_mode(const ModelConfig& settings, Model& model) {
  const Json& named = settings["pooling_mode"];
  const std::string& name = named.items().size() == 1 ? named.items().front().text() : named.text();
  const PoolingMode* chosen = nullptr;
  for (const PoolingMode& mode : kPoolingModes) {
    if (named.is_null() ? !settings.flag(mode.flag, false) : name != mode.name) continue;
    if (chosen != nullptr || mode.gguf_id == 0) {
      settings.refuse_unsupported(named.is_null() ? mode.flag : "pooling_mode");
    }
    chosen = &mode;
  }
  if (chosen == nullptr) settings.refuse("pooling_mode", "one of mean, cls and lasttoken");
  if (chosen->name != "lasttoken") settings.allow_only("include_prompt", "true");
  model.set_count("pooling_type", chosen->gguf_id);
}

// The score comes from the head's rows for two tokens.
void describe_logit_score(const ModelConfig& settings, Model& model) {
  TensorPtr head = model.find("output.weight");
  if (head == nullptr) head = model.find("token_embd.weight");
  std::vector<uint64_t> rows;
  for (const std::string_view key : {"true_token_id", "false_token_id"}) {
    if (!settings.has(key)) settings.refuse_unsupported(key);
    rows.push_back(settings.count(key));
    if (rows.back() >= head->rows()) settings.refuse(key, "less than vocab_size");
  }
  model.tensors.push_back({std::string(kClassifierName),
                           pick_rows(head, head->rows(), std::move(rows), {2, head->columns()})});
  model.set_count("pooling_type", kRankPooling);
  model.metadata.set_strings(model.key("classifier.output_labels"),
                             std::vector<std::string>{"yes", "no"});
}

}  // namespace

bool pools_states(const Checkpoint& checkpoint) {
  const Json modules = checkpoint.companion_json(kModulesName);
  return std::ranges::count(modules.items(), "Pooling", module_class) != 0;
}

void describe_pooling(const Checkpoint& checkpoint, Model& model) {
  const Json modules = checkpoint.companion_json(kModulesName);
  const bool may_rank = model.metadata.string("general.architecture") == "qwen3";
  for (const Json& module : modules.items()) {
    const std::string kind = module_class(module);
    // llama.cpp normalizes embeddings unless it is told not to.
    if (kind == "Transformer" || kind == "Normalize") continue;
    if (kind != "Pooling" && (kind != "LogitScore" || !may_rank)) {
      fail_input(
          "{}: lists the module \"{}\", which is not supported in a GGUF of this architecture; "
          "\"kconv dequant\" can still unpack this model",
          join_path(checkpoint.folder(), kModulesName), module["type"].text());
    }
    const std::string name = join_path(module["path"].text(), kConfigName);
    const Json json = checkpoint.companion_json(name);
    const ModelConfig settings(json, join_path(checkpoint.folder(), name));
    if (json.is_null()) {
      fail_input("{}: is missing, though {} lists it; download it too", settings.origin(),
                 kModulesName);
    }
    (kind == "Pooling" ? describe_pooling_mode : describe_logit_score)(settings, model);
  }
}

void add_rerank_template(const Model& model, Vocabulary& vocabulary) {
  if (model.find(kClassifierName) == nullptr) return;
  vocabulary.chat_templates.emplace("rerank", kRerankTemplate);
}

}  // namespace kconv
