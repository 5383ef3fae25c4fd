// GPTQ and AWQ: unsigned codes with zero points and scales by group, all stored as [inputs,
// outputs]. AutoRound writes either.
#include <algorithm>
#include <array>
#include <bit>

#include "convert/graph/folded.h"
#include "convert/graph/transforms.h"
#include "convert/sources/conv1d.h"
#include "convert/sources/encoding.h"
#include "convert/text.h"
#include "formats/letter_case.h"
#include "quant/error.h"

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
    // Quantizers pack a Conv1D as they pack a linear layer.
    if (is_packed_conv1d(claims.checkpoint.config(), name.substr(0, name.rfind(".base_layer")),
                         origin_of(codes.name, codes.data))) {
      claims.packed.back().tensor = transpose(claims.packed.back().tensor);
    }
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

// What the config allows a module to be. Its exceptions for single modules add to the choices, and
// the shapes say which one a module took.
struct ModuleChoices {
  ModuleChoices(const ModelConfig& settings, bool is_usually_symmetric)
      : is_symmetric(is_usually_symmetric), may_be_reordered(!settings.has("desc_act")) {
    const std::string_view bits_key = spelling(settings, "bits", "w_bit");
    widths.push_back(settings.size(bits_key));
    if (!is_width(widths[0])) refuse_setting(settings, bits_key);
    const std::string_view group_key = spelling(settings, "group_size", "q_group_size");
    // AutoGPTQ and transformers have different defaults.
    groups = {0, 128};
    if (settings.has(group_key)) groups = {group_size_in(settings, group_key)};
    add(settings);
    may_be_symmetric = is_symmetric;
    for (const std::string_view key : {"dynamic", "extra_config", "regex_config"}) {
      for (const Json& entry : settings[key].items()) {
        const ModelConfig exception(entry, settings.origin());
        expect_known_keys(exception, "bits data_type desc_act group_size static_groups sym");
        // Such a module stays floats.
        if (exception.size("bits", 1) >= 16) continue;
        add(exception);
        may_be_symmetric = may_be_symmetric || exception.flag("sym", false);
      }
    }
  }

  static bool is_width(uint64_t bits) { return bits == 2 || bits == 3 || bits == 4 || bits == 8; }

  void add(const ModelConfig& settings) {
    expect_setting(settings, "data_type", "int int_sym int_asym");
    if (settings.has("bits")) widths.push_back(settings.size("bits"));
    if (!is_width(widths.back())) refuse_setting(settings, "bits");
    if (settings.has("group_size")) groups.push_back(group_size_in(settings, "group_size"));
    is_symmetric = is_symmetric && is_on_unless_false(settings, "sym");
    may_be_reordered = may_be_reordered || says_reordered(settings);
  }

  static bool says_reordered(const ModelConfig& settings) {
    return settings.flag("desc_act", false) && !settings.flag("static_groups", false);
  }

  // Where nothing suits, the config's own choice makes the message.
  template <class Suits>
  static uint64_t choose(const std::vector<uint64_t>& values, Suits suits) {
    const auto found = std::ranges::find_if(values, suits);
    return found != values.end() ? *found : values.front();
  }

  uint64_t group_of(const ColumnModule& module, uint64_t columns) const {
    const uint64_t group = choose(groups, [&](uint64_t size) {
      return (size == 0 ? 1 : divide_up(columns, size)) == module.scales.shape[0];
    });
    return group == 0 ? columns : group;
  }

  std::vector<uint64_t> widths;
  std::vector<uint64_t> groups;
  bool is_symmetric;  // every module
  bool may_be_symmetric = false;
  bool may_be_reordered;  // the libraries differ, if the config does not say
};

// A symmetric module has every zero point in the middle of the range, so its first few show whether
// they are stored one less.
enum class ZeroPoints : uint8_t { kUnknown, kVaried, kMiddle, kOneLess };

