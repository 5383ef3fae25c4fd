#pragma once

#include <chrono>

#include "formats/resumable_draft.h"
#include "runtime/eval/layer_pass.h"

namespace kconv {

// How far a text has been taken through a model.
struct PassPosition {
  uint64_t done_chunks = 0;
  // The draft's scratch data are these chunks' states after `saved_layers`. There may be none.
  uint64_t first_saved = 0;
  uint64_t end_saved = 0;
  uint64_t saved_layers = 0;
};

// Takes all the chunks through a model, and commits a draft after each batch. One batch may take
// days, so it also commits between layers, along with the states.
class ResumablePass {
 public:
  struct Steps {
    std::function<void()> after_layer;             // puts what it has gathered into the draft
    std::function<void(View states)> after_batch;  // likewise
  };

  // `position` must be among the draft's counters. The arguments must outlive it.
  ResumablePass(const Engine& engine, const Chunks& chunks, ResumableDraft& draft,
                PassPosition& position)
      : engine_(engine), chunks_(chunks), draft_(draft), position_(position) {}

  // Goes on from the position. Commits between layers take at most `saving_share` of the time.
  void run(size_t batch_chunks, double saving_share, const Steps& steps, TokenProgress& progress);

 private:
  using Clock = std::chrono::steady_clock;
  // At a time, which is few enough to need no place in the memory plan.
  static constexpr size_t kCopiedTokens = 16;

  Activations load_states(size_t count) const;
  void save_states(View states, size_t layers);

  const Engine& engine_;
  const Chunks& chunks_;
  ResumableDraft& draft_;
  PassPosition& position_;
  Clock::time_point saved_at_;
  Clock::duration saving_time_{};
};

}  // namespace kconv
