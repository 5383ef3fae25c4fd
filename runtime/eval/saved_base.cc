#include "runtime/eval/saved_base.h"

#include <algorithm>

#include "convert/models/kimi_k3.h"
#include "formats/gguf_draft.h"
#include "formats/io/path.h"
#include "quant/error.h"
#include "runtime/eval/base_format.h"

namespace kconv {
namespace {

using namespace base_format;  // NOLINT(google-build-using-namespace)

[[noreturn]] void refuse(const std::string& path) {
  fail_input("{}: is damaged; save the base again with --save-base", path);
}

class Saved final : public Predictions {
 public:
  Saved(std::unique_ptr<InputFile> input, std::vector<GgufTensor> parts, const Chunks& chunks,
        const Hash& vocabulary)
      : input_(std::move(input)),
        parts_(std::move(parts)),
        length_(chunks.length),
        scored_count_(chunks.scored_count()) {
    if (parts_.size() < kPartCount || parts_[kLogits].shape.size() != 2 ||
        parts_[kSketches].shape.size() != 2) {
      refuse(input_->path);
    }
    for (const GgufTensor& part : std::span(parts_).subspan(kPartCount)) {
      if (part.shape.size() != 2) refuse(input_->path);
      tables_.push_back({part.name, part.shape.front()});
    }
    const auto outline = [](const GgufTensor& part) {
      return std::tuple(part.name, part.codec, part.shape);
    };
    if (!std::ranges::equal(parts_, parts_of(chunks, vocabulary_size(), layer_count(), tables_), {},
                            outline, outline)) {
      refuse(input_->path);
    }
    check(kOfKeys, checksum_of_keys(chunks, vocabulary));
    check_tokens(chunks.tokens);
    first_slice_ = kOfLogits + chunks.count() * scored_count_;
  }

  // They last as long as this.
  std::vector<SketchedTable> tables() const {
    std::vector<SketchedTable> tables = tables_;
    for (size_t i = 0, place = first_slice_; i < tables.size();
         place += tables[i++].slice_count()) {
      tables[i].read = [this, i, place](uint64_t slice) {
        std::vector<float> values(tables_[i].rows_of(slice) * kSketchWidth);
        read_floats(kPartCount + i, slice * SketchedTable::kSliceRows * kSketchWidth, values);
        check(place + slice, checksum_of(std::span(values)));
        return values;
      };
    }
    return tables;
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
  void read_floats(size_t part, uint64_t first, std::span<float> out) const {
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
  std::vector<SketchedTable> tables_;
  size_t length_, scored_count_;
  size_t first_slice_ = 0;  // among the checksums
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
  std::vector<SketchedTable> embeddings = predictions->tables();
  return SavedBase{std::move(predictions),
                   std::move(embeddings),
                   std::move(chunks),
                   *vocabulary,
                   read_endings(metadata),
                   read_reach(metadata),
                   Hash::from_hex(metadata.string("base.splitting", "")),
                   read_pooling(metadata),
                   Hash::from_hex(metadata.string("base.chat_template", "")),
                   Hash::from_hex(metadata.string("base.token_rules", "")),
                   metadata.flag("base.unjudged_indexer", false),
                   Hash::from_hex(metadata.string("base.stamp", ""))};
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

}  // namespace kconv
