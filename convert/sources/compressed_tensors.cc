// The modules that the compressed-tensors library writes. See docs/encodings.md.
#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <utility>

#include "convert/graph/packed.h"
#include "convert/sources/encoding.h"
#include "convert/sources/schemes.h"
#include "convert/text.h"
#include "formats/letter_case.h"
#include "quant/error.h"
#include "quant/nibble_planes.h"

namespace kconv {
namespace {

bool suits_expert_files(const Scheme& scheme) {
  return scheme.bits == 4 && scheme.is_symmetric && !scheme.is_reordered && scheme.is_by_group() &&
         (scheme.is_float ? scheme.block_columns == kRunWeights
                          : scheme.block_columns % kRunWeights == 0);
}

// Fields have straddled words since version 0.18. Empty if the config names no version.
std::optional<bool> writer_straddles(const ModelConfig& settings) {
  const std::string& version = settings["version"].text();
  const char* end = version.data() + version.size();
  std::pair<int, int> number;
  const auto [dot, error] = std::from_chars(version.data(), end, number.first);
  if (error != std::errc() || dot == end ||
      std::from_chars(dot + 1, end, number.second).ec != std::errc()) {
    return std::nullopt;
  }
  return number >= std::pair(0, 18);
}

bool has_microscaled_format(const ModelConfig& settings) {
  const auto is_named = [](const Json& level) {
    return level["format"].text().starts_with("mxfp");
  };
  return is_named(settings.json()) ||
         std::ranges::any_of(settings["config_groups"].items(), is_named);
}

class Module {
 public:
  // `name` is that of the weight.
  Module(const StoredTensor& codes, std::string name, Claims& claims)
      : claims_(claims),
        name_(std::move(name)),
        codes_(codes),
        scales_(claims.get(codes, name_ + "_scale")),
        zeros_(claims.find(name_ + "_zero_point")),
        groups_(claims.find(name_ + "_g_idx")),
        stated_shape_(claims.find(name_ + "_shape")) {
    expect_matrix(codes, name_ == codes.name ? "I8 F8_E4M3 float" : "I32 U8");
    if (stated_shape_ != nullptr) expect_tensor(*stated_shape_, "I32 I64", {2});
  }

  void claim(const Schemes& schemes, const ModelConfig& settings) {
    const std::string module = stem_of(name_, ".weight");
    std::vector<Scheme> found = schemes.candidates(module);
    const std::optional<Scheme> loaded = schemes.of_loaded_name(module);
    // The planar kind checks its shape later, which saves a seek for each of Kimi K2's 69,120.
    if (found.size() != 1 || !is_planar(found[0]) || (loaded && *loaded != found[0])) {
      read_shape();
    }
    std::erase_if(found, [&](const Scheme& scheme) { return !fits(scheme); });
    // Not every model or version renames its modules, so that name only settles what is left open.
    if (found.size() != 1 && loaded && fits(*loaded)) found = {*loaded};
    if (found.empty()) {
      refuse_tensor(scales_, fmt::format("does not suit codes of {} {} in any scheme of the config",
                                         codes_.dtype->name, to_string(codes_.shape)));
    }
    if (std::ranges::count(found, found[0]) != std::ssize(found)) {
      refuse_tensor(codes_, "suits several schemes of the config, and none targets it by name");
    }
    const Scheme& scheme = found[0];
    if (scheme.is_float && scheme.block_columns == kRunWeights && !is_unrounded() &&
        has_dtype(scales_, "float") && has_microscaled_format(settings)) {
      fail_input(
          "{} holds floats, which an MX format takes for exponents; compress the model again with "
          "the default \"scale_dtype\"",
          origin_of(scales_.name, scales_.data));
    }
    if (!is_planar(scheme)) {
      claims_.add(name_, codes_, coding(scheme, settings));
      return;
    }
    claims_.add_planar(name_, codes_, scales_,
                       scheme.is_float ? packed_mxfp4(codes_, scales_)
                                       : packed_int4(codes_, scales_, stated_shape_));
  }

 private:
  bool is_in_words() const { return has_dtype(codes_, "I32"); }
  bool is_unrounded() const { return has_dtype(codes_, "float"); }
  uint64_t rows() const { return codes_.shape[0]; }

  bool is_planar(const Scheme& scheme) const {
    // The library unpacks MXFP4 by its scales alone.
    const bool has_no_extras =
        (zeros_ == nullptr && groups_ == nullptr) || (scheme.is_float && !claims_.repacks_as_0_1);
    return suits_expert_files(scheme) && has_no_extras &&
           has_dtype(codes_, scheme.is_float ? "U8" : "I32") &&
           has_dtype(scales_, scheme.is_float ? "U8 F8_E8M0" : "float") &&
           columns(scheme) == codes_.data.size_bytes / rows() * 2 &&
           columns(scheme) % scheme.block_columns == 0;
  }

