#include "formats/remains.h"

#include <algorithm>
#include <climits>
#include <mutex>

#include "formats/io/path.h"
#include "formats/io/read_only_file.h"
#include "formats/io/stream_buffer.h"
#include "quant/error.h"

namespace kconv {
namespace {

constexpr std::string_view kRemainsFormat = "kconv-remains";
constexpr std::string_view kConsumerFormat = "kconv-consumer";
constexpr uint64_t kRemainsVersion = 1;
constexpr std::string_view kConsumerName = "consumer";
constexpr std::string_view kRangesEnding = ".ranges";

SourceStamp read_stamp(RecordReader& ranges) {
  if (!ranges.expect_format(kRemainsFormat, kRemainsVersion) || !ranges.next()) ranges.refuse();
  return SourceStamp::read(ranges);
}

// Shards in different folders of a model may share their last name.
std::string flattened(std::string_view name) {
  std::string flat;
  for (const char c : name) flat += c == '/' ? "%2F" : std::string(1, c);
  return flat;
}

}  // namespace

// A list of ranges in NAME.ranges, and their bytes, one after another, in NAME.bytes.
class ConsumableFiles::Remains {
 public:
  Remains(FileSystem& files, const std::string& path)
      : bytes_(files.open(path + ".bytes", Access::kRead)), status_(bytes_->status()) {
    const std::unique_ptr<File> list = files.open(path + ".ranges", Access::kRead);
    RecordReader log(*list, path + ".ranges");
    stamp_ = read_stamp(log);
    uint64_t start = 0;
    while (log.next()) {
      if (log.tag() != "range") continue;
      ranges_[log.number(1)] = {log.number(2), start};
      start += log.number(2);
    }
    if (start != status_.size_bytes) log.refuse();
    status_.size_bytes = stamp_.size_bytes;
    status_.modified_ns = static_cast<int64_t>(stamp_.modified_ns);
    status_.changed_ns = static_cast<int64_t>(stamp_.changed_ns);
    status_.is_consumed = true;
  }

  const SourceStamp& stamp() const { return stamp_; }
  const FileStatus& status() const { return status_; }

  // Where in the file of bytes a range is, if it was kept.
  std::optional<uint64_t> place_of(uint64_t offset, uint64_t size_bytes) const {
    auto range = ranges_.upper_bound(offset);
    if (range == ranges_.begin()) return std::nullopt;
    const uint64_t skipped = offset - (--range)->first;
    if (skipped + size_bytes > range->second.size_bytes) return std::nullopt;
    return range->second.start + skipped;
  }

  bool read(uint64_t offset, MutableBytes into) const {
    const std::optional<uint64_t> place = place_of(offset, into.size());
    if (place) bytes_->read(*place, into);
    return place.has_value();
  }

  uint64_t header_bytes() const { return ranges_.contains(0) ? ranges_.at(0).size_bytes : 0; }

 private:
  struct Range {
    uint64_t size_bytes;
    uint64_t start;
  };

  std::unique_ptr<File> bytes_;
  FileStatus status_;
  SourceStamp stamp_;
  std::map<uint64_t, Range> ranges_;  // by offset in the shard
};

class ConsumableFiles::Shard final : public ReadOnlyFile {
 public:
  Shard(const ConsumableFiles& files, std::string path, std::unique_ptr<File> real)
      : files_(files), path_(std::move(path)), real_(std::move(real)) {}

  static Shard& of(const InputFile& input) { return dynamic_cast<Shard&>(*input.file); }

  void become(std::unique_ptr<Remains> remains) {
    remains_ = std::move(remains);
    real_.reset();
  }

  std::vector<SourceRange> reads() const {
    const std::lock_guard lock(mutex_);
    return joined(reads_);
  }

  bool try_lock(Lock kind) override { return !real_ || real_->try_lock(kind); }

  FileStatus status() const override { return real_ ? real_->status() : remains_->status(); }

  void read(uint64_t offset, MutableBytes into) const override {
    if (!real_) {
      stream_in(offset, into);
      return;
    }
    real_->read(offset, into);
    const std::lock_guard lock(mutex_);
    if (!into.empty()) reads_.push_back({0, offset, into.size()});
  }

