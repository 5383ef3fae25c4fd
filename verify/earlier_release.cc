#include "verify/earlier_release.h"

#include <algorithm>
#include <set>

#include "convert/executor/job_state.h"
#include "convert/sources/settings_keys.h"
#include "convert/sources/tied_head.h"
#include "convert/text.h"
#include "formats/io/path.h"
#include "formats/json_writer.h"
#include "quant/error.h"
#include "verify/meaning.h"

namespace kconv {
namespace {

// A manifest has the hash of the source's configs, and the sizes of its other small files.
bool has_other_settings(FileSystem& files, const PlanSource& source, const ManifestHead& head) {
  if (source.checkpoint != nullptr && config_hash(source) != head.origin.config) return true;
  return std::ranges::any_of(head.sources, [&](const SourceStamp& stamp) {
    if (stamp.name == kConfigName || contains(stamp.name, ".safetensors")) return false;
    const std::optional<FileStatus> status = files.status(join_path(source.folder(), stamp.name));
    const bool was_copied = std::ranges::count(head.files, stamp.name, &ManifestFile::path) != 0;
    return status ? status->size_bytes != stamp.size_bytes : was_copied;
  });
}

// A weight's codes and scales are tensors of one module.
std::string module_of(std::string_view tensor) {
  return std::string(tensor.substr(0, tensor.rfind('.')));
}

// 0.1.0 left an embedding of the linear layers' type out of the config's groups.
void check_embedding_is_named(const Checkpoint& checkpoint, Verdict& verdict) {
  const Json& groups = checkpoint.config()["quantization_config"]["config_groups"];
  if (groups.is_null()) return;
  const std::string text = JsonWriter().value(groups).finish();
  for (const StoredTensor& tensor : checkpoint.tensors()) {
    for (const std::string_view name : {"embed_tokens", "word_embeddings"}) {
      if (!tensor.name.ends_with(".weight_scale") || !module_of(tensor.name).ends_with(name) ||
          contains(text, name)) {
        continue;
      }
      verdict.problems.push_back(key_problem(
          ProblemKind::kDiffers, join_path(checkpoint.folder(), kConfigName), "quantization_config",
          "does not name the INT8 embedding, so transformers cannot run the model"));
    }
  }
}

// 0.1.0 packed any vision tower of a LLaVA.
void check_tower_loads(const Checkpoint& checkpoint, Verdict& verdict) {
  const std::string& tower = checkpoint.config()["vision_config"]["model_type"].text();
  if (!is_among(tower, "siglip_vision_model dinov2")) return;
  if (std::ranges::none_of(checkpoint.tensors(), [](const StoredTensor& tensor) {
        return contains(tensor.name, "vision_tower.") && tensor.name.ends_with(".weight_packed");
      })) {
    return;
  }
  verdict.problems.push_back(key_problem(
      ProblemKind::kDiffers, join_path(checkpoint.folder(), kConfigName), "quantization_config",
      "packs the vision tower, so transformers cannot load the model"));
}

// 0.1.0 untied a quantized head only in the outer config.
void check_head_is_untied(const Checkpoint& checkpoint, Verdict& verdict) {
  const Json& config = checkpoint.config();
  if (config["model_type"].text() != "llava" || !ties_text_model(config) ||
      std::ranges::none_of(checkpoint.tensors(), [](const StoredTensor& tensor) {
        return tensor.name.ends_with("lm_head.weight_packed");
      })) {
    return;
  }
  verdict.problems.push_back(
      key_problem(ProblemKind::kDiffers, join_path(checkpoint.folder(), kConfigName), "text_config",
                  "ties a packed head, so transformers cannot load the model"));
}

// False if the files are neither a GGUF nor a checkpoint.
bool compare_meaning(FileSystem& files, const Plan& plan, const ManifestHead& head,
                     std::string_view start, const Scope& scope, const VerifyOptions& options,
                     Verdict& verdict) {
  const auto entry = std::ranges::find_if(head.files, &ManifestFile::is_entry);
  if (entry == head.files.end() || !entry->path.starts_with(start)) return false;
  const bool is_checkpoint = entry->path == kIndexName;
  std::optional<Checkpoint> checkpoint;
  std::optional<GgufModel> gguf;
  try {
    if (is_checkpoint) {
      const Weights readable(checkpoint.emplace(files, plan.root()));
    } else {
      gguf = read_gguf(files, plan.real_path(entry->path));
    }
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::kInput) throw;
    verdict.problems.push_back({ProblemKind::kMalformed, plan.artifact, error.what()});
    return true;
  }
  if (checkpoint) {
    compare_checkpoint(*checkpoint, *plan.source.checkpoint, scope, options, verdict);
    check_embedding_is_named(*checkpoint, verdict);
    check_tower_loads(*checkpoint, verdict);
    check_head_is_untied(*checkpoint, verdict);
  } else if (gguf) {
    const std::span<const PlannedFile> all = plan.files;
    const auto planned = is_spine(gguf->metadata) ? all.first(1) : all;
    compare_gguf(*gguf, planned_model(plan, planned), scope, options, verdict);
  }
  return true;
}

}  // namespace

void judge_earlier_release(FileSystem& files, const Plan& plan, const std::string& manifest,
                           std::string_view start, std::span<const Problem> doubts,
                           const VerifyOptions& options, Verdict& verdict) {
  ManifestHead head = ManifestReader(files, manifest).head();
  head.follow_rename(plan.artifact);
  std::set<std::string> modules;
  for (const Problem& doubt : doubts) modules.insert(module_of(doubt.tensor));
  const Scope scope{Choices::kKept,
                    [&](std::string_view name) { return modules.contains(module_of(name)); }};

  Verdict own;
  const bool is_judged = compare_meaning(files, plan, head, start, scope, options, own);
  if (own.problems.empty() && !doubts.empty() &&
      (!is_judged || has_other_settings(files, plan.source, head))) {
    own.problems.push_back(doubts.front());
  }
  for (const PlannedFile& file : plan.files) {
    const bool has_tensors = std::ranges::any_of(plan.sections_of(file), &Section::is_tensor);
    if (head.experts || (is_judged && has_tensors) ||
        std::ranges::count(head.files, file.path, &ManifestFile::path) != 0) {
      continue;
    }
    const Problem absent = problem_with(ProblemKind::kMissing, plan.real_path(file.path),
                                        "would be written today, but is not in the manifest");
    has_tensors ? own.problems.push_back(absent) : own.warnings.push_back(absent.message);
  }
  verdict.problems.insert(verdict.problems.end(), own.problems.begin(), own.problems.end());
  verdict.warnings.insert(verdict.warnings.end(), own.warnings.begin(), own.warnings.end());
  if (own.problems.empty() && !doubts.empty()) {
    verdict.notes.push_back(
        plan.artifact +
        " was begun by another release of kconv, or before a small file of its source changed; "
        "what "
        "would now be made otherwise has its recorded checksums, and was compared by its keys and "
        "values");
  }
}

}  // namespace kconv