ZeroPoints sample_zero_points(const StoredTensor& zeros, unsigned bits, uint64_t rows,
                              const Claims& claims, End end = End::kFirst) {
  std::array<uint8_t, kSampledValues> space{};
  const MutableBytes fields = std::span(space).first(std::min(rows, kSampledValues));
  const FetchingSource source;
  const Bytes start =
      claims.sample(zeros, 4 * Fields{.bits = bits}.words_for(fields.size()), source, end);
  if (start.empty()) return ZeroPoints::kUnknown;
  unpack_along(start, bits, true, 0, fields);
  const unsigned middle = 1U << (bits - 1);
  if (std::ranges::min(fields) != std::ranges::max(fields)) return ZeroPoints::kVaried;
  if (fields[0] == middle) return ZeroPoints::kMiddle;
  return fields[0] == middle - 1 ? ZeroPoints::kOneLess : ZeroPoints::kVaried;
}

// A sample of a module's own tensors decides on the smaller repack, which checks the rest of them.
// It takes both ends to overrule a config that has zero points.
void settle_repack(const ColumnModule& module, const ModuleChoices& choices, const Claims& claims,
                   Coding& coding) {
  coding.is_symmetric = choices.is_symmetric;
  coding.is_reordered = coding.groups != nullptr && choices.may_be_reordered;
  if (claims.repacks_as_0_1) return;
  const auto sample = [&](End end) {
    return sample_zero_points(module.zeros, coding.codes.bits, coding.shape[0], claims, end);
  };
  const ZeroPoints middle = coding.zeros.is_one_less ? ZeroPoints::kOneLess : ZeroPoints::kMiddle;
  if (const ZeroPoints found = sample(End::kFirst); found != ZeroPoints::kUnknown) {
    coding.is_symmetric = found == middle && (choices.is_symmetric || choices.may_be_symmetric ||
                                              sample(End::kLast) == middle);
  }
  claims.settle_order(coding);
}

void claim_gptq_modules(const ModelConfig& settings, bool is_first_format, Claims& claims) {
  const ModuleChoices choices(settings, true);
  // Tools have relabelled checkpoints without converting them, and packed a symmetric module in
  // another format than the rest, so the zero points decide.
  const bool is_symmetric = is_on_unless_false(settings, "sym");
  std::optional<bool> usual_is_one_less;
  for (const StoredTensor& codes : claims.checkpoint.tensors()) {
    const std::string name = stem_of(codes.name, ".qweight");
    if (name.empty()) continue;
    const ColumnModule module(codes, name, claims);
    const uint64_t rows = codes.shape[1];
    const auto bits = static_cast<unsigned>(ModuleChoices::choose(choices.widths, [&](uint64_t b) {
      return divide_up(rows * b, 32) == module.zeros.shape[1];
    }));
    bool is_one_less = usual_is_one_less.value_or(is_first_format);
    if (is_symmetric || choices.may_be_symmetric) {
      const ZeroPoints found = sample_zero_points(module.zeros, bits, rows, claims);
      if (found == ZeroPoints::kMiddle || found == ZeroPoints::kOneLess) {
        is_one_less = found == ZeroPoints::kOneLess;
        if (is_symmetric && !usual_is_one_less) usual_is_one_less = is_one_less;
      }
    }
    Coding coding{.codes = {.bits = bits},
                  .zeros = {nullptr, bits, Fields::Order::kDownColumns, true, is_one_less},
                  .groups = claims.find(name + ".g_idx")};
    uint64_t columns = codes.shape[0] * 32 / bits;
    if (coding.groups != nullptr) {
      const uint64_t listed = element_count(coding.groups->shape);
      if (coding.codes.words_for(listed) == codes.shape[0]) columns = listed;
      expect_tensor(*coding.groups, "I32", {columns});
    } else if (ModuleChoices::says_reordered(settings) && module.scales.shape[0] > 1) {
      refuse_tensor(codes, "has no g_idx, which \"desc_act\" calls for");
    }
    coding.shape = {rows, columns};
    coding.block_columns = choices.group_of(module, columns);
    settle_repack(module, choices, claims, coding);
    module.add(name, std::move(coding), claims);
  }
}

