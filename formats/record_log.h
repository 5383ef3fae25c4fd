// The text format under manifests and journals: one record a line, fields between tabs, and a
// checksum line after each group of records. See docs/manifest.md.
#pragma once

#include <fmt/format.h>

#include <concepts>
#include <string>
#include <string_view>
#include <vector>

#include "formats/hash.h"
#include "formats/io/file_system.h"

namespace kconv {

class RecordWriter {
 public:
  // Writes from the start of `file`, which must be empty and outlive the writer.
  explicit RecordWriter(File& file) : file_(file) {}

  template <class... Fields>
  void add(std::string_view tag, const Fields&... fields) {
    group_ += tag;
    (add_field(fields), ...);
    end_record();
  }
  // A record as RecordReader::line() gives it.
  void add_line(std::string_view line) { add(line); }
  // Writes the records so far, with their checksum. Does not sync.
  void flush();

 private:
  void add_field(std::string_view text);
  void add_field(uint64_t number) { add_field(std::to_string(number)); }
  // In as few digits as give the same number back.
  void add_field(std::same_as<double> auto number) { add_field(fmt::format("{}", number)); }
  void add_field(const Hash& hash) { add_field(hash.hex()); }
  void end_record();

  File& file_;
  uint64_t offset_ = 0;
  std::string group_;
  Hash chain_;
};

// Yields only records whose group is whole and correct, so a torn tail just ends the log.
class RecordReader {
 public:
  // `file` must outlive the reader. `path` names it in errors.
  RecordReader(const File& file, std::string path);

  // Moves to the next record. False at the end.
  bool next();
  std::string_view tag() const { return fields_.front(); }
  // The whole record, as it is written.
  std::string_view line() const { return {fields_.front().begin(), fields_.back().end()}; }
  bool has(size_t field) const { return field < fields_.size(); }
  // Fields count from 1. One that is absent or malformed is an input error.
  std::string text(size_t field) const;
  uint64_t number(size_t field) const;
  double real(size_t field) const;
  Hash hash(size_t field) const;
  // A path to something below its folder.
  std::string inner_path(size_t field) const;

  // Reads the first record, which must name the format and a version up to `newest_version`.
  // False if there is no intact record at all.
  bool expect_format(std::string_view format, uint64_t newest_version);
  [[noreturn]] void refuse() const;

 private:
  bool load_group();
  std::string_view raw(size_t field) const;
  template <class Number>
  Number parsed(size_t field) const;

  const File& file_;
  std::string path_;
  uint64_t size_bytes_;
  uint64_t offset_ = 0;
  std::string buffer_;
  size_t consumed_ = 0;      // bytes of the buffer up to the end of the current group's checksum
  std::string_view unread_;  // the rest of the current group
  std::vector<std::string_view> fields_;
  Hash chain_;
};

}  // namespace kconv
