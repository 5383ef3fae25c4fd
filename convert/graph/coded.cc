#include "convert/graph/coded.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "convert/graph/coded_types.h"
#include "convert/graph/computed.h"
#include "convert/graph/k_repack.h"
#include "convert/graph/leaves.h"
#include "convert/graph/nearest_code.h"
#include "convert/graph/scratch.h"
#include "convert/graph/transforms.h"
#include "quant/error.h"
#include "quant/nibble_planes.h"

namespace kconv {
namespace {

std::string origin_of(const StoredTensor& tensor) { return origin_of(tensor.name, tensor.data); }

void widen(const StoredTensor& tensor, Bytes stored, std::span<float> out) {
  if (tensor.dtype->codec != nullptr) {
    tensor.dtype->codec->decode(stored, out);
  } else if (holds_exponents(tensor)) {
    decode_e8m0(stored, out);
  } else {
    widen_codes(tensor.dtype->name == "I8" ? CodeKind::kSigned : CodeKind::kE4M3, stored, out);
  }
}

// Some rows of a matrix of fields, or of plain elements.
class FieldRows {
 public:
  FieldRows() = default;
  FieldRows(const Fields& fields, uint64_t columns, uint64_t first_row, uint64_t end_row)
      : fields_(fields),
        word_bits_(fields.words->dtype->bits),
        line_bytes_(word_bits_ / 8 * (is_down() ? columns : words_along(columns))),
        first_line_(place_of(first_row).first) {
    const auto [line, shift] = place_of(end_row - 1);
    const uint64_t lines = line - first_line_ + (shift + fields.bits > word_bits_ ? 2 : 1);
    extent_ = fields.words->data.part(first_line_ * line_bytes_, lines * line_bytes_);
  }

  const Extent& extent() const { return extent_; }
  void load(const ByteSource& source) { bytes_ = source.view(extent_); }
  Bytes line(uint64_t index) const {
    return bytes_.subspan((index - first_line_) * line_bytes_, line_bytes_);
  }

  // As many fields as `space` has room for, which they may or may not be put in.
  Bytes unpack(uint64_t row, uint64_t first, MutableBytes space) const {
    if (!is_down()) {
      if (fields_.bits == 8) return line(row).subspan(first, space.size());
      unpack_along(line(row), fields_.bits, fields_.straddles, first, space);
      return space;
    }
    const auto [index, shift] = place_of(row);
    const uint32_t mask = (1U << fields_.bits) - 1;
    // Where fields fill a word, the writer took 1 from each by subtracting from the whole word.
    const bool carries = fields_.is_one_less && 32 % fields_.bits == 0;
    const uint64_t skipped = first * word_bits_ / 8;
    unpack_across(line(index).subspan(skipped),
                  shift + fields_.bits > word_bits_ ? line(index + 1).subspan(skipped) : Bytes(),
                  {word_bits_ / 8, shift, fields_.bits, carries ? UINT32_MAX / mask : 0}, space);
    if (fields_.is_one_less && !carries) {
      for (uint8_t& field : space) field = (field + 1) & mask;
    }
    return space;
  }

 private:
  bool is_down() const { return fields_.order != Fields::Order::kAlongRows; }

  uint64_t words_along(uint64_t columns) const {
    return fields_.straddles ? divide_up(columns * fields_.bits, word_bits_)
                             : fields_.words_for(columns);
  }

  // The line of words that has a row, and the bit at which its fields start.
  std::pair<uint64_t, unsigned> place_of(uint64_t row) const {
    if (!is_down()) return {row, 0};
    if (fields_.order == Fields::Order::kDownColumnsAwq) {
      return {row / 8, row % 2 * 16 + row % 8 / 2 * 4};
    }
    const uint64_t used_bits =
        fields_.straddles ? word_bits_ : round_down(word_bits_, fields_.bits);
    return {row * fields_.bits / used_bits, row * fields_.bits % used_bits};
  }