void claim_awq_modules(const ModelConfig& settings, bool is_symmetric, Claims& claims) {
  const ModuleChoices choices(settings, is_symmetric);
  if (choices.widths[0] != 4) refuse_setting(settings, spelling(settings, "bits", "w_bit"));
  for (const StoredTensor& codes : claims.checkpoint.tensors()) {
    if (codes.name.ends_with(".act.scales")) refuse_feature(codes, "scales an activation");
    const std::string name = stem_of(codes.name, ".qweight");
    if (name.empty()) continue;
    const ColumnModule module(codes, name, claims);
    const Fields fields{nullptr, 4, Fields::Order::kDownColumnsAwq};
    Coding coding{.shape = {8 * codes.shape[1], codes.shape[0]},
                  .codes = fields,
                  .block_columns = choices.group_of(module, codes.shape[0]),
                  .zeros = fields};
    settle_repack(module, choices, claims, coding);
    module.add(name, std::move(coding), claims);
  }
}

// GPTQModel has folded every other rotation into the weights, and applies this one at run time.
void fold_in_rotation(const ModelConfig& settings, Claims& claims) {
  constexpr std::string_view kRotated = "mlp.down_proj.weight";
  expect_setting(settings, "rotation", "hadamard random");
  for (const StoredTensor& tensor : claims.checkpoint.tensors()) {
    if (!tensor.name.ends_with(kRotated)) continue;
    refuse_feature(tensor, "is left as floats in a model with a \"rotation\"");
  }
  for (Weight& weight : claims.packed) {
    if (!weight.name.ends_with(kRotated) && !weight.name.ends_with("down_proj.base_layer.weight")) {
      continue;
    }
    if (!std::has_single_bit(weight.tensor->columns())) {
      refuse_feature(*weight.stored, "has a \"rotation\" of a size that is no power of two");
    }
    weight.tensor = times_hadamard(weight.tensor);
  }
}

void claim_gptq(const ModelConfig& settings, Claims& claims) {
  const std::string_view format_key = spelling(settings, "checkpoint_format", "format");
  expect_setting(settings, format_key, "gptq gptq_v2");
  claim_gptq_modules(settings, lower_case(settings.text(format_key, "gptq")) == "gptq", claims);
  if (!settings["rotation"].text().empty()) fold_in_rotation(settings, claims);
}

void claim_awq(const ModelConfig& settings, Claims& claims) {
  for (const std::string_view key : {"version", "format", "checkpoint_format"}) {
    expect_setting(settings, key, "gemm");
  }
  claim_awq_modules(settings, !is_on_unless_false(settings, "zero_point"), claims);
}

void claim_auto_round(const ModelConfig& settings, Claims& claims) {
  const std::string_view key = spelling(settings, "packing_format", "backend");
  const std::string packing = lower_case(settings.text(key, "auto"));
  if (is_among(packing, "auto_round:auto_awq auto_round:awq")) {
    claim_awq_modules(settings, true, claims);
    return;
  }
  const bool is_first_format =
      is_among(packing,
               "auto auto_round:auto_gptq auto_round:gptq gptq:exllamav2 gptq:tritonv2 "
               "auto_round:gptq:exllamav2 auto_round:gptq:tritonv2");
  if (!is_first_format) {
    expect_setting(settings, key,
                   "auto_round auto_round:gptqmodel auto_round:exllamav2 auto_round:tritonv2");
  }
  // That writer packs each layer by its own "sym", and only a symmetric one shows how.
  if (settings.flag("model_free", false) && is_on_unless_false(settings, "sym") &&
      !ModuleChoices(settings, true).is_symmetric) {
    fail_input(
        "{}: with \"model_free\", the zero points of the asymmetric layers in \"extra_config\" may "
        "be in either of GPTQ's formats; export the model as auto_gptq, or with one \"sym\"",
        settings.origin());
  }
  claim_gptq_modules(settings, is_first_format, claims);
}

}  // namespace

const SourceEncoding kGptq{"gptq", "quantize_config.json",
                           "bits checkpoint_format data_type desc_act dynamic extra_config format "
                           "group_size regex_config rotation static_groups sym",
                           claim_gptq};
const SourceEncoding kAwq{"awq", "quant_config.json",
                          "bits checkpoint_format data_type desc_act dynamic extra_config format "
                          "group_size q_group_size regex_config sym version w_bit zero_point",
                          claim_awq};
const SourceEncoding kAutoRound{
    "auto-round", "quantization_config.json",
    "bits data_type extra_config group_size packing_format regex_config sym", claim_auto_round};

}  // namespace kconv
