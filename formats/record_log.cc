#include "formats/record_log.h"

#include <algorithm>
#include <charconv>

#include "formats/io/path.h"
#include "formats/limits.h"
#include "formats/parse_number.h"
#include "quant/error.h"

namespace kconv {
namespace {

constexpr size_t kGroupBytes = 256 * kKiB;
// No record has so many. Any more are left joined, as one that is not known.
constexpr size_t kMostFields = 64;
// With the end of the group's last record.
constexpr std::string_view kCheckMarker = "\ncheck\t";
constexpr size_t kCheckLineBytes = kCheckMarker.size() - 1 + 32 + 1;

// Each checksum covers the one before, so that no group can go missing unnoticed.
Hash chained(const Hash& previous, std::string_view group) {
  Hasher hasher;
  hasher.add(bytes_of(previous.hex()));
  hasher.add(bytes_of(group));
  return hasher.result();
}

}  // namespace

void RecordWriter::add_field(std::string_view text) {
  group_ += '\t';
  for (const char c : text) {
    if (c == '\t' || c == '\n' || c == '\r' || c == '%') {
      group_ += fmt::format("%{:02X}", static_cast<int>(c));
    } else {
      group_ += c;
    }
  }
}

void RecordWriter::end_record() {
  group_ += '\n';
  if (group_.size() >= kGroupBytes) flush();
}

void RecordWriter::flush() {
  if (group_.empty()) return;
  const Hash check = chained(chain_, group_);
  const std::string text = fmt::format("{}{}{}\n", group_, kCheckMarker.substr(1), check.hex());
  file_.write(offset_, bytes_of(text));
  offset_ += text.size();
  chain_ = check;
  group_.clear();
}

RecordReader::RecordReader(const File& file, std::string path)
    : file_(file), path_(std::move(path)), size_bytes_(file.status().size_bytes) {
  kRecordFileLimit.check(size_bytes_, path_);
}

bool RecordReader::load_group() {
  buffer_.erase(0, consumed_);
  consumed_ = 0;
  size_t marker = buffer_.find(kCheckMarker);
  while (marker == std::string::npos || marker + 1 + kCheckLineBytes > buffer_.size()) {
    const size_t held = buffer_.size();
    if (offset_ == size_bytes_) return false;
    kRecordGroupLimit.check(held + 1, path_);
    const auto more = std::min<uint64_t>(
        {std::max(held, 2 * kGroupBytes), size_bytes_ - offset_, kRecordGroupLimit.most - held});
    buffer_.resize(held + more);
    file_.read(offset_, writable_bytes(std::span(buffer_)).subspan(held));
    offset_ += more;
    marker = buffer_.find(kCheckMarker);
  }
  const std::string_view group = std::string_view(buffer_).substr(0, marker + 1);
  const Hash check = chained(chain_, group);
  if (buffer_.compare(marker + kCheckMarker.size(), 33, check.hex() + '\n') != 0) return false;
  chain_ = check;
  unread_ = group;
  consumed_ = group.size() + kCheckLineBytes;
  return true;
}

bool RecordReader::next() {
  if (unread_.empty() && !load_group()) return false;
  std::string_view line = unread_.substr(0, unread_.find('\n'));
  unread_.remove_prefix(line.size() + 1);
  fields_.clear();
  for (size_t tab = 0; tab != std::string_view::npos; line.remove_prefix(tab + 1)) {
    tab = fields_.size() < kMostFields ? line.find('\t') : std::string_view::npos;
    fields_.push_back(line.substr(0, tab));
  }
  return true;
}

void RecordReader::refuse() const {
  fail_input("{}: is damaged or was not written by kconv; delete it and convert again with --force",
             path_);
}

bool RecordReader::expect_format(std::string_view format, uint64_t newest_version) {
  if (!next()) return false;
  if (tag() != format) refuse();
  if (number(1) > newest_version) {
    fail_input("{}: has format version {}, and this kconv reads up to {}; upgrade kconv", path_,
               number(1), newest_version);
  }
  return true;
}

std::string_view RecordReader::raw(size_t field) const {
  if (field >= fields_.size()) refuse();
  return fields_[field];
}

std::string RecordReader::text(size_t field) const {
  std::string_view rest = raw(field);
  std::string result;
  for (size_t at = rest.find('%'); at != std::string_view::npos; at = rest.find('%')) {
    if (at + 3 > rest.size()) refuse();
    uint8_t byte = 0;
    std::from_chars(&rest[at + 1], &rest[at + 1] + 2, byte, 16);
    result.append(rest.substr(0, at)) += static_cast<char>(byte);
    rest.remove_prefix(at + 3);
  }
  result.append(rest);
  return result;
}

template <class Number>
Number RecordReader::parsed(size_t field) const {
  const std::optional<Number> value = parse_number<Number>(raw(field));
  if (!value) refuse();
  return *value;
}

uint64_t RecordReader::number(size_t field) const { return parsed<uint64_t>(field); }

double RecordReader::real(size_t field) const { return parsed<double>(field); }

Hash RecordReader::hash(size_t field) const {
  const std::optional<Hash> value = Hash::from_hex(raw(field));
  if (!value) refuse();
  return *value;
}

std::string RecordReader::inner_path(size_t field) const {
  std::string path = text(field);
  kNameLimit.check(path.size(), path_);
  if (!is_plain_path(path)) refuse();
  return path;
}

}  // namespace kconv