  void read_shape() {
    if (stated_shape_ == nullptr || !claims_.checkpoint.has_data(stated_shape_->data)) return;
    const Shape shape = parse_stated_shape(FetchingSource().view(stated_shape_->data));
    if (shape[0] != rows() || shape[1] == 0 || shape[1] > 32 * codes_.shape[1]) {
      refuse_tensor(*stated_shape_, fmt::format("says {}, which does not suit codes of {}",
                                                to_string(shape), to_string(codes_.shape)));
    }
    stated_columns_ = shape[1];
  }

  // 0 if it cannot be known.
  uint64_t columns(const Scheme& scheme) const {
    if (!is_in_words()) return codes_.shape[1] * (has_dtype(codes_, "U8") ? 2 : 1);
    if (stated_columns_ != 0 || !scheme.is_by_group() || scales_.shape.empty()) {
      return stated_columns_;
    }
    return scales_.shape.back() * scheme.block_columns;
  }

  Shape grid(const Scheme& scheme) const {
    return {scheme.block_rows == 0 ? 1 : divide_up(rows(), scheme.block_rows),
            scheme.block_columns == 0 ? 1 : divide_up(columns(scheme), scheme.block_columns)};
  }

  static bool has_shape(const StoredTensor& tensor, const Shape& grid) {
    return tensor.shape == grid ||
           (tensor.shape.size() < 2 && grid[1] == 1 && element_count(tensor.shape) == grid[0]);
  }

  bool fits_words(const Scheme& scheme, bool straddles) const {
    return Fields{.bits = scheme.bits, .straddles = straddles}.words_for(columns(scheme)) ==
           codes_.shape[1];
  }

  bool fits(const Scheme& scheme) const {
    if (is_in_words() && !scheme.is_float && columns(scheme) == 0) {
      refuse_tensor(codes_, "has no weight_shape");
    }
    const std::string_view float_type = scheme.bits == 4 ? "U8" : "F8_E4M3";
    return (is_unrounded() || has_dtype(codes_, scheme.is_float ? float_type : "I32 I8")) &&
           has_dtype(scales_, scheme.is_float ? kAnyScale : "float") &&
           has_shape(scales_, grid(scheme)) &&
           (!is_in_words() || fits_words(scheme, true) || fits_words(scheme, false));
  }

  bool straddles(const Scheme& scheme, const ModelConfig& settings) const {
    if (32 % scheme.bits == 0 || !fits_words(scheme, false)) return true;
    if (!fits_words(scheme, true)) return false;
    if (const std::optional<bool> known = writer_straddles(settings)) return *known;
    fail_input(
        "{}: has no \"version\", without which \"{}\" could be packed in two ways; add the version "
        "of compressed-tensors that wrote it",
        settings.origin(), codes_.name);
  }

  Coding coding(const Scheme& scheme, const ModelConfig& settings) const {
    Coding result{
        .shape = {rows(), columns(scheme)},
        .codes = {&codes_, scheme.bits},
        .scales = &scales_,
        .block_rows = scheme.block_rows == 0 ? rows() : scheme.block_rows,
        .block_columns = scheme.block_columns == 0 ? columns(scheme) : scheme.block_columns,
        .groups = groups_,
        .stated_shape = stated_shape_,
        .is_symmetric = scheme.is_symmetric,
        .is_reordered = scheme.is_reordered};
    if (is_in_words()) {
      result.codes.straddles = straddles(scheme, settings);
    } else if (scheme.is_float) {
      result.kind = scheme.bits == 4 ? CodeKind::kE2M1 : CodeKind::kE4M3;
    } else {
      result.kind = CodeKind::kSigned;
      if (!is_unrounded()) result.value_bits = std::exchange(result.codes.bits, 8);
    }
    if (has_dtype(scales_, "F8_E4M3") ||
        (is_unrounded() && claims_.find(name_ + "_global_scale") != nullptr)) {
      result.factor = &claims_.get(codes_, name_ + "_global_scale");
      result.divides = true;
      expect_scalar(*result.factor, "float");
    }
    if (groups_ != nullptr) expect_tensor(*groups_, "I32", {columns(scheme)});
    if (groups_ == nullptr && scheme.is_reordered) refuse_tensor(codes_, "has no weight_g_idx");
    claims_.settle_order(result);
    if (zeros_ == nullptr && !scheme.is_symmetric) {
      refuse_tensor(codes_, "has no weight_zero_point");
    }
    if (is_unrounded() && scheme.is_symmetric) return result;
    result.zeros = {zeros_, scheme.bits, Fields::Order::kDownColumns, result.codes.straddles};
    if (zeros_ != nullptr) check_zeros(result.zeros, scheme);
    if (scheme.is_float && is_one_zero()) result.zeros = {};
    result.is_symmetric = scheme.is_symmetric || (!scheme.is_float && has_idle_zeros(scheme));
    return result;
  }

