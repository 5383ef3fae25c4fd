#include "convert/sources/encoding.h"

#include <algorithm>
#include <cmath>

#include "convert/graph/leaves.h"
#include "quant/error.h"

namespace kconv {
namespace {

std::string_view label_of(const Coding& coding) {
  static constexpr std::array<std::string_view, 8> kIntegers{"INT1", "INT2", "INT3", "INT4",
                                                             "INT5", "INT6", "INT7", "INT8"};
  if (coding.kind == CodeKind::kUnsigned || coding.kind == CodeKind::kSigned) {
    return kIntegers.at((coding.value_bits != 0 ? coding.value_bits : coding.codes.bits) - 1);
  }
  if (coding.kind != CodeKind::kE4M3) return coding.block_columns == 32 ? "MXFP4" : "NVFP4";
  const bool is_microscaled = has_dtype(*coding.scales, "U8 F8_E8M0");
  return is_microscaled && coding.block_rows == 1 ? "MXFP8" : "FP8";
}

[[noreturn]] void refuse_form(const StoredTensor& tensor, std::string_view dtypes,
                              std::string_view shape) {
  std::string names;
  for (const char c : dtypes) names += c == ' ' ? " or " : std::string(1, c);
  refuse_tensor(tensor, fmt::format("should be {} {}, going by the config", names, shape));
}

}  // namespace

const StoredTensor* Claims::find(const std::string& name) {
  const StoredTensor* tensor = checkpoint.find(name);
  if (tensor != nullptr) is_claimed_[index_of(*tensor)] = true;
  return tensor;
}

const StoredTensor& Claims::get(const StoredTensor& codes, const std::string& name) {
  const StoredTensor* tensor = find(name);
  if (tensor == nullptr) refuse_tensor(codes, "has no " + name.substr(name.rfind('.') + 1));
  return *tensor;
}

void Claims::add(std::string name, const StoredTensor& codes, Coding coding) {
  Weight weight{std::move(name), nullptr, &codes, label_of(coding), 0, true};
  for (const StoredTensor* part : coding.parts()) weight.stored_bytes += part->data.size_bytes;
  weight.group_weights = static_cast<uint32_t>(coding.block_columns);
  weight.has_bf16_scales = coding.scales->dtype->name == "BF16";
  coding.has_smaller_repacks = !repacks_as_0_1;
  weight.tensor = coded_tensor(std::move(coding));
  add_weight(std::move(weight));
}

void Claims::add_planar(std::string name, const StoredTensor& codes, const StoredTensor& scales,
                        TensorPtr tensor) {
  const auto group_weights = static_cast<uint32_t>(tensor->columns() / scales.shape.back());
  add_weight({std::move(name), std::move(tensor), &codes,
              scales.dtype->codec != nullptr ? "INT4" : "MXFP4",
              codes.data.size_bytes + scales.data.size_bytes, true, &scales, group_weights,
              scales.dtype->name == "BF16"});
}

void Claims::add_weight(Weight weight) {
  const StoredTensor& codes = *weight.stored;
  if (weight.name != codes.name && checkpoint.find(weight.name) != nullptr) {
    refuse_tensor(codes, "has an unpacked twin");
  }
  is_claimed_[index_of(codes)] = true;
  packed.push_back(std::move(weight));
}

Bytes Claims::sample(const StoredTensor& tensor, uint64_t size_bytes, const FetchingSource& source,
                     End end) const {
  const Extent& data = tensor.data;
  if (size_bytes > data.size_bytes || !checkpoint.has_data(data)) return {};
  try {
    return source.view(
        data.part(end == End::kFirst ? 0 : data.size_bytes - size_bytes, size_bytes));
  } catch (const Error&) {
    // The job that deleted the shard without keeping these went by the config.
    if (data.input->status.is_consumed) return {};
    throw;
  }
}

void Claims::settle_order(Coding& coding) const {
  if (!coding.is_reordered || repacks_as_0_1) return;
  const FetchingSource source;
  const Bytes start = sample(*coding.groups, 4 * std::min(coding.shape[1], kSampledValues), source);
  coding.is_reordered = start.empty() || !survey_groups(start, coding.block_columns).is_in_order;
}

void Claims::drop(const StoredTensor& tensor, std::string_view rule) {
  is_claimed_[index_of(tensor)] = true;
  count_dropped(dropped, rule);
}

uint64_t group_size_in(const ModelConfig& settings, std::string_view key) {
  return settings[key].number() == -1 ? 0 : settings.size(key);
}

BlockSize block_size_in(const ModelConfig& settings, std::string_view key) {
  const Json& value = settings[key];
  std::vector<Json> sides(value.items().begin(), value.items().end());
  if (const size_t x = value.text().find('x'); x != std::string::npos) {
    sides = {{Json::Kind::kNumber, value.text().substr(0, x)},
             {Json::Kind::kNumber, value.text().substr(x + 1)}};
  }
  const auto side = [&](size_t i) {
    const double size = sides.size() == 2 ? sides[i].number().value_or(0) : 0;
    if (std::isnan(size) || size < 1 || size > INT32_MAX || size != static_cast<int32_t>(size)) {
      settings.refuse(key, "two whole numbers");
    }
    return static_cast<uint64_t>(size);
  };
  return {side(0), side(1)};
}

bool has_dtype(const StoredTensor& tensor, std::string_view dtypes) {
  return is_among(tensor.dtype->codec != nullptr ? "float" : tensor.dtype->name, dtypes);
}

void expect_tensor(const StoredTensor& tensor, std::string_view dtypes, const Shape& shape) {
  if (!has_dtype(tensor, dtypes) || tensor.shape != shape) {
    refuse_form(tensor, dtypes, to_string(shape));
  }
}

void expect_scalar(const StoredTensor& tensor, std::string_view dtypes) {
  if (!has_dtype(tensor, dtypes) || element_count(tensor.shape) != 1) {
    refuse_form(tensor, dtypes, "[1]");
  }
}

void expect_matrix(const StoredTensor& tensor, std::string_view dtypes) {
  if (has_dtype(tensor, dtypes) && tensor.shape.size() == 2 && tensor.data.size_bytes != 0) return;
  refuse_form(tensor, dtypes, "with rows and columns");
}

void refuse_tensor(const StoredTensor& tensor, std::string_view cause) {
  fail_input("{} ({} {}) {}; download the whole model again, with its own config",
             origin_of(tensor.name, tensor.data), tensor.dtype->name, to_string(tensor.shape),
             cause);
}

void refuse_feature(const StoredTensor& tensor, std::string_view feature) {
  fail_input("{} {}, which is not supported; use the model's BF16 release",
             origin_of(tensor.name, tensor.data), feature);
}

}  // namespace kconv
