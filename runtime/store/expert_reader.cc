#include "runtime/store/expert_reader.h"

#include "formats/io/path.h"
#include "quant/error.h"

namespace kconv {
namespace {

constexpr uint64_t kPartBytes = 6 * kMiB;
constexpr size_t kThreads = 8;

}  // namespace

struct ExpertReader::Transfer {
  ExpertId id;
  LoadedExpert& into;
  std::atomic<size_t> parts_left;
  std::promise<void> done;

  std::mutex mutex;  // guards the rest, until the last part is done
  size_t home = 0;
  std::string path;
  std::unique_ptr<File> file;
  uint64_t size_bytes = 0;
  std::exception_ptr failure;
};

ExpertReader::ExpertReader(FileSystem& files, const ExpertGeometry& geometry,
                           std::vector<std::string> homes)
    : files_(files), geometry_(geometry), homes_(std::move(homes)) {
  for (const std::string& home : homes_) {
    if (!is_folder(files, home)) continue;
    const std::unique_ptr<Directory> directory = files.open_directory(home);
    for (const std::string& name : directory->names()) {
      const std::optional<ExpertId> id = ExpertId::parse(name);
      if (!id) continue;
      first_modified_ns_.emplace(
          *id, directory->status(name.c_str()).value_or(FileStatus{}).modified_ns);
    }
  }
}

ExpertReader::~ExpertReader() {
  const std::lock_guard lock(mutex_);
  is_closing_ = true;
  has_work_.notify_all();
}

std::future<void> ExpertReader::start(ExpertId id, LoadedExpert& into) {
  while (threads_.size() < kThreads) threads_.emplace_back([this] { work(); });
  const auto transfer =
      std::make_shared<Transfer>(id, into, divide_up(geometry_.file_bytes, kPartBytes));
  const std::lock_guard lock(mutex_);
  if (unfinished_transfers_++ == 0) busy_since_ = std::chrono::steady_clock::now();
  for (uint64_t offset = 0; offset < geometry_.file_bytes; offset += kPartBytes) {
    waiting_.push_back({transfer, offset});
    has_work_.notify_one();
  }
  return transfer->done.get_future();
}

ExpertReader::Totals ExpertReader::totals() const {
  const std::lock_guard lock(mutex_);
  return totals_;
}

void ExpertReader::open(Transfer& transfer) const {
  const std::string name = transfer.id.file_name();
  const auto home = std::ranges::find_if(homes_, [&](const std::string& folder) {
    return files_.status(join_path(folder, name)).has_value();
  });
  if (home == homes_.end()) {
    fail_input("{}: is missing{}; extract it again, or name its folder with --experts",
               join_path(homes_.front(), name),
               homes_.size() > 1 ? ", here and in the other expert folders" : "");
  }
  transfer.home = static_cast<size_t>(home - homes_.begin());
  transfer.path = join_path(*home, name);
  std::unique_ptr<File> file = files_.open(transfer.path, Access::kRead);
  const FileStatus status = file->status();
  transfer.size_bytes = status.size_bytes;
  if (!geometry_.accepts_size(transfer.size_bytes)) {
    fail_input("{}: has {} bytes, expected {}; delete it and extract it again", transfer.path,
               transfer.size_bytes, geometry_.file_bytes);
  }
  if (!first_modified_ns_.contains({transfer.id, status.modified_ns})) {
    fail_input(
        "{}: has been written since the store was opened, and so may be another checkpoint's; "
        "start krun again",
        transfer.path);
  }
  transfer.file = std::move(file);
  transfer.into.assign(transfer.id, transfer.path);
}

// Returns the bytes read.
uint64_t ExpertReader::read(const Part& part) const {
  Transfer& transfer = *part.transfer;
  if (const std::lock_guard lock(transfer.mutex); !transfer.file) open(transfer);
  if (part.offset_bytes >= transfer.size_bytes) return 0;
  const uint64_t size = std::min(kPartBytes, transfer.size_bytes - part.offset_bytes);
  transfer.file->stream_in(part.offset_bytes,
                           transfer.into.image().subspan(part.offset_bytes, size));
  return size;
}

void ExpertReader::work() {
  std::unique_lock lock(mutex_);
  while (true) {
    has_work_.wait(lock, [&] { return is_closing_ || !waiting_.empty(); });
    if (is_closing_) return;
    const Part part = std::move(waiting_.front());
    waiting_.pop_front();
    lock.unlock();

    Transfer& transfer = *part.transfer;
    const auto attempt = [&](const auto& action) {
      try {
        action();
      } catch (...) {
        const std::lock_guard failure_lock(transfer.mutex);
        transfer.failure = std::current_exception();
      }
    };
    uint64_t bytes = 0;
    attempt([&] { bytes = read(part); });
    const bool is_last = --transfer.parts_left == 0;
    if (is_last && !transfer.failure) {
      attempt([&] {
        expand_if_recoded(transfer.into.image(), transfer.size_bytes, transfer.path);
        checksums_.check(transfer.home, transfer.id, transfer.into.image(), transfer.path);
      });
    }

    lock.lock();
    totals_.bytes += bytes;
    if (!is_last) continue;
    if (--unfinished_transfers_ == 0) {
      totals_.busy_time += std::chrono::steady_clock::now() - busy_since_;
    }
    transfer.failure ? transfer.done.set_exception(transfer.failure) : transfer.done.set_value();
  }
}

}  // namespace kconv
