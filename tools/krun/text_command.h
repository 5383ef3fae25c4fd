#pragma once

#include "runtime/checksum_watch.h"
#include "runtime/eval/scores.h"
#include "tools/krun/model_command.h"
#include "tools/terminal/memory_guard.h"
#include "tools/terminal/output.h"
#include "tools/terminal/progress.h"
#include "tools/terminal/text_file.h"

namespace kconv {

// A command that takes the chunks of a text through a model, a layer at a time.
class TextCommand : public ModelCommand {
 protected:
  TextCommand(Description description, std::string_view about_text);

  // Call it before any model is opened, since it gives `store_count` stores their share of memory.
  std::unique_ptr<Backend> open_streaming_backend(size_t store_count = 1);
  // Calls `work` with a progress display, which is gone before anything is printed. Meanwhile the
  // models are checked against their downloads' hashes or their manifests.
  template <class Work>
  auto supervised(std::span<const LoadedModel* const> models, const Work& work) const {
    opening_guard_.reset();
    const ChecksumWatch watch(system_files(), models);
    for (const std::string& warning : watch.warnings()) print_diagnostic("warning: " + warning);
    ProgressDisplay display;
    const Supervision shown = display.supervision();
    const auto on_progress = [&](const Progress& progress) {
      watch.check();
      shown.report(progress);
    };
    return work(EvaluationOptions{memory_, {on_progress, shown.stop}, [&] { watch.wait(shown); }});
  }

  // Opens the text's file, so that a wrong path is found before a model is loaded.
  void open_text();
  // Reads as much of the text as the chunks need, once, and cuts it with each tokenizer. The
  // bundled one stands in for none.
  std::vector<Chunks> cut_text(std::span<const Tokenizer* const> tokenizers, size_t length,
                               size_t most);
  void refuse_if_empty(const Chunks& chunks) const;
  // Both, for one model.
  Chunks cut_text(const LoadedModel& loaded, const Tokenizer& tokenizer);
  // 512 unless the user says otherwise or the model has no room.
  size_t chunk_length(const LoadedModel& loaded) const;
  void check_length(const LoadedModel& loaded, size_t length) const;
  size_t most_chunks() const { return most_chunks_; }
  std::string text_name() const;
  bool is_forced() const { return force_; }

  static std::string describe(const Chunks& chunks, size_t batches);
  static void add_chunks(JsonWriter& document, const Chunks& chunks, size_t batches);

 private:
  void check_room_for(std::span<const ChunkCutter> cutters) const;

  std::optional<TextFile> text_file_;
  MemoryLimit memory_;
  mutable std::optional<MemoryGuard> opening_guard_;  // until a text is cut, or the work begins
  size_t length_ = 0;
  size_t most_chunks_ = SIZE_MAX;
  bool force_ = false;
};

}  // namespace kconv
