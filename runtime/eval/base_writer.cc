#include "convert/version.h"
#include "formats/gguf_draft.h"
#include "quant/error.h"
#include "runtime/eval/base_format.h"
#include "runtime/eval/model_stamp.h"
#include "runtime/eval/saved_base.h"

namespace kconv {
namespace {

using namespace base_format;  // NOLINT(google-build-using-namespace)

GgufMetadata metadata_of(const Chunks& chunks, const Tokenizer& tokenizer, const Reach& reach,
                         const LoadedModel& loaded) {
  const Endings endings = endings_of(tokenizer);
  const Pooling pooling = Pooling::of(loaded.model());
  GgufMetadata metadata;
  metadata.set_string("general.type", kSavedBaseType);
  metadata.set_u32("base.version", kVersion);
  metadata.set_string("base.vocabulary", vocabulary_fingerprint(tokenizer).hex());
  metadata.set_string("base.splitting", splitting_fingerprint(tokenizer).hex());
  if (const std::optional<Hash> hash = template_fingerprint(tokenizer)) {
    metadata.set_string("base.chat_template", hash->hex());
  }
  metadata.set_string("base.token_rules", rules_fingerprint(tokenizer).hex());
  metadata.set_string("base.stamp", stamp_of(loaded).hex());
  metadata.set_u32("base.chunk_size", chunks.length);
  metadata.set_i32s("base.tokens",
                    std::vector<int32_t>(chunks.tokens.begin(), chunks.tokens.end()));
  metadata.set_i32s("base.end_tokens",
                    std::vector<int32_t>(endings.all.begin(), endings.all.end()));
  metadata.set_bool("base.has_all_end_tokens", endings.has_all);
  metadata.set_bool("base.add_eos_token", endings.adds_eos);
  if (endings.eos) metadata.set_u32("base.eos_token", *endings.eos);
  metadata.set_u32("base.context_length", reach.context);
  metadata.set_i32s("base.windows", reach.windows);
  metadata.set_f32s(kFrequenciesKey, reach.frequencies);
  metadata.set_u32("base.pooling_type", pooling.type);
  if (pooling.has_head) metadata.set_bool("base.pooling_head", true);
  if (has_unjudged_indexer(loaded, chunks)) metadata.set_bool("base.unjudged_indexer", true);
  metadata.set_string(kKeysHashKey, hash_of_other_keys(metadata));
  return metadata;
}

// Whose logits a draft holds. The keys tell the rest.
uint64_t mark_of_run(const LoadedModel& loaded, const Backend& backend) {
  Hasher hasher;
  hasher.add_field(this_version());
  hasher.add_field(backend.name());
  hasher.add_field(stamp_of(loaded).hex());
  return hasher.result().low;
}

// Until it is published, a draft has its run's mark in place of the keys' checksum. The same run
// takes up each chunk whose rows have their checksums.
class Saving final : public Predictions {
 public:
  Saving(std::unique_ptr<Predictions> source, FileSystem& files, const std::string& path,
         const Chunks& chunks, const LoadedModel& loaded, const Tokenizer& tokenizer,
         Backend& backend)
      : source_(std::move(source)),
        chunks_(chunks),
        keys_checksum_(checksum_of_keys(chunks, vocabulary_fingerprint(tokenizer))),
        tables_(sketch_embeddings(loaded.model())),
        draft_(files, path,
               metadata_of(chunks, tokenizer, reach_of(loaded.model(), backend), loaded),
               parts_of(chunks, vocabulary_size(), layer_count(), tables_),
               GgufDraft::Leftover::kReuse) {
    const uint64_t mark = mark_of_run(loaded, backend);
    if (draft_.is_reused() && read_checksum(kOfKeys) == mark) {
      draft_.keep(true);
      while (kept_chunks_ < chunks.count() && is_whole(kept_chunks_)) ++kept_chunks_;
      return;
    }
    if (draft_.is_reused()) {
      for (size_t row = 0; row < row_of(chunks.count()); ++row) write_checksum(kOfLogits + row, 0);
      draft_.sync();
    }
    write_checksum(kOfKeys, mark);
  }

  size_t vocabulary_size() const override { return source_->vocabulary_size(); }
  size_t layer_count() const override { return source_->layer_count(); }
  void plan(MemoryPlan& plan, bool has_traces) override {
    require(has_traces);
    source_->plan(plan, has_traces);
  }