  bool is_one_zero() const {
    if (zeros_ == nullptr || claims_.repacks_as_0_1 || element_count(zeros_->shape) != 1) {
      return false;
    }
    const FetchingSource source;
    const Bytes bytes = claims_.sample(*zeros_, zeros_->data.size_bytes, source);
    return !bytes.empty() && std::ranges::max(bytes) == 0;
  }

  // Going by both ends, as for AWQ. The repack checks the rest.
  bool has_idle_zeros(const Scheme& scheme) const {
    const bool is_packed = zeros_ != nullptr && has_dtype(*zeros_, "I32");
    if (zeros_ == nullptr || claims_.repacks_as_0_1 || zeros_->data.size_bytes < kSampledValues ||
        (is_packed && scheme.bits != 4)) {
      return false;
    }
    const FetchingSource source;
    return std::ranges::all_of(std::array{End::kFirst, End::kLast}, [&](End end) {
      const Bytes sample = claims_.sample(*zeros_, kSampledValues, source, end);
      return std::ranges::count(sample, is_packed ? 0x88 : 0) == kSampledValues;
    });
  }

  void check_zeros(const Fields& zeros, const Scheme& scheme) const {
    const Shape blocks = grid(scheme);
    if (is_in_words() && has_dtype(*zeros_, "I32")) {
      expect_tensor(*zeros_, "I32", {zeros.words_for(blocks[0]), blocks[1]});
      return;
    }
    expect_tensor(*zeros_, scheme.is_float ? "F8_E4M3 float" : "I8",
                  has_shape(*zeros_, blocks) ? zeros_->shape : blocks);
  }

