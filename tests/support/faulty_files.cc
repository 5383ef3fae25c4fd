#include "tests/support/faulty_files.h"

#include <algorithm>
#include <set>

#include "formats/io/path.h"
#include "quant/error.h"

namespace kconv {
namespace {

constexpr size_t kSectorBytes = 512;

[[noreturn]] void fail_at(const std::string& path) {
  fail_resource("{}: a fault was injected; try again", path);
}

void overwrite(std::string& bytes, uint64_t offset, std::string_view data) {
  if (bytes.size() < offset + data.size()) bytes.resize(offset + data.size());
  bytes.replace(offset, data.size(), data);
}

}  // namespace

struct FaultyFiles::Node {
  // With no data, it sets the size to `offset`.
  struct Change {
    uint64_t offset;
    std::string data;
  };

  FileStatus status() const {
    return {.size_bytes = bytes.size(),
            .allocated_bytes = std::min(written_bytes, bytes.size()),
            .modified_ns = modified,
            .inode = inode,
            .is_regular = !is_folder,
            .is_directory = is_folder};
  }

  bool is_folder;
  uint64_t inode;
  int64_t modified;
  std::string bytes;
  std::string synced;
  std::vector<Change> unsynced;
  uint64_t written_bytes = 0;
  std::map<const void*, Lock> locks;
};

class FaultyFiles::OpenFile final : public File {
 public:
  OpenFile(FaultyFiles& files, std::string path, std::shared_ptr<Node> node)
      : files_(files), path_(std::move(path)), node_(std::move(node)) {}
  ~OpenFile() override {
    const std::lock_guard lock(files_.mutex_);
    node_->locks.erase(this);
  }

  FileStatus status() const override {
    const std::lock_guard lock(files_.mutex_);
    return node_->status();
  }
  void read(uint64_t offset, MutableBytes into) const override {
    const std::lock_guard lock(files_.mutex_);
    if (files_.strikes(Effect::kReads)) fail_at(path_);
    require(offset + into.size() <= node_->bytes.size());
    std::ranges::copy(bytes_of(node_->bytes).subspan(offset, into.size()), into.begin());
  }
  void stream_in(uint64_t offset, MutableBytes into) const override { read(offset, into); }

  void write(uint64_t offset, Bytes data) override {
    const std::lock_guard lock(files_.mutex_);
    const bool fails = files_.strikes(Effect::kGrows);
    if (fails) data = data.first(files_.random_() % (data.size() + 1));
    if (!data.empty()) {
      overwrite(node_->bytes, offset, text_of(data));
      node_->written_bytes += data.size();
      record({offset, std::string(text_of(data))});
    }
    if (fails) fail_at(path_);
  }
  void stream_out(uint64_t offset, Bytes data) override {
    const std::lock_guard lock(files_.mutex_);
    std::string stored(text_of(data));
    if (files_.fault_ == Fault::kBadWrite && files_.count_ >= files_.fault_count_) {
      stored.back() ^= 1;
      files_.fault_ = Fault::kNone;
    }
    write(offset, bytes_of(stored));
  }
  void reserve(uint64_t size_bytes) override { extend(size_bytes); }
  void extend(uint64_t size_bytes) override {
    const std::lock_guard lock(files_.mutex_);
    if (files_.strikes(Effect::kGrows)) fail_at(path_);
    node_->bytes.resize(size_bytes);
    record({size_bytes, ""});
  }

  // As on Linux, what a failed sync was to write can still be read, but no later sync writes it.
  void sync() override {
    const std::lock_guard lock(files_.mutex_);
    const bool fails = files_.strikes(Effect::kOther);
    for (const Node::Change& change : std::exchange(node_->unsynced, {})) {
      if (change.data.empty()) node_->synced.resize(change.offset);
      if (!fails) overwrite(node_->synced, change.offset, change.data);
    }
    if (fails) fail_at(path_);
  }

  bool try_lock(Lock kind) override {
    const std::lock_guard lock(files_.mutex_);
    node_->locks.erase(this);
    const auto is_in_the_way = [&](const auto& held) {
      return kind == Lock::kExclusive || held.second == Lock::kExclusive;
    };
    return std::ranges::none_of(node_->locks, is_in_the_way) &&
           node_->locks.emplace(this, kind).second;
  }
  Bytes map() const override { return bytes_of(node_->bytes); }

 private:
  void record(Node::Change change) {
    node_->unsynced.push_back(std::move(change));
    node_->modified = ++files_.clock_;
  }

  FaultyFiles& files_;
  std::string path_;
  std::shared_ptr<Node> node_;
};

class FaultyFiles::OpenFolder final : public Directory {
 public:
  OpenFolder(FaultyFiles& files, std::string path) : files_(files), path_(std::move(path)) {}

  std::vector<std::string> names() const override {
    const std::lock_guard lock(files_.mutex_);
    std::vector<std::string> found;
    for (const auto& [path, node] : files_.names_) {
      if (parent_path(path) == path_ && path != "/") found.push_back(file_name(path));
    }
    return found;
  }
  std::optional<FileStatus> status(const char* name) const override {
    return files_.status(join_path(path_, name));
  }

