#include "convert/stages/split.h"

#include "convert/models/gguf_model.h"
#include "formats/io/path.h"

namespace kconv {
namespace {

// Without `options`, into one file.
Plan plan_copy(std::string stage, const GgufModel& source, const std::string& path,
               const SplitOptions* options, const KeyEdits& edits) {
  Model model = model_of(source, Checks::kNone);
  edits.apply(model.metadata);
  std::vector<Section> sections;
  for (const auto& [name, tensor] : model.tensors) {
    sections.push_back({name, tensor, &tensor->exact_codec()});
  }

  Plan plan{.stage = std::move(stage), .source = {.gguf = &source}, .artifact = named_path(path)};
  SplitLayout layout{{0, sections.size()}, false};
  if (options != nullptr) {
    options->add_options(plan);
    layout = {choose_splits(sections, *options, nullptr, plan.notes).starts, true};
  }
  edits.add_options(plan.options);
  add_gguf_files(plan, std::move(model.metadata), std::move(sections), layout);
  return plan;
}

}  // namespace

Plan plan_split(const GgufModel& source, const std::string& path, const SplitOptions& options,
                const KeyEdits& edits) {
  return plan_copy("split", source, path, &options, edits);
}

Plan plan_merge(const GgufModel& source, const std::string& path, const KeyEdits& edits) {
  return plan_copy("merge", source, path, nullptr, edits);
}

}  // namespace kconv