  Claims& claims_;
  std::string name_;
  const StoredTensor& codes_;
  const StoredTensor& scales_;
  const StoredTensor* zeros_;
  const StoredTensor* groups_;
  const StoredTensor* stated_shape_;
  uint64_t stated_columns_ = 0;
};

// A head that is tied to a quantized embedding has no codes, and a copy of the scales.
void drop_tied_scales(Claims& claims) {
  const StoredTensor* scales = claims.checkpoint.find("lm_head.weight_scale");
  if (scales == nullptr || claims.is_claimed(*scales) ||
      claims.checkpoint.find("lm_head.weight") != nullptr) {
    return;
  }
  const bool is_tied = std::ranges::any_of(claims.packed, [](const Weight& weight) {
    return contains(weight.name, "embed") || weight.name.ends_with("wte.weight");
  });
  if (!is_tied) return;
  for (const char* ending : {"scale", "zero_point", "global_scale"}) {
    const StoredTensor* part = claims.checkpoint.find(std::string("lm_head.weight_") + ending);
    if (part != nullptr) claims.drop(*part, "scales of a tied head");
  }
}

bool is_float_beside_scales(const StoredTensor& tensor, const Checkpoint& checkpoint) {
  return tensor.name.ends_with(".weight") && has_dtype(tensor, "float") &&
         checkpoint.find(tensor.name + "_scale") != nullptr;
}

// transformers rounds each use of the shared floats by its own scales, or not at all.
void refuse_rounding_tied_floats(const ModelConfig& settings, const Checkpoint& checkpoint,
                                 bool is_unrounded) {
  if (checkpoint.find("lm_head.weight") != nullptr ||
      checkpoint.config()["tie_word_embeddings"].boolean() == false) {
    return;
  }
  const bool rounds_embedding =
      std::ranges::any_of(checkpoint.tensors(), [&](const StoredTensor& tensor) {
        return (contains(tensor.name, "embed_tokens") || tensor.name.ends_with("wte.weight")) &&
               is_float_beside_scales(tensor, checkpoint);
      });
  const bool rounds_head = checkpoint.find("lm_head.weight_scale") != nullptr;
  if (rounds_head == rounds_embedding || (!is_unrounded && !rounds_head)) return;
  fail_input(
      "{}: \"quantization_status\" says that only one of the tied embedding and head is to be "
      "rounded; save the model with save_compressed=True",
      settings.origin());
}

bool is_partly_consumed(const Checkpoint& checkpoint) {
  return std::ranges::any_of(checkpoint.shards(),
                             [](const InputFile* shard) { return shard->status.is_consumed; });
}

// Some quantizers, such as GPTQ, leave floats that are rounded already, and one row of a module
// shows that. A layer's experts are all alike. Empty if a deleted shard leaves no way to tell.
std::optional<bool> has_unrounded_weights(const Schemes& schemes, const ModelConfig& settings,
                                          const Checkpoint& checkpoint) {
  const auto is_same = [](float a, float b) { return std::abs(a - b) <= std::abs(a) / 128; };
  Claims trial(checkpoint);
  for (const StoredTensor& tensor : checkpoint.tensors()) {
    if (!is_float_beside_scales(tensor, checkpoint) || !checkpoint.has_data(tensor.data) ||
        (contains(tensor.name, ".experts.") && !contains(tensor.name, ".experts.0."))) {
      continue;
    }
    Module(tensor, tensor.name, trial).claim(schemes, settings);
    const Tensor& rounded = *trial.packed.back().tensor;
    const Tile row = rounded.whole().with_rows(rounded.rows() / 2, 1);
    try {
      if (!std::ranges::equal(fetch_values(*Weight::plain(tensor).tensor, row),
                              fetch_values(rounded, row), is_same)) {
        return true;
      }
    } catch (const Error&) {
      // The job that deleted a shard without keeping these took the floats as they are.
      if (is_partly_consumed(checkpoint)) return std::nullopt;
      throw;
    }
  }
  return false;
}

void claim_compressed(const ModelConfig& settings, Claims& claims) {
  const Schemes schemes(settings);
  const std::string status = lower_case(settings.text("quantization_status", "initialized"));
  // Otherwise a float weight beside a scale is codes that were cast without being scaled.
  const bool may_be_plain = lower_case(settings.text("format", "")) == "dense" ||
                            is_among(status, "calibration frozen decompressed");
  // Until a model is compressed, transformers rounds its floats as it runs. Those that are rounded
  // already stay the same, and their codes can be repacked.
  const std::optional<bool> is_unrounded =
      is_among(status, "calibration frozen")
          ? has_unrounded_weights(schemes, settings, claims.checkpoint)
          : std::nullopt;
  const bool rounds = is_unrounded && (*is_unrounded || !claims.repacks_as_0_1);
  if (is_unrounded) refuse_rounding_tied_floats(settings, claims.checkpoint, *is_unrounded);
  if (status == "initialized" && may_be_plain && !is_partly_consumed(claims.checkpoint) &&
      has_unrounded_weights(schemes, settings, claims.checkpoint) == true) {
    fail_input(
        "{}: \"quantization_status\" does not say that the weights' scales were ever set; write "
        "\"frozen\" there to round the weights by them, as transformers does, or \"decompressed\" "
        "to keep the floats",
        settings.origin());
  }
  for (const StoredTensor& tensor : claims.checkpoint.tensors()) {
    if (tensor.name.ends_with(".weight_packed")) {
      Module(tensor, stem_of(tensor.name, "_packed"), claims).claim(schemes, settings);
    } else if ((tensor.name.ends_with(".weight") && has_dtype(tensor, "I8 F8_E4M3")) ||
               (rounds && is_float_beside_scales(tensor, claims.checkpoint))) {
      Module(tensor, tensor.name, claims).claim(schemes, settings);
    } else if (tensor.name.ends_with(".weight") && may_be_plain && has_dtype(tensor, "float")) {
      for (const char* ending : {"_scale", "_zero_point", "_g_idx", "_global_scale"}) {
        const StoredTensor* unused = claims.checkpoint.find(tensor.name + ending);
        if (unused != nullptr) claims.drop(*unused, "scales of weights that are stored as floats");
      }
      const StoredTensor* shape = claims.checkpoint.find(tensor.name + "_shape");
      if (shape != nullptr && status == "decompressed") {
        claims.drop(*shape, "shapes of unpacked weights");
      }
    }
  }
  drop_tied_scales(claims);
}

uint64_t module_bytes(const ModelConfig& settings, const Codec& model_type, uint64_t weights) {
  std::vector<Scheme> schemes = Schemes(settings).all();
  std::erase_if(schemes, std::not_fn(suits_expert_files));
  if (schemes.size() != 1) {
    fail_input(
        "{}: does not give the experts one packing that expert files hold, which is symmetric INT4 "
        "in groups or MXFP4; use such a release, or \"kconv quantize\"",
        settings.origin());
  }
  const uint64_t scale_bytes = schemes[0].is_float ? 1 : model_type.block_bytes;
  return weights / 2 + weights / schemes[0].block_columns * scale_bytes;
}

}  // namespace

const SourceEncoding kCompressedTensors{
    "compressed-tensors", "",
    "config_groups format quantization_status sparsity_config transform_config version",
    claim_compressed, module_bytes};

}  // namespace kconv