 private:
  FaultyFiles& files_;
  std::string path_;
};

void FaultyFiles::NameChange::apply(Names& names) const {
  if (!from.empty()) {
    const auto found = names.find(from);
    if (found == names.end() || found->second != node) return;
    names.erase(found);
  }
  if (!to.empty()) names[to] = node;
}

FaultyFiles::FaultyFiles(uint32_t seed) : random_(seed) {
  synced_names_["/"] = names_["/"] = new_node(true);
}
FaultyFiles::~FaultyFiles() = default;

std::shared_ptr<FaultyFiles::Node> FaultyFiles::new_node(bool is_folder) {
  ++clock_;
  return std::make_shared<Node>(Node{is_folder, static_cast<uint64_t>(clock_), clock_});
}

void FaultyFiles::arm(Fault fault, uint64_t operations) {
  fault_ = fault;
  fault_count_ = count_ + operations;
}

bool FaultyFiles::strikes(Effect effect) {
  if (count_++ < fault_count_) return false;
  if (fault_ == Fault::kKill) fail_at("the process");
  if (fault_ == Fault::kError) return std::exchange(fault_, Fault::kNone) == Fault::kError;
  return fault_ == Fault::kFullDisk && effect == Effect::kGrows;
}

void FaultyFiles::lose_power() {
  for (const NameChange& change : std::exchange(unsynced_names_, {})) {
    if (random_() % 2 == 0) change.apply(synced_names_);
  }
  names_.clear();
  for (const auto& [path, node] : synced_names_) {
    if (path != "/" && !names_.contains(parent_path(path))) continue;
    names_.emplace(path, node);
    for (const Node::Change& change : std::exchange(node->unsynced, {})) {
      const uint32_t kept_of_two = random_() % 3;
      if (change.data.empty() && kept_of_two != 0) node->synced.resize(change.offset);
      for (size_t at = 0; at < change.data.size(); at += kSectorBytes) {
        if (random_() % 2 < kept_of_two) {
          overwrite(node->synced, change.offset + at,
                    std::string_view(change.data).substr(at, kSectorBytes));
        }
      }
    }
    if (node->bytes != node->synced) node->bytes = node->synced;
  }
  synced_names_ = names_;
}

std::map<std::string, std::string> FaultyFiles::contents(const std::string& folder) const {
  std::map<std::string, std::string> found;
  for (const auto& [path, node] : names_) {
    if (!node->is_folder && path.starts_with(folder + "/")) {
      found[path.substr(folder.size() + 1)] = node->bytes;
    }
  }
  return found;
}

void FaultyFiles::put(const std::string& path, std::string bytes) {
  for (std::string folder = parent_path(path); !names_.contains(folder);
       folder = parent_path(folder)) {
    synced_names_[folder] = names_[folder] = new_node(true);
  }
  const std::shared_ptr<Node>& node = synced_names_[path] = names_[path] = new_node(false);
  node->written_bytes = bytes.size();
  node->synced = node->bytes = std::move(bytes);
}

void FaultyFiles::change_name(NameChange change, Effect effect) {
  if (strikes(effect) || (!change.to.empty() && !names_.contains(parent_path(change.to)))) {
    fail_at(change.from + change.to);
  }
  change.apply(names_);
  unsynced_names_.push_back(std::move(change));
}

std::unique_ptr<File> FaultyFiles::open(const std::string& path, Access access) {
  const std::lock_guard lock(mutex_);
  if (access == Access::kCreate) remove(path);
  if (!names_.contains(path)) {
    if (access == Access::kRead || access == Access::kUpdate) {
      fail_resource("{}: is not there; check the path", path);
    }
    change_name({"", path, new_node(false)}, Effect::kGrows);
  }
  return std::make_unique<OpenFile>(*this, path, names_.at(path));
}

std::unique_ptr<Directory> FaultyFiles::open_directory(const std::string& path) {
  return std::make_unique<OpenFolder>(*this, path);
}

std::optional<FileStatus> FaultyFiles::status(const std::string& path) {
  const std::lock_guard lock(mutex_);
  const auto found = names_.find(path);
  return found == names_.end() ? std::nullopt : std::optional(found->second->status());
}

void FaultyFiles::make_directories(const std::string& path) {
  const std::lock_guard lock(mutex_);
  if (names_.contains(path)) return;
  make_directories(parent_path(path));
  change_name({"", path, new_node(true)}, Effect::kGrows);
  sync_directory(parent_path(path));
}

void FaultyFiles::rename(const std::string& from, const std::string& to) {
  const std::lock_guard lock(mutex_);
  require(names_.contains(from));
  change_name({from, to, names_.at(from)}, Effect::kOther);
}

void FaultyFiles::remove(const std::string& path) {
  const std::lock_guard lock(mutex_);
  if (names_.contains(path)) change_name({path, "", names_.at(path)}, Effect::kOther);
}

// Also makes the earlier changes last that these depend on.
void FaultyFiles::sync_directory(const std::string& path) {
  const std::lock_guard lock(mutex_);
  if (strikes(Effect::kOther)) fail_at(path);
  std::set<std::string> needed;
  std::vector<bool> lasts(unsynced_names_.size());
  const auto counts = [&](const std::string& name) {
    return !name.empty() && (parent_path(name) == path || needed.contains(name));
  };
  for (size_t i = lasts.size(); i-- > 0;) {
    lasts[i] = counts(unsynced_names_[i].from) || counts(unsynced_names_[i].to);
    if (lasts[i]) needed.insert({unsynced_names_[i].from, unsynced_names_[i].to});
  }
  size_t index = 0;
  for (NameChange& change : std::exchange(unsynced_names_, {})) {
    lasts[index++] ? change.apply(synced_names_) : unsynced_names_.push_back(std::move(change));
  }
}

}  // namespace kconv
