#include "convert/summary.h"

#include "convert/models/architecture.h"
#include "convert/text.h"
#include "formats/gguf.h"
#include "formats/model_location.h"
#include "quant/error.h"

namespace kconv {
namespace {

void add_tensor(ModelSummary& summary, TensorSummary tensor) {
  summary.totals.add(tensor.type, tensor.shape, tensor.size_bytes);
  if (contains(tensor.name, ".experts.") || contains(tensor.name, "_exps.")) {
    summary.expert_weights += element_count(tensor.shape);
  }
  summary.tensors.push_back(std::move(tensor));
}

ModelSummary summarize_gguf(const GgufModel& model) {
  ModelSummary summary{"gguf", std::string(model.metadata.string("general.architecture", ""))};
  const auto count = [&](std::string_view key) {
    return model.metadata.count(fmt::format("{}.{}", summary.architecture, key), 0);
  };
  summary.layers = count("block_count");
  summary.experts_per_layer = count("expert_count");
  summary.experts_per_token = count("expert_used_count");
  for (const auto& input : model.inputs) {
    summary.files.push_back({input->path, input->status.size_bytes});
  }
  for (const GgufTensor& tensor : model.tensors) {
    add_tensor(summary, {tensor.name, tensor.codec->name, tensor.shape, tensor.data.size_bytes});
  }
  return summary;
}

ModelSummary summarize_checkpoint(const Checkpoint& checkpoint) {
  const ModelConfig config = config_of(checkpoint);
  ModelSummary summary{"safetensors", std::string(class_name_of(config))};
  const auto count = [&](std::initializer_list<std::string_view> spellings) -> uint64_t {
    for (const std::string_view key : spellings) {
      if (const std::optional<uint64_t> value = config[key].count()) return *value;
    }
    return 0;
  };
  summary.layers = count({"num_hidden_layers", "n_layer", "num_layers"});
  summary.experts_per_layer = count({"n_routed_experts", "num_experts", "num_local_experts"});
  summary.experts_per_token = count({"num_experts_per_tok", "num_experts_per_token"});
  for (const InputFile* shard : checkpoint.shards()) {
    summary.files.push_back({shard->path, shard->status.size_bytes});
  }
  try {
    const Weights weights(checkpoint);
    summary.notes = weights.notes();
    for (const Weight& weight : weights.all()) {
      add_tensor(summary, {weight.name, weight.encoding, weight.shape(),
                           weight.stored_bytes + weight.adapter_bytes});
    }
  } catch (const Error& error) {
    summary.notes.push_back(
        fmt::format("tensors are counted as stored, not unpacked: {}", error.what()));
    for (const StoredTensor& tensor : checkpoint.tensors()) {
      add_tensor(summary, {tensor.name, tensor.dtype->name, tensor.shape, tensor.data.size_bytes});
    }
  }
  return summary;
}

}  // namespace

ModelSummary summarize_model(FileSystem& files, const std::string& typed) {
  const ModelLocation location = locate_model(files, typed);
  return location.is_gguf ? summarize_gguf(read_gguf(files, location.path))
                          : summarize_checkpoint(Checkpoint(files, location.path));
}

}  // namespace kconv
