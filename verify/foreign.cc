#include "verify/foreign.h"

#include <algorithm>

#include "convert/models/activations.h"
#include "convert/models/gguf_model.h"
#include "convert/replanner.h"
#include "convert/stages/quantize.h"
#include "convert/tensor_scales.h"
#include "formats/model_location.h"
#include "quant/error.h"
#include "verify/download.h"
#include "verify/meaning.h"

namespace kconv {
namespace {

// The model that "kconv quantize" would write, in the layout that `gguf` has.
Model converted(const Checkpoint& source, const GgufModel& gguf, Verdict& verdict) {
  const auto has = [&](std::string_view name) {
    return std::ranges::count(gguf.tensors, name, &GgufTensor::name) != 0;
  };
  const bool is_unsplit = has("blk.0.attn_kv_b.weight") && !has("blk.0.attn_k_b.weight");
  const Weights weights(source);
  Model model = build_model(weights, is_unsplit);
  Model repacked = model;
  split_off_scales(repacked, false);
  try {
    const Plan plan = plan_quantize(weights, "source.gguf",
                                    {.types = {.mix = &mix_named("F32")},
                                     .unsplits_mla = is_unsplit,
                                     .allows_incompatible = true});
    Model planned = planned_model(plan, plan.files);
    describe_activations(source, repacked.tensors, planned.metadata);
    return planned;
  } catch (const Error& error) {
    if (error.kind() == ErrorKind::kResource || error.kind() == ErrorKind::kInterrupted) throw;
    verdict.problems.push_back(problem_with(
        ProblemKind::kUnchecked, gguf.metadata.origin(),
        fmt::format("its vocabulary has nothing to be compared with: {}", error.what())));
  }
  for (const GgufMetadata::Entry& entry : gguf.metadata.entries()) {
    if (entry.key.starts_with("tokenizer.") || entry.key.starts_with("kconv.tokenizer.")) {
      model.metadata.set(entry);
    }
  }
  return model;
}

void refuse_if_same(const PlanSource& own, const PlanSource& source, const std::string& typed) {
  const auto is_same = [](const InputFile* a, const InputFile* b) {
    return a->status.same_file(b->status);
  };
  if (std::ranges::equal(own.inputs(), source.inputs(), is_same)) {
    fail_usage(
        "{}: is the source itself; give --source what it was made from, or check a download with "
        "--checksums",
        typed);
  }
}

void check_own_hashes(FileSystem& files, const ModelLocation& location, const PlanSource& model,
                      const VerifyOptions& options, Verdict& verdict) {
  const std::optional<Verdict> own =
      options.checksums ? check_download(files, location, options) : std::nullopt;
  if (!own) return SourceShards(files, model, options, verdict).check_all();
  verdict.problems.insert(verdict.problems.end(), own->problems.begin(), own->problems.end());
  verdict.warnings.insert(verdict.warnings.end(), own->warnings.begin(), own->warnings.end());
  verdict.download_command = own->download_command;
}

}  // namespace

Verdict compare_foreign(FileSystem& files, const std::string& typed, const VerifyOptions& options) {
  const ModelLocation location = locate_model(files, typed);
  if (options.repairs) {
    fail_usage(
        "{}: has no manifest, so its bytes cannot be made again; leave out --repair, and convert "
        "the source anew",
        typed);
  }
  // With both, the check of the files themselves reads their hashes in place of their headers.
  const bool is_hashed_later = options.checksums && options.sample != 0;
  Verdict verdict;
  std::optional<GgufModel> gguf;
  std::optional<Checkpoint> checkpoint;
  try {
    if (location.is_gguf) {
      gguf = read_gguf(files, location.path);
    } else {
      checkpoint.emplace(files, location.path);
    }
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::kInput) throw;
    if (is_hashed_later) {
      verdict.problems.push_back({ProblemKind::kMalformed, location.path, error.what()});
    }
  }
  const Replanner source(files, options.source, "");
  // Otherwise what cannot be opened is reported by the check of its headers.
  if (!gguf && !checkpoint) return verdict;
  const PlanSource model{checkpoint ? &*checkpoint : nullptr, gguf ? &*gguf : nullptr};
  refuse_if_same(model, source.files(), typed);

  SourceShards shards(files, source.files(), options, verdict);
  if (shards.are_checked_first()) shards.check_all();
  if (!verdict.problems.empty()) return verdict;
  shards.warn_of_zeros();
  if (checkpoint) {
    compare_checkpoint(*checkpoint, source.checkpoint(), {}, options, verdict);
  } else if (source.gguf() != nullptr) {
    compare_gguf(*gguf, model_of(*source.gguf(), Checks::kFloatsAndBlocks), {}, options, verdict);
  } else {
    compare_gguf(*gguf, converted(source.checkpoint(), *gguf, verdict), {}, options, verdict);
  }
  if (gguf) check_tensor_types(*gguf, source.gguf(), verdict);
  if (options.sample == 0) check_own_hashes(files, location, model, options, verdict);
  if (source.files().checkpoint != nullptr && source.files().checkpoint->adapter() != nullptr) {
    verdict.warnings.push_back(typed +
                               ": may pass without the source's adapter, if that changes the "
                               "weights less than their type does; judge it with \"krun compare\"");
  }
  verdict.notes.emplace_back(
      "with no manifest, tensors are judged block by block, which does not show a change as small "
      "as their type's own error");
  return verdict;
}

}  // namespace kconv