  Fields fields_;
  unsigned word_bits_ = 0;
  uint64_t line_bytes_ = 0;
  uint64_t first_line_ = 0;
  Extent extent_;
  Bytes bytes_;
};

// Whole rows of the codes, scales and zero points behind a tile.
struct Planes {
  Planes(const Coding& c, const Tile& tile)
      : matrix_rows(element_count(c.scales->shape) == 1 ? element_count(c.shape) / c.shape.back()
                                                        : c.shape[c.shape.size() - 2]),
        block_rows(c.block_rows),
        group_count(divide_up(c.shape.back(), c.block_columns)),
        scales(of_blocks(plain(*c.scales), tile)) {
    if (!c.moved_codes) {
      codes = {is_unrounded(c) ? plain(*c.codes.words) : c.codes, c.shape.back(), tile.first_row,
               tile.end_row()};
    }
    if (const StoredTensor* stored = c.zeros.words) {
      zeros = of_blocks(stored->dtype->name == "I32" ? c.zeros : plain(*stored), tile);
    }
  }

  static Fields plain(const StoredTensor& tensor) { return {&tensor, tensor.dtype->bits}; }
  FieldRows of_blocks(const Fields& fields, const Tile& tile) const {
    return {fields, group_count, block_row(tile.first_row), block_row(tile.end_row() - 1) + 1};
  }
  uint64_t block_row(uint64_t row) const {
    return row / matrix_rows * divide_up(matrix_rows, block_rows) + row % matrix_rows / block_rows;
  }

  uint64_t matrix_rows;  // a stack that has only one scale counts as one matrix
  uint64_t block_rows;
  uint64_t group_count;
  FieldRows scales;
  FieldRows codes;  // empty if they are moved
  std::optional<FieldRows> zeros;
};

// Gives the codes and the scaling of each row of a tile.
class RowReader {
 public:
  RowReader(const Coding& coding, const Tile& tile, const ByteSource& source)
      : coding_(coding),
        tile_(tile),
        planes_(coding, tile),
        space_(2 * padded_groups() +
               divide_up(std::max(planes_.group_count, tile.column_count), 4)) {
    if (coding.moved_codes) {
      moved_ = std::make_unique<Scratch>(divide_up(tile.weights(), 4));
      ReadContext context{source};
      coding.moved_codes->read(tile, kRawBytes, context, moved_->bytes().first(tile.weights()));
    } else {
      planes_.codes.load(source);
    }
    planes_.scales.load(source);
    if (planes_.zeros) planes_.zeros->load(source);
    if (const StoredTensor* factor = coding.factor) {
      widen(*factor, source.view(factor->data), {&factor_, 1});
      if (!std::isfinite(factor_) || (coding.divides && factor_ == 0)) {
        fail_input("{} holds {}; download this file again", origin_of(*factor), factor_);
      }
    }
    if (coding.groups != nullptr) read_groups(source.view(coding.groups->data));
  }

  bool is_reordered() const { return !numbers_.empty(); }
  Bytes stored_scales(uint64_t row) const { return planes_.scales.line(planes_.block_row(row)); }

  // Lasts until the next call of this or of scaling().
  Bytes codes(uint64_t row) {
    const uint64_t count = tile_.column_count;
    if (moved_) return moved_->bytes().subspan((row - tile_.first_row) * count, count);
    if (is_unrounded(coding_)) return rounded_codes(row);
    return planes_.codes.unpack(row, tile_.first_column, field_space().first(count));
  }

