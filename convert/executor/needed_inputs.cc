#include "convert/executor/needed_inputs.h"

#include <algorithm>
#include <map>
#include <set>

#include "convert/reuse.h"
#include "formats/io/path.h"
#include "formats/journal.h"
#include "formats/remains.h"
#include "quant/error.h"

namespace kconv {
namespace {

constexpr std::string_view kNeededFormat = "kconv-needed";
constexpr uint64_t kNeededVersion = 1;
constexpr std::string_view kNeededEnding = ".needed";

using NamesByFolder = std::map<std::string, std::set<std::string>>;

NamesByFolder by_folder(std::span<const std::string> paths) {
  NamesByFolder names;
  for (const std::string& path : paths) names[parent_path(path)].insert(file_name(path));
  return names;
}

NamesByFolder needed_by(const JobContext& job) {
  const PlanSource& source = job.plan.source;
  std::vector<std::string> paths;
  for (const InputFile* input : source.inputs()) {
    paths.push_back(input == source.imatrix ? job.files.follow_links(input->path) : input->path);
  }
  for (const std::string& path : source.option_files) {
    const bool is_reused = job.plan.reuse && std::ranges::count(job.plan.reuse->paths(), path) != 0;
    if (!is_reused && job.files.status(path).value_or(FileStatus{}).is_regular) {
      paths.push_back(job.files.follow_links(path));
    }
  }
  return by_folder(paths);
}

std::string mark_in(const std::string& folder, const std::string& manifest) {
  const Hash hash = hash_of(bytes_of(relative_path(manifest, folder)));
  return join_path(folder,
                   fmt::format("{}{}{}", kTemporaryPrefix, hash.hex().substr(0, 8), kNeededEnding));
}

void unless_it_fails(const std::function<void()>& action) {
  try {
    action();
  } catch (const Error& error) {
    if (error.kind() == ErrorKind::kUsage) throw;
  }
}

void refuse_if_marked(FileSystem& files, const std::string& mark,
                      const std::set<std::string>& names, std::string_view remedy) {
  const std::unique_ptr<File> file = files.open(mark, Access::kRead);
  RecordReader log(*file, mark);
  if (!log.expect_format(kNeededFormat, kNeededVersion) || !log.next()) return;
  const std::string remains = log.text(2);
  const std::optional<ConsumerRecord> consumer = read_consumer(files, remains);
  if (!consumer || !is_unfinished(files, log.text(1))) return;
  while (log.next()) {
    const std::string path = join_path(parent_path(mark), log.text(1));
    if (!names.contains(log.text(1)) || !files.status(path)) continue;
    fail_usage(
        "{}: is needed to finish {}, whose source --consume-source has partly deleted; finish that "
        "first, {}, or to give that job up delete {}",
        path, consumer->artifact, remedy, remains);
  }
}

}  // namespace

void mark_needed_inputs(const JobContext& job) {
  const std::string remains =
      remains_folder_for(job.files, job.plan.artifact, job.options.manifest);
  for (const auto& folder : needed_by(job)) {
    unless_it_fails([&] {
      write_log(job.files, mark_in(folder.first, job.paths.manifest()), [&](RecordWriter& log) {
        log.add(kNeededFormat, kNeededVersion);
        log.add("job", absolute_path(job.paths.manifest()), absolute_path(remains));
        for (const std::string& name : folder.second) log.add("file", name);
      });
    });
  }
}

void unmark_needed_inputs(const JobContext& job) {
  for (const auto& folder : needed_by(job)) {
    unless_it_fails([&] {
      const std::string mark = mark_in(folder.first, job.paths.manifest());
      job.files.remove(temporary_beside(mark));
      job.files.remove(mark);
      job.files.sync_directory(folder.first);
    });
  }
}

bool is_needed_by(FileSystem& files, const std::string& manifest, const std::string& path) {
  const std::string target = files.follow_links(path);
  const std::string mark = mark_in(parent_path(target), manifest);
  if (!files.status(mark)) return false;
  const std::unique_ptr<File> file = files.open(mark, Access::kRead);
  RecordReader log(*file, mark);
  if (!log.expect_format(kNeededFormat, kNeededVersion)) return false;
  while (log.next()) {
    if (log.tag() == "file" && log.text(1) == file_name(target)) return true;
  }
  return false;
}

void refuse_if_needed(FileSystem& files, std::span<const std::string> paths,
                      std::string_view remedy) {
  for (const auto& folder : by_folder(paths)) {
    std::vector<std::string> entries;
    unless_it_fails([&] { entries = files.open_directory(folder.first)->names(); });
    for (const std::string& entry : entries) {
      if (!entry.starts_with(kTemporaryPrefix) || !entry.ends_with(kNeededEnding)) continue;
      unless_it_fails(
          [&] { refuse_if_marked(files, join_path(folder.first, entry), folder.second, remedy); });
    }
  }
}

}  // namespace kconv
