#include "formats/expert_store.h"

#include <charconv>
#include <vector>

#include "quant/error.h"

namespace kconv {
namespace {

// The recoded form is defined for Kimi K3's experts alone.
constexpr uint64_t kCodeBytes = 5'505'024;
constexpr uint64_t kScaleCount = 344'064;
constexpr uint64_t kBlockBytes = 90'112;
constexpr uint64_t kEscapesAt = 89'600;
constexpr uint64_t kMostEscapes = 100;
constexpr std::array<uint64_t, 3> kPlaneRows{3072, 3584, 3072};

// Takes `prefix` and a number from the front of `text`.
std::optional<uint32_t> take_number(std::string_view& text, std::string_view prefix) {
  if (!text.starts_with(prefix)) return std::nullopt;
  uint32_t number = 0;
  const auto [stop, error] = std::from_chars(text.begin() + prefix.size(), text.end(), number);
  text = {stop, text.end()};
  return error == std::errc() ? std::optional(number) : std::nullopt;
}

std::optional<ExpertId> leading_id(std::string_view name) {
  const std::optional<uint32_t> layer = take_number(name, "L");
  const std::optional<uint32_t> expert = take_number(name, "-E");
  return layer && expert ? std::optional(ExpertId{*layer, *expert}) : std::nullopt;
}

// False if the block is malformed.
bool decode_scales(Bytes block, uint64_t rows, MutableBytes scales) {
  const uint64_t columns = kScaleCount / rows;
  for (uint64_t row = 0, i = 0; row < rows; ++row) {
    for (const uint64_t end = i + columns; i < end; ++i) {
      scales[i] = block[row] - (block[rows + i / 4] >> (i % 4 * 2) & 3);
    }
  }
  const auto escapes = load<uint16_t>(&block[kEscapesAt]);
  if (escapes > kMostEscapes) return false;
  for (uint64_t i = 0; i < escapes; ++i) {
    const uint8_t* escape = &block[kEscapesAt + 2 + 5 * i];
    if (load<uint32_t>(escape) >= kScaleCount) return false;
    scales[load<uint32_t>(escape)] = escape[4];
  }
  return true;
}

}  // namespace

std::optional<ExpertId> ExpertId::parse(std::string_view file_name) {
  const std::optional<ExpertId> id = leading_id(file_name);
  return id && id->file_name() == file_name ? id : std::nullopt;
}

std::string ExpertId::file_name() const { return fmt::format("L{}-E{}.bin", layer, expert); }

bool starts_like_expert(std::string_view file_name) { return leading_id(file_name).has_value(); }

bool ExpertGeometry::is_plausible() const {
  return first_layer < end_layer && experts_per_layer != 0 && count() <= 4 * kMiB &&
         file_bytes != 0 && file_bytes < 4 * kGiB;
}

ExpertId ExpertGeometry::at(size_t index) const {
  return {static_cast<uint32_t>(first_layer + index / experts_per_layer),
          static_cast<uint32_t>(index % experts_per_layer)};
}

std::optional<size_t> ExpertGeometry::index_of(ExpertId id) const {
  if (id.layer < first_layer || id.layer >= end_layer || id.expert >= experts_per_layer) {
    return std::nullopt;
  }
  return size_t{id.layer - first_layer} * experts_per_layer + id.expert;
}

std::optional<size_t> ExpertGeometry::index_of(std::string_view file_name) const {
  const std::optional<ExpertId> id = ExpertId::parse(file_name);
  return id ? index_of(*id) : std::nullopt;
}

bool ExpertGeometry::accepts_size(uint64_t size_bytes) const {
  return size_bytes == file_bytes || (file_bytes == 3 * (kCodeBytes + kScaleCount) &&
                                      size_bytes == 3 * (kCodeBytes + kBlockBytes));
}

// The last plane goes first, since each moves towards the end.
void expand_if_recoded(MutableBytes image, uint64_t file_bytes, const std::string& path) {
  if (file_bytes == image.size()) return;
  for (size_t plane = kPlaneRows.size(); plane-- > 0;) {
    const Bytes from = image.subspan(plane * (kCodeBytes + kBlockBytes), kCodeBytes + kBlockBytes);
    const MutableBytes to = image.subspan(plane * (kCodeBytes + kScaleCount));
    const std::vector<uint8_t> block(from.begin() + kCodeBytes, from.end());
    std::memmove(to.data(), from.data(), kCodeBytes);
    if (!decode_scales(block, kPlaneRows[plane], to.subspan(kCodeBytes, kScaleCount))) {
      fail_input("{}: has the size of a recoded expert but not its form; extract it again", path);
    }
  }
}

}  // namespace kconv
