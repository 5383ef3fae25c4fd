// What the reader and the writer of a saved base share. The format is in docs/evaluate.md.
#pragma once

#include "formats/gguf.h"
#include "formats/hash.h"
#include "runtime/eval/predictions.h"

namespace kconv::base_format {

inline constexpr uint32_t kVersion = 1;
inline constexpr std::string_view kFrequenciesKey = "base.rope_frequencies";
inline constexpr std::string_view kKeysHashKey = "base.keys_hash";
// The sketches of each embedding follow.
enum Part : uint8_t { kLogits, kSketches, kContinuations, kChecksums, kPartCount };
// The places of the checksums. One for each row of logits follows, and then one for each slice of
// the embeddings.
enum Checked : uint8_t { kOfKeys, kOfSketches, kOfContinuations, kOfLogits };

inline std::vector<GgufTensor> parts_of(const Chunks& chunks, size_t vocabulary_size,
                                        size_t layer_count, std::span<const SketchedTable> tables) {
  const uint64_t scored = chunks.count() * chunks.scored_count();
  std::vector<GgufTensor> parts{{"logits", &kF32, {scored, vocabulary_size}},
                                {"sketches", &kF32, {layer_count * chunks.length, kSketchWidth}},
                                {"continuations",
                                 &codec_named("I32"),
                                 {Traces::kContinuations, Traces::continuation_length(chunks)}},
                                {"checksums", &codec_named("I64"), {kOfLogits + scored}}};
  for (const SketchedTable& table : tables) {
    parts.push_back({table.name, &kF32, {table.rows, kSketchWidth}});
    parts[kChecksums].shape.front() += table.slice_count();
  }
  return parts;
}

template <class T>
uint64_t checksum_of(std::span<T> values) {
  return hash_of({reinterpret_cast<const uint8_t*>(values.data()), values.size_bytes()}).low;
}

inline uint64_t checksum_of_keys(const Chunks& chunks, const Hash& vocabulary) {
  return checksum_of(std::span(chunks.tokens)) ^ vocabulary.low ^ vocabulary.high;
}

inline std::string hash_of_other_keys(const GgufMetadata& metadata) {
  std::string bytes;
  for (const GgufMetadata::Entry& entry : metadata.entries()) {
    if (entry.key != kKeysHashKey) bytes.append(entry.key).append(entry.encoded);
  }
  return hash_of(bytes_of(bytes)).hex();
}

}  // namespace kconv::base_format
