// The GGUF container and its split files. See docs/formats.md.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "formats/gguf_metadata.h"
#include "formats/io/input_file.h"
#include "formats/shape.h"
#include "quant/codec.h"

namespace kconv {

inline constexpr std::string_view kGgufMagic = "GGUF";
inline constexpr uint64_t kGgufAlignment = 32;

// "<prefix>-00001-of-00003.gguf"
struct SplitName {
  std::string prefix;
  uint32_t number;  // from 1
  uint32_t count;

  static std::optional<SplitName> parse(std::string_view path);
  // Split `number` of the output that was asked for as `whole`.
  static SplitName of(std::string_view whole, uint32_t number, uint32_t count);
  std::string path() const;
  std::string whole() const { return prefix + ".gguf"; }
};

struct GgufTensor {
  std::string name;
  const Codec* codec;
  Shape shape;
  Extent data;  // unused when writing

  uint64_t size_bytes() const { return codec->bytes_for(element_count(shape)); }
};

// Everything before the data, padded, for tensors that follow in order, each padded.
std::string gguf_header(const GgufMetadata& metadata, std::span<const GgufTensor> tensors);

// Gives a header the keys of split `index`, from 0, after all its others.
void set_split_keys(GgufMetadata& metadata, size_t index, size_t count, size_t tensor_count);
// Whether the key says how a file is laid out or split, rather than what is in it.
bool is_layout_key(std::string_view key);
// Leaves what holds for any layout.
void remove_layout_keys(GgufMetadata& metadata);

bool has_gguf_magic(const File& file);
bool is_imatrix(const GgufMetadata& metadata);
// Of one file, whose tensors it appends after checking that the file holds them.
GgufMetadata read_gguf_header(const InputFile& input, std::vector<GgufTensor>& tensors);
// The keys alone, of a header in memory. `origin` names it in errors.
GgufMetadata read_gguf_keys(Bytes header, const std::string& origin);

// A GGUF with all its splits open and their structure checked.
struct GgufModel {
  InputFiles inputs;
  GgufMetadata metadata;
  std::vector<GgufTensor> tensors;
};

// `path` may be any of the splits.
GgufModel read_gguf(FileSystem& files, const std::string& path);

}  // namespace kconv
