#include "runtime/eval/saved_base.h"

#include <algorithm>

#include "convert/models/kimi_k3.h"
#include "formats/gguf_draft.h"
#include "formats/io/path.h"
#include "quant/error.h"

namespace kconv {
namespace {

constexpr uint32_t kVersion = 1;
constexpr std::string_view kFrequenciesKey = "base.rope_frequencies";
constexpr std::string_view kKeysHashKey = "base.keys_hash";
enum Part : uint8_t { kLogits, kSketches, kContinuations, kChecksums, kPartCount };
// The places of the checksums. One for each row of logits follows.
enum Checked : uint8_t { kOfKeys, kOfSketches, kOfContinuations, kOfLogits };

std::vector<GgufTensor> parts_of(const Chunks& chunks, size_t vocabulary_size, size_t layer_count) {
  return {{"logits", &kF32, {chunks.count() * chunks.scored_count(), vocabulary_size}},
          {"sketches", &kF32, {layer_count * chunks.length, Traces::kSketchWidth}},
          {"continuations",
           &codec_named("I32"),
           {Traces::kContinuations, Traces::continuation_length(chunks)}},
          {"checksums", &codec_named("I64"), {kOfLogits + chunks.count() * chunks.scored_count()}}};
}

template <class T>
uint64_t checksum_of(std::span<T> values) {
  return hash_of({reinterpret_cast<const uint8_t*>(values.data()), values.size_bytes()}).low;
}

uint64_t checksum_of_keys(const Chunks& chunks, const Hash& vocabulary) {
  return checksum_of(std::span(chunks.tokens)) ^ vocabulary.low ^ vocabulary.high;
}

std::string hash_of_other_keys(const GgufMetadata& metadata) {
  std::string bytes;
  for (const GgufMetadata::Entry& entry : metadata.entries()) {
    if (entry.key != kKeysHashKey) bytes.append(entry.key).append(entry.encoded);
  }
  return hash_of(bytes_of(bytes)).hex();
}

GgufMetadata metadata_of(const Chunks& chunks, const Hash& vocabulary, const Tokenizer& tokenizer,
                         const Reach& reach, const LoadedModel& loaded) {
  const Endings endings = endings_of(tokenizer);
  const Pooling pooling = Pooling::of(loaded.model());
  GgufMetadata metadata;
  metadata.set_string("general.type", kSavedBaseType);
  metadata.set_u32("base.version", kVersion);
  metadata.set_string("base.vocabulary", vocabulary.hex());
  metadata.set_string("base.splitting", splitting_fingerprint(tokenizer).hex());
  if (const std::optional<Hash> hash = template_fingerprint(tokenizer)) {
    metadata.set_string("base.chat_template", hash->hex());
  }
  metadata.set_string("base.token_rules", rules_fingerprint(tokenizer).hex());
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

[[noreturn]] void refuse(const std::string& path) {
  fail_input("{}: is damaged; save the base again with --save-base", path);
}

class Saving final : public Predictions {
 public:
  Saving(std::unique_ptr<Predictions> source, FileSystem& files, const std::string& path,
         const Chunks& chunks, const Hash& vocabulary, const Tokenizer& tokenizer,
         const Reach& reach, const LoadedModel& loaded)
      : source_(std::move(source)),
        scored_count_(chunks.scored_count()),
        draft_(files, path, metadata_of(chunks, vocabulary, tokenizer, reach, loaded),
               parts_of(chunks, vocabulary_size(), layer_count())) {
    write_checksum(kOfKeys, checksum_of_keys(chunks, vocabulary));
  }

  size_t vocabulary_size() const override { return source_->vocabulary_size(); }
  size_t layer_count() const override { return source_->layer_count(); }
  void plan(MemoryPlan& plan, bool has_traces) override {
    require(has_traces);
    source_->plan(plan, has_traces);
  }
  void start_batch(size_t first_chunk, size_t count, TokenProgress& progress) override {
    source_->start_batch(first_chunk, count, progress);
  }

  void logits(size_t chunk, size_t first, std::span<float> out) override {
    source_->logits(chunk, first, out);
    const size_t row = chunk * scored_count_ + first;
    const size_t width = vocabulary_size();
    draft_.write(kLogits, kF32.bytes_for(row * width), writable_bytes(out));
    for (size_t i = 0; i < out.size() / width; ++i) {
      write_checksum(kOfLogits + row + i, checksum_of(out.subspan(i * width, width)));
    }
  }

  void end_batches() override { source_->end_batches(); }

  Traces traces(TokenProgress& progress) override {
    Traces traces = source_->traces(progress);
    draft_.write(kSketches, 0, writable_bytes(std::span(traces.sketches)));
    draft_.write(kContinuations, 0, writable_bytes(std::span(traces.continuations)));
    write_checksum(kOfSketches, checksum_of(std::span(traces.sketches)));
    write_checksum(kOfContinuations, checksum_of(std::span(traces.continuations)));
    draft_.publish();
    return traces;
  }

 private:
  void write_checksum(size_t place, uint64_t checksum) {
    draft_.write(kChecksums, place * sizeof checksum, writable_bytes(std::span(&checksum, 1)));
  }

  std::unique_ptr<Predictions> source_;
  size_t scored_count_;
  GgufDraft draft_;
};

class Saved final : public Predictions {
 public:
  Saved(std::unique_ptr<InputFile> input, std::vector<GgufTensor> parts, const Chunks& chunks,
        const Hash& vocabulary)
      : input_(std::move(input)),
        parts_(std::move(parts)),
        length_(chunks.length),
        scored_count_(chunks.scored_count()) {
    if (parts_.size() != kPartCount || parts_[kLogits].shape.size() != 2 ||
        parts_[kSketches].shape.size() != 2) {
      refuse(input_->path);
    }
    const auto outline = [](const GgufTensor& part) {
      return std::tuple(part.name, part.codec, part.shape);
    };
    if (!std::ranges::equal(parts_, parts_of(chunks, vocabulary_size(), layer_count()), {}, outline,
                            outline)) {
      refuse(input_->path);
    }
    check(kOfKeys, checksum_of_keys(chunks, vocabulary));
    check_tokens(chunks.tokens);
  }

  size_t vocabulary_size() const override { return parts_[kLogits].shape.back(); }
  size_t layer_count() const override { return parts_[kSketches].shape.front() / length_; }
  void plan(MemoryPlan& plan, bool /*has_traces*/) override {
    plan.add_fixed(
        parts_[kSketches].size_bytes() +
        kF32.bytes_for(std::min(logit_rows(vocabulary_size()), length_) * vocabulary_size()));
  }
  void start_batch(size_t /*first_chunk*/, size_t count, TokenProgress& progress) override {
    progress.advance(static_cast<double>(count * length_));
  }

  void logits(size_t chunk, size_t first, std::span<float> out) override {
    const size_t row = chunk * scored_count_ + first;
    const size_t width = vocabulary_size();
    read_floats(kLogits, row * width, out);
    for (size_t i = 0; i < out.size() / width; ++i) {
      check(kOfLogits + row + i, checksum_of(out.subspan(i * width, width)));
    }
  }

  Traces traces(TokenProgress& progress) override {
    Traces traces{std::vector<float>(element_count(parts_[kSketches].shape)),
                  std::vector<Token>(element_count(parts_[kContinuations].shape))};
    read_floats(kSketches, 0, traces.sketches);
    input_->file->read(parts_[kContinuations].data.offset_bytes,
                       writable_bytes(std::span(traces.continuations)));
    check(kOfSketches, checksum_of(std::span(traces.sketches)));
    check(kOfContinuations, checksum_of(std::span(traces.continuations)));
    check_tokens(traces.continuations);
    progress.advance(static_cast<double>(traces.continuations.size()));
    return traces;
  }

 private:
  void read_floats(Part part, uint64_t first, std::span<float> out) const {
    input_->file->read(parts_[part].data.offset_bytes + kF32.bytes_for(first), writable_bytes(out));
    if (find_beyond(out, kF32.limit)) refuse(input_->path);
  }
  void check(size_t place, uint64_t checksum) const {
    uint64_t stored = 0;
    input_->file->read(parts_[kChecksums].data.offset_bytes + place * sizeof stored,
                       writable_bytes(std::span(&stored, 1)));
    if (stored != checksum) refuse(input_->path);
  }
  void check_tokens(std::span<const Token> tokens) const {
    if (std::ranges::max(tokens) >= vocabulary_size()) refuse(input_->path);
  }

  std::unique_ptr<InputFile> input_;
  std::vector<GgufTensor> parts_;
  size_t length_, scored_count_;
};

std::optional<Endings> read_endings(const GgufMetadata& metadata) {
  if (!metadata.has("base.end_tokens")) return std::nullopt;
  const std::vector<int32_t> tokens = metadata.i32s("base.end_tokens");
  Endings endings{.all = {tokens.begin(), tokens.end()},
                  .adds_eos = metadata.flag("base.add_eos_token", false),
                  .has_all = metadata.flag("base.has_all_end_tokens", false)};
  if (metadata.has("base.eos_token")) {
    endings.eos = static_cast<Token>(metadata.count("base.eos_token"));
  }
  return endings;
}

std::optional<Reach> read_reach(const GgufMetadata& metadata) {
  const auto entry =
      std::ranges::find(metadata.entries(), kFrequenciesKey, &GgufMetadata::Entry::key);
  if (entry == metadata.entries().end()) return std::nullopt;
  const std::string head =
      GgufMetadata::array_head(GgufType::kFloat32, metadata.array_size(kFrequenciesKey));
  if (!entry->encoded.starts_with(head)) refuse(metadata.origin());
  Reach reach{metadata.count("base.context_length"), metadata.i32s("base.windows")};
  for (size_t at = head.size(); at < entry->encoded.size(); at += sizeof(float)) {
    reach.frequencies.push_back(load<float>(&entry->encoded[at]));
  }
  return reach;
}

std::optional<Pooling> read_pooling(const GgufMetadata& metadata) {
  if (!metadata.has("base.pooling_type")) return std::nullopt;
  return Pooling{static_cast<uint32_t>(metadata.count("base.pooling_type")),
                 metadata.flag("base.pooling_head", false)};
}

// Empty for a later version.
std::optional<SavedBase> read_base(std::unique_ptr<InputFile> input) {
  std::vector<GgufTensor> parts;
  const GgufMetadata metadata = read_gguf_header(*input, parts);
  if (metadata.count("base.version") != kVersion) return std::nullopt;
  if (metadata.has(kKeysHashKey) && metadata.string(kKeysHashKey) != hash_of_other_keys(metadata)) {
    refuse(input->path);
  }
  const std::vector<int32_t> tokens = metadata.i32s("base.tokens");
  Chunks chunks{metadata.count("base.chunk_size"), {tokens.begin(), tokens.end()}};
  const std::optional<Hash> vocabulary = Hash::from_hex(metadata.string("base.vocabulary"));
  if (!vocabulary || chunks.length < Chunks::kShortest || tokens.empty() ||
      tokens.size() % chunks.length != 0) {
    refuse(input->path);
  }
  auto predictions =
      std::make_unique<Saved>(std::move(input), std::move(parts), chunks, *vocabulary);
  return SavedBase{std::move(predictions),
                   std::move(chunks),
                   *vocabulary,
                   read_endings(metadata),
                   read_reach(metadata),
                   Hash::from_hex(metadata.string("base.splitting", "")),
                   read_pooling(metadata),
                   Hash::from_hex(metadata.string("base.chat_template", "")),
                   Hash::from_hex(metadata.string("base.token_rules", "")),
                   metadata.flag("base.unjudged_indexer", false)};
}

}  // namespace

bool has_unjudged_indexer(const LoadedModel& loaded, const Chunks& chunks) {
  const Model& model = loaded.model();
  // A chunk's last position predicts nothing.
  return model.metadata.count(model.key(kIndexerTopKKey), 0) >= chunks.length - 1 ||
         !loaded.text_limit().refusal.empty();
}

std::optional<SavedBase> open_saved_base(FileSystem& files, const std::string& path) {
  if (!files.status(path).value_or(FileStatus{}).is_regular) return std::nullopt;
  std::unique_ptr<InputFile> input =
      open_input(files, kApartFromModel, parent_path(path), file_name(path));
  if (!starts_with_type(*input->file, kSavedBaseType)) return std::nullopt;
  try {
    if (std::optional<SavedBase> base = read_base(std::move(input))) return base;
  } catch (const Error& error) {
    if (error.kind() == ErrorKind::kInput) refuse(path);
    throw;
  }
  fail_input("{}: was saved by a later krun; upgrade, or save the base again", path);
}

std::unique_ptr<Predictions> saving(std::unique_ptr<Predictions> source, FileSystem& files,
                                    const std::string& path, const Chunks& chunks,
                                    const LoadedModel& loaded, const Tokenizer& tokenizer,
                                    const Reach& reach) {
  return std::make_unique<Saving>(std::move(source), files, path, chunks,
                                  vocabulary_fingerprint(tokenizer), tokenizer, reach, loaded);
}

}  // namespace kconv
