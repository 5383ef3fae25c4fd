#include "runtime/eval/resumable_pass.h"

namespace kconv {

void ResumablePass::run(size_t batch_chunks, double saving_share, const Steps& steps,
                        TokenProgress& progress) {
  const size_t layers = engine_.network().layer_count();
  const auto saved_chunks = [&] {
    return position_.end_saved - std::min(position_.end_saved, position_.done_chunks);
  };
  progress.skip(static_cast<double>(chunks_.length * (position_.done_chunks * layers +
                                                      saved_chunks() * position_.saved_layers)) /
                static_cast<double>(layers));
  while (position_.done_chunks < chunks_.count()) {
    const size_t first = position_.done_chunks;
    const size_t saved = saved_chunks();
    // With less memory than the run that saved them, the states take several batches.
    const size_t count = std::min(batch_chunks, saved != 0 ? saved : chunks_.count() - first);
    const Activations states =
        saved != 0 ? load_states(count) : embed_chunks(engine_, chunks_, first, count);
    const auto after_layer = [&](size_t layer, View) {
      steps.after_layer();
      const bool is_due = (Clock::now() - saved_at_) * saving_share >= saving_time_;
      if (is_due && count >= saved && layer + 1 < layers) save_states(states, layer + 1);
    };
    pass_layers(engine_, chunks_.length, states, saved != 0 ? position_.saved_layers : 0,
                after_layer, progress);
    steps.after_batch(states);
    position_.done_chunks += count;
    if (saved_chunks() == 0) draft_.replace_scratch(0);
    draft_.commit();
    saved_at_ = Clock::now();
  }
}

Activations ResumablePass::load_states(size_t count) const {
  Backend& backend = engine_.backend();
  Activations states = backend.allocate(count * chunks_.length, engine_.network().state_width());
  const size_t skipped = (position_.done_chunks - position_.first_saved) * chunks_.length;
  std::vector<float> values;
  for_each_slice(
      states.tokens,
      [&](size_t first, size_t tokens) {
        values.resize(tokens * states.width);
        draft_.read_scratch(kF32.bytes_for((skipped + first) * states.width),
                            writable_bytes(std::span(values)));
        const Activations slice = backend.allocate(tokens, states.width);
        backend.upload(values, slice);
        backend.copy(slice, states.rows(first, tokens));
      },
      kCopiedTokens);
  return states;
}

void ResumablePass::save_states(View states, size_t layers) {
  const Clock::time_point start = Clock::now();
  draft_.replace_scratch(kF32.bytes_for(states.tokens * states.width));
  std::vector<float> values;
  for_each_slice(
      states.tokens,
      [&](size_t first, size_t tokens) {
        values.resize(tokens * states.width);
        engine_.backend().download(states.rows(first, tokens), values);
        draft_.append_scratch(writable_bytes(std::span(values)));
      },
      kCopiedTokens);
  position_.first_saved = position_.done_chunks;
  position_.end_saved = position_.done_chunks + states.tokens / chunks_.length;
  position_.saved_layers = layers;
  draft_.commit();
  saved_at_ = Clock::now();
  saving_time_ = saved_at_ - start;
}

}  // namespace kconv