  const Scaling& scaling(uint64_t row) {
    const uint64_t block_row = planes_.block_row(row);
    if (block_row == std::exchange(block_row_, block_row)) return scaling_;
    const std::span<float> scales = space_.floats().first(planes_.group_count);
    const std::span<float> zeros = space_.floats().subspan(padded_groups(), planes_.group_count);
    read_scales(scales);
    read_zeros(zeros);
    const uint64_t group = coding_.block_columns;
    scaling_ = {scales, zeros, scales.size() == 1 ? round_up(group, 32) : group,
                tile_.first_column};
    if (is_reordered() || (scaling_.group_weights % 16 != 0 && group != 1)) {
      if (!by_column_) by_column_ = std::make_unique<Scratch>(2 * tile_.column_count);
      const std::span<float> both = by_column_->floats();
      spread(scales, zeros, both);
      scaling_ = {both.first(tile_.column_count), both.last(tile_.column_count), 1};
    }
    return scaling_;
  }

 private:
  uint64_t padded_groups() const { return round_up(planes_.group_count, 16); }
  MutableBytes field_space() const { return space_.bytes().subspan(8 * padded_groups()); }

  // The packing library divides and adds in the weights' type, unless the scales are of another.
  Bytes rounded_codes(uint64_t row) {
    const StoredTensor& weights = *coding_.codes.words;
    const Codec& type = *weights.dtype->codec;
    const Scaling& by_group = scaling(row);
    const Scratch space(tile_.column_count);
    const Scratch narrowed(tile_.column_count);
    const std::span<float> values = space.floats();
    const Bytes stored = planes_.codes.line(row).subspan(type.bytes_for(tile_.first_column),
                                                         type.bytes_for(values.size()));
    if (find_non_finite(type, stored)) {
      fail_input("{} holds NaN or infinity in row {}; download this file again", origin_of(weights),
                 row);
    }
    type.decode(stored, values);
    const auto apply = [&](auto step) {
      for (size_t i = 0; i < values.size(); ++i) {
        values[i] = step(values[i], (by_group.first_column + i) / by_group.group_weights);
      }
      if (coding_.factor != nullptr || coding_.scales->dtype != weights.dtype) return;
      const MutableBytes bytes = narrowed.bytes().first(stored.size());
      type.encode(values, bytes);
      type.decode(bytes, values);
    };
    apply([&](float value, size_t group) {
      const float scale = by_group.scales[group];
      return scale != 0 ? value / (coding_.is_factor_apart ? with_factor(scale) : scale) : 0;
    });
    apply([&](float value, size_t group) { return value + by_group.zeros[group]; });
    const MutableBytes codes = field_space().first(values.size());
    for (size_t i = 0; i < values.size(); ++i) {
      codes[i] = nearest_code(coding_.kind, coding_.codes.bits, values[i]);
    }
    return codes;
  }

  void read_groups(Bytes numbers) {
    const GroupSurvey survey = survey_groups(numbers, coding_.block_columns);
    if (survey.is_in_order || survey.lowest == -1) return;
    if (survey.lowest < 0 || std::cmp_greater_equal(survey.highest, planes_.group_count)) {
      fail_input("{} names group {}, but there are {}; download this file again",
                 origin_of(*coding_.groups), survey.lowest < 0 ? survey.lowest : survey.highest,
                 planes_.group_count);
    }
    numbers_ = numbers.subspan(4 * tile_.first_column, 4 * tile_.column_count);
  }

  void read_scales(std::span<float> scales) const {
    widen(*coding_.scales, planes_.scales.line(block_row_), scales);
    if (const std::optional<size_t> at = find_beyond(scales, kF32.limit)) {
      fail_input("{} holds NaN or infinity for block {}, {}; download this file again",
                 origin_of(*coding_.scales), block_row_, *at);
    }
    if (coding_.factor == nullptr || coding_.is_factor_apart) return;
    for (float& scale : scales) scale = with_factor(scale);
  }

  float with_factor(float scale) const {
    return coding_.divides ? scale / factor_ : scale * factor_;
  }

