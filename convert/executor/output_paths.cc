#include "convert/executor/output_paths.h"

#include <algorithm>

#include "formats/io/path.h"
#include "formats/journal.h"
#include "quant/error.h"

namespace kconv {

OutputPaths::OutputPaths(FileSystem& files, const Plan& plan, const std::string& manifest)
    : plan_(plan),
      root_(plan.root()),
      manifest_(manifest.empty() ? manifest_path_for(plan.artifact) : manifest) {
  // Temporaries belong to one journal, and a job with another manifest must not touch them.
  if (const std::string place = relative_path(manifest_, root_);
      place != relative_path(manifest_path_for(plan.artifact), root_)) {
    temporary_suffix_ = "." + hash_of(bytes_of(place)).hex().substr(0, 8);
  }
  for (const InputFile* input : plan.source.inputs()) {
    inputs_.push_back({input->path, input->status});
  }
  for (const std::string& path : plan.source.option_files) {
    if (const std::optional<FileStatus> status = files.status(path)) {
      inputs_.push_back({path, *status});
    }
  }
  add_folder(files, ".");
  if (const std::string name(kTemplateFolder);
      plan.is_folder && is_folder(files, final_path(name))) {
    add_folder(files, name);
  }
  for (const Home& home : plan.homes) add_folder(files, home.name);
  for (const PlannedFile& file : plan.files) add_folder(files, parent_path(file.path));
}

void OutputPaths::add_folder(FileSystem& files, const std::string& name) {
  if (temporary_prefixes_.contains(name)) return;
  const std::string folder = named_path(final_path(name));
  const std::string around = nearest_existing(files, parent_path(folder));
  const std::optional<FileStatus> inner = files.status(folder);
  const FileStatus outer = files.status(around).value_or(FileStatus{});
  const bool is_home = std::ranges::count(plan_.homes, name, &Home::name) != 0;
  const bool stays_outside =
      (is_home || name != ".") && files.is_writable(around) &&
      (!inner || (inner->mount == outer.mount && inner->device == outer.device));
  temporary_prefixes_[name] = stays_outside ? temporary_beside(folder) + '%'
                                            : join_path(final_path(name), kTemporaryPrefix);

  if (!inner || !inner->is_directory || !plan_.is_confusable) return;
  for (const std::string& entry : files.open_directory(folder)->names()) {
    if (std::string path = join_path(name, entry);
        plan_.is_confusable(path) && !is_folder(files, final_path(path))) {
      confusables_.push_back(std::move(path));
    }
  }
}

std::string OutputPaths::journal() const { return journal_path_for(manifest_); }

std::string OutputPaths::final_path(std::string_view name) const {
  return path_within(root_, plan_.homes, name);
}

std::string OutputPaths::temporary_path(std::string_view name) const {
  const auto prefix = temporary_prefixes_.find(parent_path(name));
  // Only a file of an earlier plan can be in a folder that this one lacks.
  const std::string start = prefix != temporary_prefixes_.end()
                                ? prefix->second
                                : temporary_beside(final_path(parent_path(name))) + '%';
  return start + file_name(name) + temporary_suffix_;
}

const OutputPaths::Input* OutputPaths::input_at(const FileStatus& status) const {
  for (const Input& input : inputs_) {
    if (input.status.same_file(status)) return &input;
  }
  return nullptr;
}

bool OutputPaths::is_input(const FileStatus& status) const { return input_at(status) != nullptr; }

void OutputPaths::check_path(FileSystem& files, const std::string& path) const {
  const std::optional<FileStatus> status = files.status(path);
  if (!status) return;
  if (const Input* input = input_at(*status)) {
    fail_usage("{}: is the same file as the input {}; choose another output", path, input->path);
  }
  if (!status->is_regular) {
    fail_usage("{}: exists and is not an ordinary file; choose another output", path);
  }
}

void OutputPaths::check_manifest(FileSystem& files) const {
  const std::string name = relative_path(manifest_, root_);
  const bool is_taken = std::ranges::any_of(plan_.files, [&](const PlannedFile& file) {
    return file.path == name || file.path == journal_path_for(name) ||
           parent_path(file.path) == name;
  });
  if (is_taken || manifest_.ends_with('/') || name == "." || file_name(name) == "..") {
    fail_usage(
        "{}: is a folder or one of the files to be written; name another file with --manifest",
        manifest_);
  }
  for (const Home& home : plan_.homes) {
    if (!same_place(parent_path(manifest_), final_path(home.name))) continue;
    fail_usage("{}: is in a folder that may hold only experts; name another file with --manifest",
               manifest_);
  }
  // Only the usual name marks a file as ours to replace.
  if (!temporary_suffix_.empty() &&
      files.status(manifest_).value_or(FileStatus{}).size_bytes != 0 &&
      !starts_as_manifest(*files.open(manifest_, Access::kRead))) {
    fail_usage("{}: exists and is not a manifest; name another file with --manifest", manifest_);
  }
}

void OutputPaths::check_safe(FileSystem& files) const {
  std::vector<std::string> folders{parent_path(manifest_)};
  for (const auto& [folder, prefix] : temporary_prefixes_) {
    folders.push_back(final_path(folder));
  }
  for (const std::string& folder : folders) {
    const std::string existing = nearest_existing(files, folder);
    if (files.status(existing).value_or(FileStatus{}).is_directory) continue;
    check_path(files, existing);
    fail_usage("{}: exists and is not a folder; choose another output", existing);
  }
  for (const std::string& path : {manifest_, journal()}) {
    check_path(files, path);
    check_path(files, temporary_beside(path));
  }
  for (const PlannedFile& file : plan_.files) {
    check_path(files, final_path(file.path));
    check_path(files, temporary_path(file.path));
  }
  for (const std::string& name : confusables_) check_path(files, final_path(name));
  check_manifest(files);
}

}  // namespace kconv
