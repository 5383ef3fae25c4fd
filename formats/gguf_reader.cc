#include <algorithm>
#include <charconv>
#include <unordered_set>

#include "formats/gguf.h"
#include "formats/gguf_header.h"
#include "formats/io/path.h"
#include "formats/limits.h"
#include "formats/spine.h"
#include "quant/error.h"

namespace kconv {
namespace {

[[noreturn]] void refuse(const std::string& path, const std::string& cause) {
  fail_input("{}: {}; download or convert this file again", path, cause);
}

class HeaderParser {
 public:
  // `origin` must outlive the parser.
  HeaderParser(Bytes file, const std::string& origin) : origin_(origin), file_(file) {}

  GgufMetadata parse_keys(size_t earlier_tensors = 0) {
    if (text_of(take(4)) != kGgufMagic) refuse(origin_, "is not a GGUF file");
    if (const auto version = scalar<uint32_t>(); version != 2 && version != 3) {
      refuse(origin_, fmt::format("has GGUF version {}, not little-endian 2 or 3", version));
    }
    tensor_count_ = count_within(kTensorLimit);
    kTensorLimit.check(earlier_tensors + tensor_count_, origin_);
    const uint64_t key_count = count_within(kKeyLimit);
    GgufMetadata metadata(origin_);
    for (uint64_t i = 0; i < key_count; ++i) parse_key(metadata);
    return metadata;
  }

  // They follow the keys. `input` is null for a header that is in no file.
  void parse_tensors(const InputFile* input, std::vector<GgufTensor>& tensors) {
    for (uint64_t i = 0; i < tensor_count_; ++i) tensors.push_back(parse_tensor(input));
  }

  GgufMetadata parse(const InputFile& input, std::vector<GgufTensor>& tensors) {
    GgufMetadata metadata = parse_keys(tensors.size());
    const size_t first = tensors.size();
    parse_tensors(&input, tensors);
    place(std::span(tensors).subspan(first), metadata.count("general.alignment", kGgufAlignment),
          is_spine(metadata));
    return metadata;
  }

 private:
  Bytes take(uint64_t count, uint64_t each_bytes = 1) {
    if (count > (file_.size() - at_) / each_bytes) {
      refuse(origin_, fmt::format("is truncated: its header runs past its {} bytes", file_.size()));
    }
    at_ += count * each_bytes;
    kHeaderLimit.check(at_, origin_);
    return file_.subspan(at_ - count * each_bytes, count * each_bytes);
  }
  template <class T>
  T scalar() {
    return load<T>(take(sizeof(T)).data());
  }
  uint64_t count_within(const Limit& limit) {
    const auto count = scalar<uint64_t>();
    limit.check(count, origin_);
    return count;
  }
  std::string_view string(const Limit& limit) { return text_of(take(count_within(limit))); }

  GgufType value_type(std::string_view key, bool in_array) {
    const auto id = scalar<uint32_t>();
    const auto type = static_cast<GgufType>(id);
    if (id > static_cast<uint32_t>(GgufType::kFloat64) || (in_array && type == GgufType::kArray)) {
      refuse(origin_, fmt::format("key \"{}\" has the invalid value type {}", key, id));
    }
    return type;
  }

  void parse_key(GgufMetadata& metadata) {
    const std::string_view key = string(kNameLimit);
    if (key.empty() || metadata.has(key)) {
      refuse(origin_, fmt::format("key \"{}\" is empty or repeated", key));
    }
    const GgufType type = value_type(key, false);
    const uint64_t start = at_;
    const GgufType element = type == GgufType::kArray ? value_type(key, true) : type;
    const uint64_t count = type == GgufType::kArray ? scalar<uint64_t>() : 1;
    if (element == GgufType::kString) {
      kListLimit.check(count, origin_);
      for (uint64_t i = 0; i < count; ++i) string(kStringLimit);
    } else {
      take(count, gguf_scalar_bytes(element));
    }
    metadata.set({std::string(key), type, std::string(text_of(file_.subspan(start, at_ - start)))});
  }

  // The extent's offset is still relative to the start of the data.
  GgufTensor parse_tensor(const InputFile* input) {
    GgufTensor tensor{.name = std::string(string(kNameLimit))};
    const auto rank = scalar<uint32_t>();
    if (rank > 4) refuse(origin_, fmt::format("tensor \"{}\" has rank {}", tensor.name, rank));
    for (uint32_t i = 0; i < rank; ++i) {
      tensor.shape.insert(tensor.shape.begin(), scalar<uint64_t>());
    }
    if (rank == 0) tensor.shape = {1};
    const auto type = scalar<uint32_t>();
    tensor.codec = find_codec(type);
    if (tensor.codec == nullptr) {
      fail_input("{}: tensor \"{}\" has the unknown type {}; use the tool that wrote this file",
                 origin_, tensor.name, type);
    }
    if (!checked_element_count(tensor.shape) ||
        tensor.shape.back() % tensor.codec->block_weights != 0) {
      refuse(origin_, fmt::format("tensor \"{}\" has the shape {}, impossible for {}", tensor.name,
                                  to_string(tensor.shape), tensor.codec->name));
    }
    tensor.data = {input, scalar<uint64_t>(), tensor.size_bytes()};
    return tensor;
  }