  void start_batch(size_t first_chunk, size_t count, TokenProgress& progress) override {
    if (first_chunk != 0) draft_.keep(true);
    const size_t kept = std::min(count, kept_chunks_ - std::min(kept_chunks_, first_chunk));
    // The sketches are the first chunk's, and are not kept.
    const size_t repeated = first_chunk == 0 && kept != 0 ? 1 : 0;
    if (repeated != 0) source_->start_batch(0, 1, progress);
    progress.skip(static_cast<double>((kept - repeated) * chunks_.length));
    if (kept < count) source_->start_batch(first_chunk + kept, count - kept, progress);
  }

  void logits(size_t chunk, size_t first, std::span<float> out) override {
    const size_t row = row_of(chunk) + first;
    const size_t width = vocabulary_size();
    if (chunk < kept_chunks_) {
      draft_.read(kLogits, writable_bytes(out), kF32.bytes_for(row * width));
    } else {
      source_->logits(chunk, first, out);
    }
    // What a failed sync dropped can still be read, so kept rows are written again.
    draft_.write(kLogits, kF32.bytes_for(row * width), writable_bytes(out));
    for (size_t i = 0; i < out.size() / width; ++i) {
      write_checksum(kOfLogits + row + i, checksum_of(out.subspan(i * width, width)));
    }
  }

  void end_batches() override { source_->end_batches(); }

  Traces traces(TokenProgress& progress) override {
    write_embeddings();
    draft_.keep(true);
    Traces traces = source_->traces(progress);
    draft_.write(kSketches, 0, writable_bytes(std::span(traces.sketches)));
    draft_.write(kContinuations, 0, writable_bytes(std::span(traces.continuations)));
    write_checksum(kOfSketches, checksum_of(std::span(traces.sketches)));
    write_checksum(kOfContinuations, checksum_of(std::span(traces.continuations)));
    write_checksum(kOfKeys, keys_checksum_);
    draft_.publish();
    return traces;
  }

 private:
  size_t row_of(size_t chunk) const { return chunk * chunks_.scored_count(); }

  bool is_whole(size_t chunk) const {
    std::vector<float> values(vocabulary_size());
    for (size_t row = row_of(chunk); row < row_of(chunk + 1); ++row) {
      draft_.read(kLogits, writable_bytes(std::span(values)), kF32.bytes_for(row * values.size()));
      if (checksum_of(std::span(values)) != read_checksum(kOfLogits + row)) return false;
    }
    return true;
  }

  void write_embeddings() {
    size_t place = kOfLogits + row_of(chunks_.count());
    for (size_t i = 0; i < tables_.size(); ++i) {
      for (uint64_t slice = 0; slice < tables_[i].slice_count(); ++slice) {
        std::vector<float> values = tables_[i].read(slice);
        draft_.write(kPartCount + i,
                     kF32.bytes_for(slice * SketchedTable::kSliceRows * kSketchWidth),
                     writable_bytes(std::span(values)));
        write_checksum(place++, checksum_of(std::span(values)));
      }
    }
  }

  uint64_t read_checksum(size_t place) const {
    uint64_t checksum = 0;
    draft_.read(kChecksums, writable_bytes(std::span(&checksum, 1)), place * sizeof checksum);
    return checksum;
  }
  void write_checksum(size_t place, uint64_t checksum) {
    draft_.write(kChecksums, place * sizeof checksum, writable_bytes(std::span(&checksum, 1)));
  }

  std::unique_ptr<Predictions> source_;
  const Chunks& chunks_;
  uint64_t keys_checksum_;
  std::vector<SketchedTable> tables_;
  GgufDraft draft_;
  size_t kept_chunks_ = 0;  // from a run that was stopped
};

}  // namespace

std::unique_ptr<Predictions> saving(std::unique_ptr<Predictions> source, FileSystem& files,
                                    const std::string& path, const Chunks& chunks,
                                    const LoadedModel& loaded, const Tokenizer& tokenizer,
                                    Backend& backend) {
  return std::make_unique<Saving>(std::move(source), files, path, chunks, loaded, tokenizer,
                                  backend);
}

}  // namespace kconv
