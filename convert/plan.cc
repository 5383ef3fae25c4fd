#include "convert/plan.h"

#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "formats/io/path.h"

namespace kconv {
namespace {

// Experts are the matrices of a three-dimensional tensor. Convolution kernels are too thin to
// count.
uint64_t rows_per_slice(const Tensor& tensor) {
  const Shape& shape = tensor.shape();
  return shape.size() == 3 && std::min(shape[1], shape[2]) >= 32 ? shape[1] : tensor.rows();
}

}  // namespace

std::string Plan::root() const { return is_folder ? artifact : parent_path(artifact); }

PlannedFile& Plan::add_file(std::string path) {
  const auto piece = static_cast<uint32_t>(pieces.size());
  const auto section = static_cast<uint32_t>(sections.size());
  return files.emplace_back(PlannedFile{std::move(path), 0, piece, piece, section, section});
}

void Plan::add_section(Section section, uint64_t alignment) {
  PlannedFile& file = files.back();
  const Tensor& tensor = *section.tensor;
  const Codec& codec = *section.codec;
  const uint64_t most_weights = std::min(
      kPieceWeights, round_down(kPieceBytes / codec.block_bytes * codec.block_weights, 256));
  const uint64_t slice_rows =
      section.importance ? section.importance->matrix_rows() : rows_per_slice(tensor);
  for (uint64_t row = 0; row < tensor.rows(); row += slice_rows) {
    for (const Tile& tile : cut_tile(tensor.whole().with_rows(row, slice_rows), most_weights)) {
      const auto size = static_cast<uint32_t>(codec.bytes_for(tile.weights()));
      pieces.push_back({static_cast<uint32_t>(sections.size()), size, file.size_bytes, tile});
      file.size_bytes += size;
    }
  }
  if (const uint64_t padding = round_up(file.size_bytes, alignment) - file.size_bytes;
      padding != 0) {
    pieces.back().size_bytes += padding;
    file.size_bytes += padding;
  }
  sections.push_back(std::move(section));
  file.end_piece = static_cast<uint32_t>(pieces.size());
  file.end_section = static_cast<uint32_t>(sections.size());
}

void Plan::add_tensor(Section section, uint64_t alignment) {
  if (files.back().is_selected) totals.add(section.type(), section.shape(), section.size_bytes());
  add_section(std::move(section), alignment);
}

void Plan::add_bytes(std::string name, TensorPtr bytes) {
  add_section({std::move(name), std::move(bytes), &kRawBytes, nullptr, false});
}

void Plan::add_copy(std::string path) {
  PlannedFile copy = files.back();
  copy.path = std::move(path);
  for (uint32_t i = copy.first_piece; i < copy.end_piece; ++i) pieces.push_back(pieces[i]);
  copy.first_piece = copy.end_piece;
  copy.end_piece = static_cast<uint32_t>(pieces.size());
  files.push_back(std::move(copy));
}

std::vector<Extent> reads_of(const Plan& plan, const Piece& piece) {
  std::vector<Extent> reads;
  plan.sections[piece.section].tensor->list_reads(piece.tile, reads);
  return reads;
}

std::vector<uint32_t> inputs_of(const Plan& plan, std::span<const Piece> pieces) {
  std::set<uint32_t> inputs;
  for (const Piece& piece : pieces) {
    for (const Extent& read : reads_of(plan, piece)) inputs.insert(read.input->index);
  }
  return {inputs.begin(), inputs.end()};
}

std::vector<Extent> loads_of(const Plan& plan, const Piece& piece) {
  std::vector<Extent> loads = reads_of(plan, piece);
  if (const auto& importance = plan.sections[piece.section].importance) {
    importance->list_reads(piece.tile, loads);
  }
  return loads;
}

Hash parameters_hash(const Plan& plan, const Piece& piece) {
  const Section& section = plan.sections[piece.section];
  return parameters_hash(section, piece.tile, section.codec->revision);
}

Hash parameters_hash(const Section& section, const Tile& tile, uint32_t revision) {
  std::string text = fmt::format("{} {} {}+{} {}+{} {}", section.codec->name, revision,
                                 tile.first_row, tile.row_count, tile.first_column,
                                 tile.column_count, section.tensor->describe(tile));
  if (section.importance) text += fmt::format(" importance({})", section.importance->hash().hex());
  if (section.covariance) {
    text += fmt::format(" covariance({})", section.covariance->survey().hash.hex());
  }
  return hash_of(bytes_of(text));
}

Hash plan_identity(const Plan& plan) {
  IdentityHasher identity(plan.stage);
  for (const PlannedFile& file : plan.files) {
    // The name of a single file is the user's choice, and no part of what is in it.
    identity.add_file(plan.is_folder ? file.path : "", file.length_bytes());
    for (const Piece& piece : plan.pieces_of(file)) {
      identity.add_piece(piece.offset_bytes, parameters_hash(plan, piece));
    }
  }
  return identity.result();
}

void IdentityHasher::add_file(std::string_view path, uint64_t length_bytes) {
  hasher_.add_field(path);
  hasher_.add_field(length_bytes);
}

void IdentityHasher::add_piece(uint64_t offset_bytes, const Hash& parameters) {
  for (const uint64_t field : {offset_bytes, parameters.high, parameters.low}) {
    hasher_.add_field(field);
  }
}

std::vector<size_t> split_by_size(std::span<const uint64_t> item_bytes, uint64_t most_bytes,
                                  uint64_t each_file_bytes, uint64_t first_file_bytes,
                                  uint64_t most_items) {
  std::vector<size_t> starts{0};
  uint64_t used = each_file_bytes + first_file_bytes;
  for (size_t i = 0; i < item_bytes.size(); ++i) {
    if (i > 0 && (used + item_bytes[i] > most_bytes || i - starts.back() == most_items)) {
      starts.push_back(i);
      used = each_file_bytes;
    }
    used += item_bytes[i];
  }
  starts.push_back(item_bytes.size());
  return starts;
}

}  // namespace kconv