  void stream_in(uint64_t offset, MutableBytes into) const override {
    if (real_) {
      real_->stream_in(offset, into);
    } else if (!into.empty() && !remains_->read(offset, into)) {
      fail_input(
          "{}: was deleted by --consume-source, and is needed for this; repeat that command as it "
          "was, with kconv {}, or download the file again",
          path_, read_consumer(files_.real(), files_.folder_).value_or(ConsumerRecord{}).version);
    }
  }

  // Only a header is read this way, and pages that are never touched take no memory.
  Bytes map() const override {
    if (real_) return real_->map();
    if (!mapping_) {
      mapping_ = std::make_unique<StreamBuffer>(status().size_bytes, StreamBuffer::Use::kSparse);
      stream_in(0,
                mapping_->bytes().first(std::min(remains_->header_bytes(), status().size_bytes)));
    }
    return mapping_->bytes();
  }

 private:
  const ConsumableFiles& files_;
  std::string path_;
  std::unique_ptr<File> real_;  // or else the remains
  std::unique_ptr<Remains> remains_;
  mutable std::unique_ptr<StreamBuffer> mapping_;
  mutable std::mutex mutex_;
  mutable std::vector<SourceRange> reads_;
};

namespace {

// Those that an artifact left behind when it was moved with its manifest. Empty if there are none.
std::string remains_left_behind(FileSystem& files, const std::string& manifest) {
  try {
    if (!files.status(manifest).value_or(FileStatus{}).is_regular) return "";
    const std::string remains = ManifestReader(files, manifest).head().remains;
    const auto consumer = remains.empty() ? std::nullopt : read_consumer(files, remains);
    if (!consumer) return "";
    // A copy's original is still there. Splits go by the name of a file that does not exist.
    const bool is_copy =
        files.status(consumer->artifact) || files.status(manifest_path_for(consumer->artifact));
    return is_copy ? "" : remains;
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::kInput) throw;
    return "";  // a link, or damage that the manifest's own readers report
  }
}

}  // namespace

std::string remains_folder_for(FileSystem& files, const std::string& artifact,
                               const std::string& manifest) {
  const std::string usual = manifest_path_for(artifact) + ".consumed";
  if (!files.status(usual)) {
    std::string left =
        remains_left_behind(files, manifest.empty() ? manifest_path_for(artifact) : manifest);
    if (!left.empty()) return left;
  }
  const bool is_possible = files.is_writable(nearest_existing(files, usual)) || files.status(usual);
  return manifest.empty() || is_possible ? usual : manifest + ".consumed";
}

std::optional<ConsumerRecord> read_consumer(FileSystem& files, const std::string& remains_folder) {
  const std::string path = join_path(remains_folder, kConsumerName);
  if (!files.status(path)) return std::nullopt;
  const std::unique_ptr<File> file = files.open(path, Access::kRead);
  RecordReader log(*file, path);
  if (!log.expect_format(kConsumerFormat, kRemainsVersion) || !log.next()) log.refuse();
  return ConsumerRecord{log.hash(1), log.text(2),
                        log.has(3) ? log.text(3) : std::string(kFirstVersion)};
}

void write_consumer(FileSystem& files, const std::string& remains_folder,
                    const ConsumerRecord& consumer) {
  write_log(files, join_path(remains_folder, kConsumerName), [&](RecordWriter& log) {
    log.add(kConsumerFormat, kRemainsVersion);
    log.add("plan", consumer.plan, consumer.artifact, consumer.version);
  });
  // An earlier run may have made the folder and failed to sync it.
  files.sync_directory(parent_path(remains_folder));
}

void remove_consumer(FileSystem& files, const std::string& remains_folder) {
  const std::string path = join_path(remains_folder, kConsumerName);
  if (!files.status(path)) return;
  files.remove(path);
  files.sync_directory(remains_folder);
}

