#include "convert/replanner.h"

#include <algorithm>
#include <charconv>

#include "convert/recipes/calibration.h"
#include "convert/stages/compress.h"
#include "convert/stages/dequant.h"
#include "convert/stages/indexer.h"
#include "convert/stages/quantize.h"
#include "convert/stages/resident.h"
#include "convert/stages/spine.h"
#include "convert/stages/split.h"
#include "formats/io/path.h"
#include "formats/model_location.h"
#include "quant/error.h"

namespace kconv {
namespace {

// One that is malformed gives another plan, which the comparison then shows.
uint64_t number_or(std::string_view text, uint64_t absent) {
  std::from_chars(text.begin(), text.end(), absent);
  return absent;
}

bool is_set(const ManifestHead& head, std::string_view name) { return head.option(name) == "true"; }

std::vector<std::string> all_named(const ManifestHead& head, std::string_view name) {
  std::vector<std::string> values;
  for (const auto& [key, value] : head.options) {
    if (key == name) values.push_back(value);
  }
  return values;
}

const Codec* recorded_type(const ManifestHead& head, std::string_view name) {
  return head.option(name).empty() ? nullptr : &type_named(head.option(name));
}

SplitOptions recorded_splits(const ManifestHead& head) {
  return {number_or(head.option("split-max-size"), kNoLimit),
          number_or(head.option("split-max-tensors"), kNoLimit),
          is_set(head, "no-tensor-first-split")};
}

KeyEdits recorded_edits(const ManifestHead& head) {
  KeyEdits edits;
  for (const auto& [key, value] : head.options) {
    if (key == "override-kv") edits.set(value);
    if (key == "remove-kv") edits.remove(value);
  }
  return edits;
}

QuantizeOptions recorded_quantizing(const ManifestHead& head) {
  QuantizeOptions options{.types = {.mix = &mix_named(head.option("type")),
                                    .is_pure = is_set(head, "pure"),
                                    .output_type = recorded_type(head, "output-tensor-type"),
                                    .embedding_type = recorded_type(head, "token-embedding-type"),
                                    .leaves_output = is_set(head, "leave-output-tensor")},
                          .has_flat_head = is_set(head, "flat-head"),
                          .compensates = !is_set(head, "no-covariance"),
                          .splits = recorded_splits(head),
                          .name = head.option("name"),
                          .has_labels = is_set(head, "labels"),
                          .pre_tokenizer = head.option("pre-tokenizer"),
                          .edits = recorded_edits(head),
                          .unsplits_mla = is_set(head, "unsplit-mla"),
                          .allows_incompatible = true,
                          .allows_requantizing = true,
                          .keeps_splits = is_set(head, "keep-split")};
  if (const std::string experts = head.option("experts"); !experts.empty()) {
    options.types.experts = {experts == "native" ? nullptr : &type_named(experts),
                             is_set(head, "experts-decides-rest")};
  }
  for (const std::string& rule : all_named(head, "tensor-type")) {
    options.types.rules.emplace_back(rule, "the manifest", true);
  }
  const std::string pruned = head.option("prune-layers");
  for (size_t at = 0; at < pruned.size(); at = std::min(pruned.find(',', at), pruned.size()) + 1) {
    options.pruned_layers.insert(number_or(std::string_view(pruned).substr(at), 0));
  }
  return options;
}

SpineOptions recorded_spine(const ManifestHead& head) {
  const std::string layers = head.option("layers");
  return {head.option("primary-experts"),
          head.option("dir-b-experts"),
          head.option("name"),
          is_set(head, "compact"),
          layers.empty() ? std::nullopt : std::optional(number_or(layers, 0)),
          is_set(head, "skip-embed"),
          is_set(head, "repack")};
}

}  // namespace

Replanner::Replanner(FileSystem& files, const std::string& typed, std::string imatrix,
                     Planning planning)
    : files_(files), imatrix_path_(std::move(imatrix)), planning_(std::move(planning)) {
  const ModelLocation location = locate_model(files, typed);
  path_ = location.path;
  if (location.is_gguf) {
    gguf_ = read_gguf(files, path_);
  } else {
    checkpoint_.emplace(files, path_);
  }
}

const Checkpoint& Replanner::checkpoint() const {
  if (!checkpoint_) {
    fail_input("{}: is a GGUF; give --source the checkpoint that the artifact was made from",
               path_);
  }
  return *checkpoint_;
}

const StoreSource& Replanner::store_source() {
  return store_source_ ? *store_source_ : store_source_.emplace(checkpoint());
}

const Imatrix* Replanner::open_imatrix(const ManifestHead& head, const std::string& artifact) {
  const std::string name = head.option("imatrix");
  if (name.empty()) return nullptr;
  std::string path = imatrix_path_;
  for (const std::string& place : {join_path(parent_path(artifact), name), name}) {
    if (path.empty() && files_.status(place)) path = place;
  }
  if (path.empty()) {
    fail_usage("{}: was made with the importance matrix {}; name it with --imatrix", artifact,
               name);
  }
  Imatrix& imatrix = imatrix_.emplace(read_imatrix(files_, path));
  // The output has its name, which it may have lost since.
  imatrix.input->name = name;
  for (const bool excludes : {false, true}) {
    const std::vector<std::string> parts =
        all_named(head, excludes ? "exclude-weights" : "include-weights");
    if (!parts.empty()) select_entries(imatrix, parts, excludes);
  }
  return &imatrix;
}

Plan Replanner::replan_quantize(const ManifestHead& head, const std::string& artifact) {
  if (const std::optional<GroupType> type = GroupType::parse(head.option("type"))) {
    CompressOptions options{*type, GroupType::parse(head.option("token-embedding-type")),
                            GroupType::parse(head.option("output-tensor-type")),
                            number_or(head.option("max-shard-size"), kUsualShardBytes)};
    options.is_recorded = true;
    options.repacks = is_set(head, "repack");
    return plan_compress(Weights(checkpoint()), artifact, options);
  }
  QuantizeOptions options = recorded_quantizing(head);
  options.types.uses_mixes_of_0_1 = !gguf_ && !options.has_labels;
  options.planning = planning_;
  options.imatrix = open_imatrix(head, artifact);
  return gguf_ ? plan_quantize(*gguf_, artifact, options)
               : plan_quantize(Weights(checkpoint()), artifact, options);
}

Plan Replanner::replan_store_part(const ManifestHead& head, const std::string& artifact) {
  const StoreSource& source = store_source();
  if (head.stage == "spine") return plan_spine(source, artifact, recorded_spine(head));
  if (head.stage == "extract --out-indexer") return plan_indexer(source, artifact);
  if (head.stage == "extract --out-meta") return plan_meta(source, artifact);
  if (head.stage == "extract --out-resident") {
    return plan_resident(source, artifact,
                         head.files.empty() ? "." : parent_path(head.files.front().path));
  }
  Plan plan = source.start_plan(head.stage, artifact, true);
  if (head.stage != "extract") return plan;
  add_spine(plan, source, std::string(kSpineName), recorded_spine(head));
  if (has_indexer(source)) add_indexer(plan, source, std::string(kIndexerPrefix));
  return plan;
}

Plan Replanner::replan(const ManifestHead& head, const std::string& artifact) {
  if (head.stage == "quantize") return replan_quantize(head, artifact);
  if (head.stage == "dequant") {
    return plan_dequant(
        Weights(checkpoint()), artifact,
        {recorded_type(head, "dtype"), number_or(head.option("max-shard-size"), kUsualShardBytes)});
  }
  if (head.stage == "spine" || head.stage.starts_with("extract")) {
    return replan_store_part(head, artifact);
  }
  if (head.stage != "split" && head.stage != "merge") {
    fail_input("{}: was made by \"kconv {}\", which this version lacks; upgrade kconv", artifact,
               head.stage);
  }
  if (!gguf_) {
    fail_input("{}: is not a GGUF; give --source the one that \"kconv {}\" read", path_,
               head.stage);
  }
  return head.stage == "merge"
             ? plan_merge(*gguf_, artifact, recorded_edits(head))
             : plan_split(*gguf_, artifact, recorded_splits(head), recorded_edits(head));
}

}  // namespace kconv
