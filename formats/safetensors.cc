#include "formats/safetensors.h"

#include <algorithm>

#include "formats/limits.h"
#include "quant/error.h"

namespace kconv {
namespace {

constexpr std::array kDtypes{
    Dtype{"BF16", 16, &kBF16},
    Dtype{"F16", 16, &kF16},
    Dtype{"F32", 32, &kF32},
    Dtype{"U8", 8},
    Dtype{"I32", 32},
    Dtype{"I64", 64},
    Dtype{"I8", 8},
    Dtype{"BOOL", 8},
    Dtype{"F4", 4},
    Dtype{"F6_E2M3", 6},
    Dtype{"F6_E3M2", 6},
    Dtype{"F8_E5M2", 8},
    Dtype{"F8_E4M3", 8},
    Dtype{"F8_E8M0", 8},
    Dtype{"F8_E4M3FNUZ", 8},
    Dtype{"F8_E5M2FNUZ", 8},
    Dtype{"I16", 16},
    Dtype{"U16", 16},
    Dtype{"U32", 32},
    Dtype{"C64", 64},
    Dtype{"F64", 64},
    Dtype{"U64", 64},
};

[[noreturn]] void refuse_file(const InputFile& input, const std::string& cause) {
  fail_input("{}: {}; download this file again", input.path, cause);
}

std::optional<Shape> counts_in(const Json& array) {
  if (!array.is_array()) return std::nullopt;
  Shape counts;
  counts.reserve(array.items().size());
  for (const Json& item : array.items()) {
    const std::optional<uint64_t> count = item.count();
    if (!count) return std::nullopt;
    counts.push_back(*count);
  }
  return counts;
}

void check_coverage(const InputFile& input, uint64_t data_start,
                    std::span<const StoredTensor> tensors) {
  std::vector<const StoredTensor*> by_offset;
  for (const StoredTensor& tensor : tensors) by_offset.push_back(&tensor);
  std::sort(by_offset.begin(), by_offset.end(), [](const StoredTensor* a, const StoredTensor* b) {
    return std::pair(a->data.offset_bytes, a->data.size_bytes) <
           std::pair(b->data.offset_bytes, b->data.size_bytes);
  });
  const uint64_t file_bytes = input.status.size_bytes;
  uint64_t end = data_start;
  for (const StoredTensor* tensor : by_offset) {
    if (tensor->data.offset_bytes != end) {
      refuse_file(input,
                  fmt::format("tensor \"{}\" starts at byte {}, but the one before ends at {}",
                              tensor->name, tensor->data.offset_bytes, end));
    }
    end = tensor->data.end_bytes();
    if (end > file_bytes) {
      refuse_file(
          input,
          fmt::format("is truncated: tensor \"{}\" ends at byte {}, but the file has {} bytes",
                      tensor->name, end, file_bytes));
    }
  }
  if (end != file_bytes) {
    refuse_file(input, fmt::format("its tensors end at byte {}, but the file has {} bytes", end,
                                   file_bytes));
  }
}

}  // namespace

const Dtype* find_dtype(std::string_view name) {
  for (const Dtype& dtype : kDtypes) {
    if (dtype.name == name) return &dtype;
  }
  return nullptr;
}

StoredTensor parse_tensor_entry(const InputFile& input, uint64_t data_start, std::string_view name,
                                const Json& entry, std::string_view offsets_key) {
  kRankLimit.check(entry["shape"].items().size(), input.path);
  const Dtype* dtype = find_dtype(entry["dtype"].text());
  std::optional<Shape> shape = counts_in(entry["shape"]);
  const std::optional<Shape> offsets = counts_in(entry[offsets_key]);
  if (dtype == nullptr) {
    refuse_file(input, fmt::format(R"(tensor "{}" has the unknown dtype "{}")", name,
                                   entry["dtype"].text()));
  }
  if (!shape || !offsets || offsets->size() != 2 || offsets->front() > offsets->back() ||
      offsets->back() > INT64_MAX) {
    refuse_file(input, fmt::format("tensor \"{}\" has a malformed shape or {}", name, offsets_key));
  }
  const uint64_t size_bytes = offsets->back() - offsets->front();
  const std::optional<uint64_t> count = checked_element_count(*shape);
  if (!count || *count * dtype->bits % 8 != 0 || *count * dtype->bits / 8 != size_bytes) {
    refuse_file(input, fmt::format("tensor \"{}\" is {} {}, which does not make its {} bytes", name,
                                   dtype->name, to_string(*shape), size_bytes));
  }
  return {std::string(name),
          dtype,
          std::move(*shape),
          {&input, data_start + offsets->front(), size_bytes}};
}

void read_safetensors_header(const InputFile& input, std::vector<StoredTensor>& tensors) {
  const uint64_t file_bytes = input.status.size_bytes;
  uint64_t header_bytes = 0;
  if (file_bytes < 8) {
    refuse_file(input, fmt::format("is truncated: it has only {} bytes", file_bytes));
  }
  input.file->read(0, writable_bytes(std::span(&header_bytes, 1)));
  if (header_bytes == 0 || (header_bytes > kHeaderLimit.most && header_bytes > file_bytes)) {
    refuse_file(input, fmt::format("is not a safetensors file: its header would have {} bytes",
                                   header_bytes));
  }
  kHeaderLimit.check(header_bytes, input.path);
  const uint64_t data_start = 8 + header_bytes;
  if (data_start > file_bytes) {
    refuse_file(input,
                fmt::format("is truncated: its header ends at byte {}, but the file has {} bytes",
                            data_start, file_bytes));
  }
  std::string header(header_bytes, '\0');
  input.file->read(8, writable_bytes(std::span(header)));

  const size_t first = tensors.size();
  Json::parse_members(
      header, input.path + " (header)", "", [&](std::string_view name, const Json& entry) {
        if (name == "__metadata__") return;
        kTensorLimit.check(tensors.size() + 1, input.path);
        tensors.push_back(parse_tensor_entry(input, data_start, name, entry, "data_offsets"));
      });
  check_coverage(input, data_start, std::span(tensors).subspan(first));
}

SafetensorsHeader::SafetensorsHeader() {
  json_.begin_object().key("__metadata__").begin_object().member("format", "pt").end();
}

void SafetensorsHeader::add(std::string_view name, const Dtype& dtype, const Shape& shape) {
  const uint64_t begin = data_bytes_;
  data_bytes_ += element_count(shape) * dtype.bits / 8;
  json_.key(name).begin_object().member("dtype", dtype.name).member("shape", shape);
  json_.member("data_offsets", std::array{begin, data_bytes_}).end();
}

std::string SafetensorsHeader::finish() {
  std::string header = std::string(8, '\0') + json_.finish();
  header.resize(round_up(header.size(), 8), ' ');
  store(header.data(), uint64_t{header.size() - 8});
  return header;
}

}  // namespace kconv
