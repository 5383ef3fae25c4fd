#include "convert/stages/spine.h"

#include <algorithm>

#include "convert/earlier_choices.h"
#include "convert/graph/leaves.h"
#include "convert/recipes/roles.h"
#include "convert/tiny_weights.h"
#include "formats/io/path.h"
#include "quant/error.h"

namespace kconv {
namespace {

constexpr size_t kLongestFolderBytes = 4095;  // that ds4 takes

// llama.cpp would load this as it is, and run it with every expert zero. Under other names it finds
// the experts missing.
void describe_plain_spine(const StoreSource& source, const SpineLabels& labels, Model& model) {
  source.architecture().describe(source.config(), model);
  model.metadata.set_string("general.name", labels.name);
  labels.store.write(model.metadata);
  write_vocabulary(labels.vocabulary, model.metadata);
  for (NamedTensor& named : model.tensors) {
    if (is_virtual(named.name)) {
      named.name = named.name.substr(0, named.name.rfind('.')) + ".virtual";
    }
  }
}

// `has_defined` tells whether a template got a variable that version 0.1.0 left undefined.
Model spine_model(const StoreSource& source, const SpineOptions& options, bool& has_defined) {
  const Architecture& architecture = source.architecture();
  const SpineDialect* dialect = architecture.spine_dialect;
  Model model{GgufMetadata(source.config().origin()), source.tensors()};
  model.metadata.set_string("general.architecture", architecture.gguf_name);
  SpineLabels labels{options.name,
                     {source.packing(), source.geometry().file_bytes, options.primary_folder,
                      options.second_folder},
                     read_vocabulary(source.checkpoint(), model.find("token_embd.weight")->rows())};
  const std::map<std::string, std::string> templates = labels.vocabulary.chat_templates;
  if (options.repacks) define_template_tokens(source.checkpoint(), labels.vocabulary);
  has_defined = templates != labels.vocabulary.chat_templates;
  if (labels.name.empty()) {
    labels.name = dialect != nullptr ? dialect->default_name : source.config()["model_type"].text();
  }
  dialect != nullptr ? dialect->describe(source.config(), labels, model)
                     : describe_plain_spine(source, labels, model);

  std::erase_if(model.tensors, [&](const NamedTensor& named) {
    const std::string_view name = named.name;
    if (name == "token_embd.weight" || name == "output.weight") return options.skips_embedding;
    const std::optional<uint64_t> layer = LayerName(name).layer;
    return layer && *layer >= options.layers.value_or(UINT64_MAX);
  });
  std::ranges::stable_partition(model.tensors,
                                [](const NamedTensor& named) { return !is_virtual(named.name); });
  return model;
}

const Codec& type_for(const NamedTensor& named, bool repacks) {
  if (is_virtual(named.name)) return named.tensor->exact_codec();
  const uint64_t columns = named.tensor->columns();
  if (stays_f32(named) || columns % kSpineQ8_0.block_weights != 0) return kF32;
  const Codec& native = named.tensor->native_codec();
  return repacks && native.bytes_for(columns) < kSpineQ8_0.bytes_for(columns) ? native : kSpineQ8_0;
}

}  // namespace

void keep_earlier_types(FileSystem& files, const std::string& manifest, bool force,
                        SpineOptions& options) {
  options.repacks = may_repack(files, manifest, force);
}

void add_spine(Plan& plan, const StoreSource& source, const std::string& path,
               const SpineOptions& options, bool is_selected) {
  for (const std::string& folder : {options.primary_folder, options.second_folder}) {
    if (folder.size() <= kLongestFolderBytes) continue;
    fail_usage("{}: cannot record a folder name of {} bytes; use a shorter path", path,
               folder.size());
  }
  bool has_defined = false;
  const Model model = spine_model(source, options, has_defined);
  std::vector<GgufTensor> tensors;
  tensors.reserve(model.tensors.size());
  const bool may_repack = source.architecture().spine_dialect == nullptr;
  const bool repacks = options.repacks && may_repack;
  bool has_repacked = false;
  plan.has_whole_spine = !options.layers && !options.skips_embedding;
  for (const NamedTensor& named : model.tensors) {
    tensors.push_back({named.name, &type_for(named, repacks), named.tensor->shape()});
    has_repacked |= *tensors.back().codec != type_for(named, false);
    plan.has_whole_spine &= *tensors.back().codec == type_for(named, may_repack);
  }

  PlannedFile& file = plan.add_file(path);
  file.is_entry = true;
  file.is_selected = is_selected;
  plan.add_bytes("header", literal_bytes(gguf_header(model.metadata, tensors)));
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (is_virtual(tensors[i].name)) {
      file.hole_bytes += round_up(tensors[i].size_bytes(), kGgufAlignment);
      continue;
    }
    source.expect_data(*model.tensors[i].tensor);
    plan.add_tensor({tensors[i].name, model.tensors[i].tensor, tensors[i].codec}, kGgufAlignment);
  }
  if (is_selected) warn_of_tiny_weights(plan, "\"kconv quantize\" can keep it in BF16");
  if (options.is_compact) {
    std::string note = compact_note(file.size_bytes, file.length_bytes());
    file.hole_bytes = 0;
    plan.add_file(path + std::string(kCompactNoteEnding)).is_selected = is_selected;
    plan.add_bytes("contents", literal_bytes(std::move(note)));
  }
  plan.options.insert(plan.options.end(), {{"primary-experts", options.primary_folder},
                                           {"dir-b-experts", options.second_folder},
                                           {"name", options.name},
                                           {"compact", options.is_compact ? "true" : "false"}});
  if (has_repacked || has_defined) plan.options.emplace_back("repack", "true");
}

Plan plan_spine(const StoreSource& source, const std::string& path, const SpineOptions& options) {
  Plan plan = source.start_plan("spine", path, false);
  add_spine(plan, source, file_name(path), options);
  plan.options.emplace_back("layers", options.layers ? std::to_string(*options.layers) : "");
  plan.options.emplace_back("skip-embed", options.skips_embedding ? "true" : "false");
  return plan;
}

}  // namespace kconv