  void read_zeros(std::span<float> zeros) const {
    const bool is_unsigned = coding_.kind == CodeKind::kUnsigned;
    const auto middle = static_cast<float>(is_unsigned ? 1U << (coding_.codes.bits - 1) : 0);
    if (!planes_.zeros) {
      std::ranges::fill(zeros, middle);
    } else if (coding_.zeros.words->dtype->name == "I32") {
      widen_codes(CodeKind::kUnsigned,
                  planes_.zeros->unpack(block_row_, 0, field_space().first(zeros.size())), zeros);
    } else {
      widen(*coding_.zeros.words, planes_.zeros->line(block_row_), zeros);
      for (float& zero : zeros) zero += middle;
    }
  }

  void spread(std::span<float> scales, std::span<const float> zeros, std::span<float> both) const {
    if (is_reordered()) spread_by_group(scales, zeros, numbers_, both);
    for (size_t i = 0; !is_reordered() && i < tile_.column_count; ++i) {
      const uint64_t group = (tile_.first_column + i) / coding_.block_columns;
      both[i] = scales[group];
      both[tile_.column_count + i] = zeros[group];
    }
  }

  const Coding& coding_;
  Tile tile_;
  Planes planes_;
  Scratch space_;  // a row's scales, its zero points, and unpacked fields
  std::unique_ptr<Scratch> by_column_;
  std::unique_ptr<Scratch> moved_;  // the tile's codes
  float factor_ = 1;
  Bytes numbers_;  // each column's group, if they are out of order
  uint64_t block_row_ = UINT64_MAX;
  Scaling scaling_{};
};

void divide_by_scales(const Scaling& scaling, std::span<float> values) {
  for (size_t at = 0; at < values.size();) {
    const size_t group = (scaling.first_column + at) / scaling.group_weights;
    const size_t end =
        std::min((group + 1) * scaling.group_weights - scaling.first_column, values.size());
    for (const float scale = scaling.scales[group]; at < end; ++at) values[at] /= scale;
  }
}

class Coded final : public Tensor {
 public:
  explicit Coded(Coding coding)
      : Tensor(coding.shape),
        coding_(std::move(coding)),
        exact_(exact_type(coding_)),
        affine_(affine_type(coding_)),
        k_quant_(k_type(coding_)) {}

  const Codec& exact_codec() const override { return exact_; }
  const Codec& native_codec() const override {
    if (exact_ != kF32) return exact_;
    return has_f16_scales() ? kF16 : kBF16;
  }
  bool yields(const Codec& codec) const override {
    return codec == kF32 || (codec == kBF16 && exact_ != kF8_E4M3) || codec == exact_ ||
           (codec == kQ2_0 && exact_ == kQ4_0 && suits_q2_0(coding_)) ||
           (affine_ != nullptr && codec == *affine_) || (k_quant_ != nullptr && codec == *k_quant_);
  }

  const Coding* uniform_coding() const override {
    const bool has_one_scale = element_count(coding_.scales->shape) == 1;
    return has_one_scale && coding_.has_smaller_repacks ? &coding_ : nullptr;
  }

  std::optional<Factored> factored() const override {
    if (coding_.is_factor_apart) return std::nullopt;
    Coding blocks = coding_;
    blocks.is_factor_apart = is_unrounded(coding_) || coding_.moved_codes;
    if (suits_f8(coding_)) {
      const StoredTensor& codes = *coding_.codes.words;
      return Factored{blocks.is_factor_apart ? coded_tensor(std::move(blocks))
                                             : stored_tensor(codes.name, kF8_E4M3, shape(),
                                                             codes.data, Checks::kFloatsAndBlocks),
                      for_each_matrix(*coding_.scales, coding_.has_inverse_scales)};
    }
    if (coding_.factor == nullptr || !suits_nvfp4(coding_)) return std::nullopt;
    if (!blocks.is_factor_apart) blocks.factor = nullptr;
    return Factored{coded_tensor(std::move(blocks)),
                    for_each_matrix(*coding_.factor, coding_.divides)};
  }

