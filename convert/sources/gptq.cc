// GPTQ and AWQ: unsigned codes with zero points and scales by group, all stored as [inputs,
// outputs].
#include <algorithm>

#include "convert/sources/encoding.h"
#include "convert/text.h"
#include "formats/letter_case.h"

namespace kconv {
namespace {

// A module's three matrices, and then the same as a weight has its rows and columns.
struct ColumnModule {
  ColumnModule(const StoredTensor& tensor, const std::string& name, Claims& claims)
      : codes(tensor),
        zeros(claims.get(tensor, name + ".qzeros")),
        scales(claims.get(tensor, name + ".scales")) {
    expect_matrix(codes, "I32");
    expect_matrix(zeros, "I32");
    expect_matrix(scales, "float");
  }

  void add(const std::string& name, Coding coding, Claims& claims) const {
    const auto transposed = [&](const StoredTensor& tensor) {
      return &claims.checkpoint.transposer().transposed(tensor, tensor.shape);
    };
    const uint64_t groups = divide_up(coding.shape[1], coding.block_columns);
    expect_tensor(scales, "float", {groups, coding.shape[0]});
    expect_tensor(zeros, "I32", {groups, coding.zeros.words_for(coding.shape[0])});
    coding.codes.words = transposed(codes);
    coding.zeros.words = transposed(zeros);
    coding.scales = transposed(scales);
    claims.add(name + ".weight", codes, std::move(coding));
  }

  const StoredTensor& codes;
  const StoredTensor& zeros;
  const StoredTensor& scales;
};

// Some releases spell a setting in an older way.
std::string_view spelling(const ModelConfig& settings, std::string_view usual,
                          std::string_view old) {
  return !settings.has(usual) && settings.has(old) ? old : usual;
}

// What the config allows a module to be. Its "dynamic" entries add to the choices, and the shapes
// say which one a module took.
struct GptqChoices {
  explicit GptqChoices(const ModelConfig& settings) {
    const std::string_view format_key = spelling(settings, "checkpoint_format", "format");
    const std::string format = lower_case(settings.text(format_key, "gptq"));
    if (format != "gptq" && format != "gptq_v2") refuse_setting(settings, format_key);
    if (settings.flag("is_marlin_format", false)) refuse_setting(settings, "is_marlin_format");
    is_first_version = format == "gptq";
    settings.size("bits");
    if (!settings.has("group_size")) groups.push_back(0);
    // This is what the libraries assume.
    is_reordered = !settings.has("desc_act");
    add(settings);
    for (const Json& entry : settings["dynamic"].items()) add({entry, settings.origin()});
  }

  void add(const ModelConfig& settings) {
    if (settings.has("bits")) widths.push_back(settings.size("bits"));
    const uint64_t bits = widths.back();
    if (bits != 2 && bits != 3 && bits != 4 && bits != 8) refuse_setting(settings, "bits");
    if (settings.has("group_size")) groups.push_back(group_size_in(settings, "group_size"));
    is_symmetric = is_symmetric && settings.flag("sym", true);
    is_reordered = is_reordered ||
                   (settings.flag("desc_act", false) && !settings.flag("static_groups", false));
  }

  std::vector<uint64_t> widths;
  std::vector<uint64_t> groups;
  bool is_first_version;
  bool is_symmetric = true;
  bool is_reordered;
};

void claim_gptq_module(const StoredTensor& codes, const std::string& name,
                       const GptqChoices& choices, Claims& claims) {
  const ColumnModule module(codes, name, claims);
  const uint64_t rows = codes.shape[1];
  // Where nothing suits, the config's own choice makes the message.
  const auto choose = [](const std::vector<uint64_t>& values, const auto& suits) {
    const auto found = std::ranges::find_if(values, suits);
    return found != values.end() ? *found : values.front();
  };
  const auto bits = static_cast<unsigned>(choose(choices.widths, [&](uint64_t width) {
    return divide_up(rows * width, 32) == module.zeros.shape[1];
  }));
  Coding coding{
      .codes = {.bits = bits},
      .zeros = {nullptr, bits, Fields::Order::kDownColumns, true, choices.is_first_version},
      .groups = claims.find(name + ".g_idx"),
      .is_symmetric = choices.is_symmetric};
  uint64_t columns = codes.shape[0] * 32 / bits;
  if (coding.groups != nullptr) {
    const uint64_t listed = element_count(coding.groups->shape);
    if (coding.codes.words_for(listed) == codes.shape[0]) columns = listed;
    expect_tensor(*coding.groups, "I32", {columns});
    coding.is_reordered = choices.is_reordered;
  }
  const uint64_t group = choose(choices.groups, [&](uint64_t size) {
    return (size == 0 ? 1 : divide_up(columns, size)) == module.scales.shape[0];
  });
  coding.shape = {rows, columns};
  coding.block_columns = group == 0 ? columns : group;
  module.add(name, std::move(coding), claims);
}

void claim_gptq(const ModelConfig& settings, Claims& claims) {
  const GptqChoices choices(settings);
  for (const StoredTensor& tensor : claims.checkpoint.tensors()) {
    const std::string name = stem_of(tensor.name, ".qweight");
    if (!name.empty()) claim_gptq_module(tensor, name, choices, claims);
  }
}

void claim_awq(const ModelConfig& settings, Claims& claims) {
  const std::string_view bits_key = spelling(settings, "bits", "w_bit");
  if (settings.size(bits_key) != 4) refuse_setting(settings, bits_key);
  for (const std::string_view key : {"version", "format", "checkpoint_format"}) {
    if (lower_case(settings.text(key, "gemm")) != "gemm") refuse_setting(settings, key);
  }
  if (!settings.flag("zero_point", true)) refuse_setting(settings, "zero_point");
  const uint64_t group = group_size_in(settings, spelling(settings, "group_size", "q_group_size"));
  for (const StoredTensor& tensor : claims.checkpoint.tensors()) {
    if (tensor.name.ends_with(".act.scales")) {
      refuse_tensor(tensor, "scales an activation, which is not supported");
    }
    const std::string name = stem_of(tensor.name, ".qweight");
    if (name.empty()) continue;
    const ColumnModule module(tensor, name, claims);
    const Fields fields{nullptr, 4, Fields::Order::kDownColumnsAwq};
    module.add(name,
               {.shape = {8 * tensor.shape[1], tensor.shape[0]},
                .codes = fields,
                .block_columns = group == 0 ? tensor.shape[0] : group,
                .zeros = fields,
                .is_symmetric = false},
               claims);
  }
}

}  // namespace

const SourceEncoding kGptq{"gptq", "quantize_config.json", claim_gptq};
const SourceEncoding kAwq{"awq", "quant_config.json", claim_awq};

}  // namespace kconv
