// A saved base that is stopped part of the way.
#include <numeric>

#include "quant/error.h"
#include "runtime/cpu/cpu_backend.h"
#include "runtime/eval/saved_base.h"
#include "tests/support/files.h"

namespace kconv {
namespace {

class StoppedBase : public ScratchTest {
 protected:
  // Counts the tokens that go through the model, and may stop before a batch.
  class Counting final : public Predictions {
   public:
    Counting(std::unique_ptr<Predictions> source, size_t stop_at, size_t& computed)
        : source_(std::move(source)), stop_at_(stop_at), computed_(computed) {}

    size_t vocabulary_size() const override { return source_->vocabulary_size(); }
    size_t layer_count() const override { return source_->layer_count(); }
    void plan(MemoryPlan& plan, bool has_traces) override { source_->plan(plan, has_traces); }
    void start_batch(size_t first_chunk, size_t count, TokenProgress& progress) override {
      if (first_chunk == stop_at_) fail_resource("stopped; go on");
      computed_ += count;
      source_->start_batch(first_chunk, count, progress);
    }
    void logits(size_t chunk, size_t first, std::span<float> out) override {
      source_->logits(chunk, first, out);
    }
    Traces traces(TokenProgress& progress) override { return source_->traces(progress); }

   private:
    std::unique_ptr<Predictions> source_;
    size_t stop_at_;
    size_t& computed_;
  };

  // Six chunks in batches of two. Gives how many were computed.
  size_t save(const std::string& name, size_t stop_at = SIZE_MAX) const {
    const LoadedModel loaded(system_files(), model_);
    const Tokenizer tokenizer(loaded.vocabulary(), loaded.origin());
    const std::unique_ptr<Backend> backend = make_cpu_backend({});
    Chunks chunks{8, std::vector<Token>(48)};
    std::iota(chunks.tokens.begin(), chunks.tokens.end(), 40);
    size_t computed = 0;
    const std::unique_ptr<Predictions> base = saving(
        std::make_unique<Counting>(predict_with(loaded, *backend, chunks), stop_at, computed),
        system_files(), path(name), chunks, loaded, tokenizer, *backend);
    MemoryPlan plan(chunks);
    base->plan(plan, true);
    const Supervision supervision;
    TokenProgress progress(supervision, "evaluating", 1000);
    std::vector<float> logits(chunks.scored_count() * base->vocabulary_size());
    for (size_t chunk = 0; chunk < chunks.count(); ++chunk) {
      if (chunk % 2 == 0) base->start_batch(chunk, 2, progress);
      base->logits(chunk, 0, logits);
    }
    base->traces(progress);
    return computed;
  }

  const std::string model_ = copy_of("scribe");
};

TEST_F(StoppedBase, GoesOnToTheSameBytesAndOnlyWithItsOwnModel) {
  EXPECT_EQ(save("unbroken"), 6);
  EXPECT_THROW(save("a", 4), Error);
  EXPECT_EQ(save("a"), 3);  // the first chunk again, for its sketches
  EXPECT_TRUE(read_file(path("a")) == read_file(path("unbroken")));
  EXPECT_FALSE(exists(path(".kconv-tmp-a")));

  EXPECT_THROW(save("b", 4), Error);
  replace_in_file(model_ + "/config.json", "{", "{ ");
  EXPECT_THROW(save("b", 2), Error);
  EXPECT_EQ(save("b"), 5);
}

}  // namespace
}  // namespace kconv