  void list_reads(const Tile& tile, std::vector<Extent>& reads) const override {
    const Planes planes(coding_, tile);
    if (coding_.moved_codes) {
      coding_.moved_codes->list_reads(tile, reads);
    } else {
      reads.push_back(planes.codes.extent());
    }
    reads.push_back(planes.scales.extent());
    if (planes.zeros) reads.push_back(planes.zeros->extent());
    for (const StoredTensor* whole : {coding_.groups, coding_.factor}) {
      if (whole != nullptr) reads.push_back(whole->data);
    }
  }

  void read(const Tile& tile, const Codec& codec, ReadContext& context,
            MutableBytes out) const override {
    RowReader reader(coding_, tile, context.source);
    const Scratch values(codec == kBF16 ? tile.column_count : 0);
    const uint64_t row_bytes = codec.bytes_for(tile.column_count);
    for (uint64_t row = tile.first_row; row < tile.end_row(); ++row) {
      const MutableBytes to = out.subspan((row - tile.first_row) * row_bytes, row_bytes);
      if (codec == kF8_E4M3 || codec == kRawBytes) {
        std::ranges::copy(reader.codes(row), to.begin());
      } else if (exact_ == kF8_E4M3) {
        widen_codes(coding_.kind, reader.codes(row),
                    {reinterpret_cast<float*>(to.data()), tile.column_count});
      } else if (codec == kF32) {
        unpack(reader, {row, tile.first_column}, kF32,
               {reinterpret_cast<float*>(to.data()), tile.column_count});
      } else if (codec == kBF16) {
        unpack(reader, {row, tile.first_column}, has_f16_scales() ? kF16 : kBF16, values.floats());
        if (has_f16_scales()) {
          // The packing libraries multiply in the scales' type, so BF16 is rounded twice.
          kF16.encode(values.floats(), to);
          kF16.decode(to, values.floats());
        }
        kBF16.encode(values.floats(), to);
      } else {
        repack(reader, tile.with_rows(row, 1), codec, context, to);
      }
    }
  }

  std::string describe(const Tile& tile) const override {
    const Coding& c = coding_;
    std::string text =
        fmt::format("coded({},{},{}x{},{}", to_string(shape()), static_cast<int>(c.kind),
                    c.block_rows, c.block_columns, c.divides);
    for (const Fields& fields : {c.codes, c.zeros}) {
      text += fmt::format(",{}/{}/{}/{}", fields.bits, static_cast<int>(fields.order),
                          fields.straddles, fields.is_one_less);
    }
    for (const StoredTensor* part : c.parts()) {
      text += fmt::format(",{}:{}", part->name, part->dtype->name);
    }
    if (c.is_factor_apart) text += ",apart";
    if (c.moved_codes) text += "," + c.moved_codes->describe(tile);
    return text + (c.has_inverse_scales ? ",inverse)" : ")");
  }
  std::string origin(uint64_t /*row*/) const override { return origin_of(*coding_.codes.words); }

  Position origin_position(const Position& position) const override {
    return coding_.moved_codes ? coding_.moved_codes->origin_position(position) : position;
  }

  std::vector<NamedTensor> planes() const override {
    std::vector<NamedTensor> named;
    for (const StoredTensor* part : coding_.parts()) {
      named.push_back({part->name, stored_bytes(part->name, part->data)});
    }
    return named;
  }

 private:
  bool has_f16_scales() const { return coding_.scales->dtype->name == "F16"; }

  TensorPtr for_each_matrix(const StoredTensor& factor, bool divides) const {
    const uint64_t count = element_count(factor.shape);
    const TensorPtr stored = stored_tensor(factor.name, *factor.dtype->codec, {count}, factor.data);
    TensorPtr factors = divides ? reciprocal(stored) : stored;
    if (shape().size() != 3 || count > 1) return factors;
    return as_row(pick_rows(factors, 1, std::vector<uint64_t>(shape()[0]), {shape()[0], 1}));
  }

