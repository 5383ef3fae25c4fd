#include "convert/stages/quantize.h"

#include "convert/graph/leaves.h"
#include "formats/gguf.h"
#include "formats/io/path.h"
#include "formats/vocabulary/vocabulary.h"
#include "quant/error.h"

namespace kconv {
namespace {

void set_split_keys(GgufMetadata& metadata, size_t index, size_t count, size_t tensor_count) {
  metadata.set_u16("split.no", static_cast<uint16_t>(index));
  metadata.set_u16("split.count", static_cast<uint16_t>(count));
  metadata.set_i32("split.tensors.count", static_cast<int32_t>(tensor_count));
}

std::vector<size_t> choose_splits(const GgufMetadata& metadata, std::span<const GgufTensor> tensors,
                                  uint64_t most_bytes) {
  constexpr uint64_t kEntryBytes = 64;       // more than a tensor's entry needs besides its name
  constexpr uint64_t kSplitKeysBytes = 160;  // more than a header with only the split keys
  std::vector<uint64_t> sizes;
  for (const GgufTensor& tensor : tensors) {
    sizes.push_back(round_up(tensor.size_bytes(), kGgufAlignment) + tensor.name.size() +
                    kEntryBytes);
  }
  return split_by_size(sizes, most_bytes, kSplitKeysBytes, gguf_header(metadata, {}).size());
}

}  // namespace

Plan plan_quantize(const Weights& weights, const std::string& path,
                   const QuantizeOptions& options) {
  const Checkpoint& source = weights.checkpoint();
  Model model = build_model(weights);
  const Recipe recipe = choose_types(model, *options.mix, options.is_pure);
  // Never the folder's name, which would make the bytes depend on where the source lies.
  const std::string name =
      options.name.empty() ? source.config()["model_type"].text() : options.name;
  model.metadata.set_string("general.type", "model");
  model.metadata.set_string("general.name", name);
  model.metadata.set_u32("general.file_type", recipe.file_type);
  model.metadata.set_u32("general.quantization_version", 2);
  write_vocabulary(
      read_vocabulary(source, model.find("token_embd.weight")->rows(), options.pre_tokenizer),
      model.metadata);

  Plan plan{.stage = "quantize",
            .source = &source,
            .artifact = named_path(path),
            .options = {{"type", std::string(options.mix->name)},
                        {"pure", options.is_pure ? "true" : "false"},
                        {"split-max-size", std::to_string(options.split_max_bytes)},
                        {"name", name},
                        {"pre-tokenizer", options.pre_tokenizer}},
            .dropped = model.dropped,
            .notes = recipe.notes};
  plan.notes.insert(plan.notes.end(), model.notes.begin(), model.notes.end());

  std::vector<GgufTensor> tensors;
  tensors.reserve(model.tensors.size());
  for (size_t i = 0; i < model.tensors.size(); ++i) {
    tensors.push_back({model.tensors[i].name, recipe.types[i], model.tensors[i].tensor->shape()});
  }
  const std::vector<size_t> starts =
      choose_splits(model.metadata, tensors, options.split_max_bytes);
  const size_t count = starts.size() - 1;
  const std::string whole = file_name(path);
  if (count > UINT16_MAX) {
    fail_usage("{}: would need {} splits; raise --split-max-size", path, count);
  }
  if (SplitName::parse(whole)) {
    fail_usage("{}: is the name of one split; leave out the numbers, which are added as needed",
               path);
  }
  plan.is_confusable = [whole](std::string_view other) {
    const std::optional<SplitName> split = SplitName::parse(other);
    return other == whole || (split && split->prefix == SplitName::of(whole, 1, 1).prefix);
  };

  for (uint32_t split = 0; split < count; ++split) {
    GgufMetadata metadata = std::exchange(model.metadata, GgufMetadata());
    if (count > 1) set_split_keys(metadata, split, count, tensors.size());
    plan.add_file(count > 1 ? SplitName::of(whole, split + 1, count).path() : whole).is_entry =
        split == 0;
    const std::span own =
        std::span(tensors).subspan(starts[split], starts[split + 1] - starts[split]);
    plan.add_bytes("header", literal_bytes(gguf_header(metadata, own)));
    for (size_t i = starts[split]; i < starts[split + 1]; ++i) {
      plan.add_tensor({tensors[i].name, model.tensors[i].tensor, tensors[i].codec}, kGgufAlignment);
    }
  }
  return plan;
}

}  // namespace kconv
