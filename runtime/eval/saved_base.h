// A model's predictions in a file, to compare others with. The format is in docs/evaluate.md.
#pragma once

#include "runtime/eval/endings.h"
#include "runtime/eval/pooling.h"
#include "runtime/eval/predictions.h"
#include "runtime/eval/reach.h"

namespace kconv {

inline constexpr std::string_view kSavedBaseType = "krun-base";

struct SavedBase {
  std::unique_ptr<Predictions> predictions;
  std::vector<SketchedTable> embeddings;  // none in the first bases
  Chunks chunks;  // without their `bos`; only fewer of them may be asked for
  Hash vocabulary;
  std::optional<Endings> endings;  // nor these
  std::optional<Reach> reach;      // nor this
  std::optional<Hash> splitting;   // nor this
  std::optional<Pooling> pooling;  // nor this
  std::optional<Hash> chat_template;
  std::optional<Hash> token_rules;
  bool is_indexer_unjudged = false;
  std::optional<Hash> stamp;  // of the model's files, as stamp_of() gives it
};

// An indexer keeps every position until there are more than its top-k. A store that lacks its own
// runs only that far.
bool has_unjudged_indexer(const LoadedModel& loaded, const Chunks& chunks);

// Empty if `path` is anything else, such as a model.
std::optional<SavedBase> open_saved_base(FileSystem& files, const std::string& path);

// Passes on what `source` gives, and writes it to `path`, which appears once the traces are in.
// It goes on from the chunks that a stopped run has saved. `chunks` must outlive the result.
std::unique_ptr<Predictions> saving(std::unique_ptr<Predictions> source, FileSystem& files,
                                    const std::string& path, const Chunks& chunks,
                                    const LoadedModel& loaded, const Tokenizer& tokenizer,
                                    Backend& backend);

}  // namespace kconv