  // The values have yet to be narrowed to `type`.
  void unpack(RowReader& reader, const Position& start, const Codec& type,
              std::span<float> values) const {
    const Scaling& scaling = reader.scaling(start.row);
    if (coding_.has_inverse_scales) {
      widen_codes(coding_.kind, reader.codes(start.row), values);
      divide_by_scales(scaling, values);
    } else {
      scale_codes(coding_.kind, reader.codes(start.row), scaling, values);
    }
    const std::optional<size_t> at = find_beyond(values, type.limit);
    if (!at) return;
    fail_input("{} {} at row {}, column {}; download this file again", origin(0),
               std::isnan(values[*at]) ? "holds NaN" : "and its scale make a weight infinite",
               start.row, start.column + *at);
  }

  void repack(RowReader& reader, const Tile& row, const Codec& codec, ReadContext& context,
              MutableBytes out) const {
    const Scaling& scaling = reader.scaling(row.first_row);
    const Bytes codes = reader.codes(row.first_row);
    const auto refuse = [&](const StoredTensor& part, std::string_view cause) {
      fail_input("{} {}, so it does not repack to {}; correct the config, or use --type BF16",
                 origin_of(part), cause, codec.name);
    };
    constexpr std::string_view kTooWide =
        "has a wider range than the config's bits and symmetry allow";
    if (reader.is_reordered()) refuse(*coding_.groups, "reorders columns, which the config denies");
    if (coding_.kind == CodeKind::kE2M1 && is_unrounded(coding_)) {
      if (!pack_fp4(codes, scaling, codec, out)) {
        refuse(*coding_.scales, "holds a scale that the format cannot");
      }
      return;
    }
    for (uint64_t column = 0; column < row.column_count; column += 32) {
      const float scale = scaling.scales[(row.first_column + column) / scaling.group_weights];
      if (std::abs(scale) > kF16.limit) refuse(*coding_.scales, fmt::format("holds {}", scale));
      context.inexact_scales += from_f16(to_f16(scale)) != scale ? 1 : 0;
    }
    if (codec == kQ4_1 || codec == kQ5_1) {
      if (!pack_affine(coding_.kind, codes, scaling, codec, out)) {
        refuse(*coding_.scales, "has too large a scale, or codes of more bits than the config's");
      }
    } else if (k_quant_ != nullptr && codec == *k_quant_) {
      if (!pack_k(coding_.kind, codes, scaling, codec, out)) refuse(*coding_.codes.words, kTooWide);
    } else if (codec == kNVFP4) {
      const Bytes scales = reader.stored_scales(row.first_row).subspan(row.first_column / 16);
      if (std::ranges::max(scales) > 127) refuse(*coding_.scales, "holds a negative scale");
      repack_nvfp4(codes, scales, out);
    } else if (codec == kQ2_0
                   ? !repack_q2_0(coding_.kind, codes, scaling, out)
                   : !repack_codes(coding_.kind, codes, scaling, codec.block_bytes / 4, out)) {
      refuse(*coding_.codes.words, kTooWide);
    }
  }

  Coding coding_;
  const Codec& exact_;
  const Codec* affine_;
  const Codec* k_quant_;
};

}  // namespace

std::vector<const StoredTensor*> Coding::parts() const {
  std::vector all{codes.words, scales, zeros.words, groups, factor, stated_shape};
  std::erase(all, nullptr);
  return all;
}

TensorPtr coded_tensor(Coding coding) { return std::make_shared<Coded>(std::move(coding)); }

TensorPtr transpose_weight(TensorPtr weight) {
  const Coding* uniform = weight->uniform_coding();
  TensorPtr transposed = transpose(std::move(weight));
  if (uniform == nullptr) return transposed;
  Coding coding = *uniform;
  coding.shape = transposed->shape();
  coding.block_rows = transposed->rows();
  coding.block_columns = transposed->columns();
  coding.groups = nullptr;
  coding.moved_codes = std::move(transposed);
  return coded_tensor(std::move(coding));
}

}  // namespace kconv