  // A compact spine ends before its virtual tensors.
  void place(std::span<GgufTensor> tensors, uint64_t alignment, bool is_of_spine) {
    if (!std::has_single_bit(alignment) || alignment > UINT32_MAX) {
      refuse(origin_, fmt::format("has the invalid alignment {}", alignment));
    }
    const uint64_t data_start = round_up(at_, alignment);
    uint64_t next = 0;
    for (GgufTensor& tensor : tensors) {
      if (tensor.data.offset_bytes != next) {
        refuse(origin_, fmt::format("tensor \"{}\" has offset {}, expected {}", tensor.name,
                                    tensor.data.offset_bytes, next));
      }
      next += round_up(tensor.data.size_bytes, alignment);
      tensor.data.offset_bytes += data_start;
      const bool may_be_absent = is_of_spine && is_virtual(tensor.name);
      if (tensor.data.end_bytes() > (may_be_absent ? uint64_t{INT64_MAX} : file_.size())) {
        refuse(origin_,
               fmt::format("is truncated: tensor \"{}\" ends at byte {}, but the file has {} bytes",
                           tensor.name, tensor.data.end_bytes(), file_.size()));
      }
    }
  }

  const std::string& origin_;
  Bytes file_;
  uint64_t tensor_count_ = 0;
  uint64_t at_ = 0;
};

GgufMetadata read_split(FileSystem& files, const std::string& path, uint64_t number, uint64_t count,
                        GgufModel& model) {
  if (!files.status(path)) refuse(path, fmt::format("split {} of {} is missing", number, count));
  const InputFile& input = add_input(files, model.inputs, parent_path(path), file_name(path));
  GgufMetadata metadata = read_gguf_header(input, model.tensors);
  const uint64_t own_number = metadata.count("split.no", 0) + 1;
  const uint64_t own_count = std::max<uint64_t>(metadata.count("split.count", 1), 1);
  if (own_number != number || own_count != count) {
    fail_input(
        "{}: is split {} of {}, which its name does not say; restore the names of the splits", path,
        own_number, own_count);
  }
  return metadata;
}

}  // namespace

std::optional<SplitName> SplitName::parse(std::string_view path) {
  constexpr size_t kSuffixLength = std::string_view("-00001-of-00001.gguf").size();
  if (path.size() < kSuffixLength) return std::nullopt;
  const std::string_view suffix = path.substr(path.size() - kSuffixLength);
  SplitName split{std::string(path.substr(0, path.size() - kSuffixLength)), 0, 0};
  std::from_chars(&suffix[1], &suffix[6], split.number);
  std::from_chars(&suffix[10], &suffix[15], split.count);
  if (split.path() != path || split.number == 0 || split.number > split.count) return std::nullopt;
  return split;
}

bool has_gguf_magic(const File& file) { return file_starts_with(file, kGgufMagic); }

bool is_imatrix(const GgufMetadata& metadata) {
  return metadata.string("general.type", "") == "imatrix";
}

GgufMetadata read_gguf_header(const InputFile& input, std::vector<GgufTensor>& tensors) {
  return HeaderParser(input.file->map(), input.path).parse(input, tensors);
}

GgufMetadata read_gguf_keys(Bytes header, const std::string& origin) {
  return HeaderParser(header, origin).parse_keys();
}

std::string with_gguf_keys(Bytes header, const GgufMetadata& keys) {
  HeaderParser parser(header, keys.origin());
  parser.parse_keys();
  std::vector<GgufTensor> tensors;
  parser.parse_tensors(nullptr, tensors);
  return gguf_header(keys, tensors);
}

GgufModel read_gguf(FileSystem& files, const std::string& path) {
  GgufModel model;
  std::optional<SplitName> split = SplitName::parse(path);
  if (!split) model.metadata = read_split(files, path, 1, 1, model);
  for (uint32_t number = 1; split && number <= split->count; ++number) {
    split->number = number;
    GgufMetadata metadata = read_split(files, split->path(), number, split->count, model);
    if (number == 1) model.metadata = std::move(metadata);
  }

  const uint64_t expected = model.metadata.count("split.tensors.count", model.tensors.size());
  if (expected != model.tensors.size()) {
    refuse(model.metadata.origin(),
           fmt::format("its splits hold {} tensors, expected {}", model.tensors.size(), expected));
  }
  std::unordered_set<std::string_view> names;
  for (const GgufTensor& tensor : model.tensors) {
    if (names.insert(tensor.name).second) continue;
    refuse(tensor.data.input->path, fmt::format("tensor \"{}\" is repeated", tensor.name));
  }
  return model;
}

}  // namespace kconv