std::vector<SourceStamp> saved_stamps(FileSystem& files, const std::string& remains_folder) {
  std::vector<SourceStamp> stamps;
  for (const std::string& name : sorted_names(files, remains_folder)) {
    if (!name.ends_with(kRangesEnding) || name.starts_with(kTemporaryPrefix)) continue;
    const std::string path = join_path(remains_folder, name);
    const std::unique_ptr<File> list = files.open(path, Access::kRead);
    RecordReader log(*list, path);
    stamps.push_back(read_stamp(log));
  }
  return stamps;
}

ConsumableFiles::ConsumableFiles(FileSystem& real, std::string remains_folder)
    : ForwardingFiles(real),
      folder_(std::move(remains_folder)),
      has_consumed_(read_consumer(real, folder_).has_value()) {}

// The model's folder is not known here, so the longest end of the path that has remains counts.
std::unique_ptr<ConsumableFiles::Remains> ConsumableFiles::find_remains(
    const std::string& path) const {
  const std::string rooted = '/' + path;
  for (size_t at = 0; at != std::string::npos; at = rooted.find('/', at + 1)) {
    const std::string name = flattened(rooted.substr(at + 1));
    const std::string place = join_path(folder_, name);
    if (name.size() + kRangesEnding.size() > NAME_MAX || !real().status(place + ".ranges")) {
      continue;
    }
    auto remains = std::make_unique<Remains>(real(), place);
    // The first version filed every shard under its last name.
    if (rooted.ends_with('/' + remains->stamp().name)) return remains;
  }
  return nullptr;
}

std::optional<FileStatus> ConsumableFiles::status(const std::string& path) {
  const std::optional<FileStatus> found = real().status(path);
  const std::unique_ptr<Remains> remains = found || !has_consumed_ ? nullptr : find_remains(path);
  return remains ? remains->status() : found;
}

std::vector<std::string> ConsumableFiles::consumed_names() {
  std::vector<std::string> names;
  if (!has_consumed_) return names;
  for (const SourceStamp& stamp : saved_stamps(real(), folder_)) names.push_back(stamp.name);
  return names;
}

std::unique_ptr<File> ConsumableFiles::open(const std::string& path, Access access) {
  require(access == Access::kRead);
  const bool is_gone = status(path).value_or(FileStatus{}).is_consumed;
  auto shard = std::make_unique<Shard>(*this, path, is_gone ? nullptr : real().open(path, access));
  if (is_gone) shard->become(find_remains(path));
  return shard;
}

bool ConsumableFiles::has_remains(const InputFile& shard) const {
  const std::unique_ptr<Remains> remains = find_remains(shard.path);
  return remains && remains->stamp() == SourceStamp::of(shard) &&
         std::ranges::all_of(Shard::of(shard).reads(), [&](const SourceRange& range) {
           return remains->place_of(range.offset_bytes, range.size_bytes).has_value();
         });
}

void ConsumableFiles::save_remains(const InputFile& shard, uint64_t header_bytes) {
  std::vector<SourceRange> ranges = Shard::of(shard).reads();
  ranges.push_back({0, 0, header_bytes});
  ranges = joined(std::move(ranges));
  const std::string path = join_path(folder_, flattened(shard.name));
  real().make_directories(folder_);
  // The list is what makes remains count, so it goes first and comes back last.
  real().remove(path + ".ranges");
  real().sync_directory(folder_);
  const std::unique_ptr<File> bytes = real().open(path + ".bytes", Access::kCreate);
  std::vector<uint8_t> part;
  uint64_t written = 0;
  for (const SourceRange& range : ranges) {
    for (uint64_t at = range.offset_bytes; at < range.end_bytes(); at += part.size()) {
      part.resize(std::min(kMiB, range.end_bytes() - at));
      shard.file->stream_in(at, part);
      bytes->write(std::exchange(written, written + part.size()), part);
    }
  }
  bytes->sync();
  real().sync_directory(folder_);
  write_log(real(), path + ".ranges", [&](RecordWriter& log) {
    log.add(kRemainsFormat, kRemainsVersion);
    SourceStamp::of(shard).write(log);
    for (const SourceRange& range : ranges) log.add("range", range.offset_bytes, range.size_bytes);
  });
}

void ConsumableFiles::release(const InputFile& shard) {
  Shard::of(shard).become(find_remains(shard.path));
}

}  // namespace kconv
