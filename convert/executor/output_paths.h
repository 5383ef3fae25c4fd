#pragma once

#include <map>
#include <string>

#include "convert/plan.h"

namespace kconv {

// Where a job's files go. Names are relative to the plan's root.
class OutputPaths {
 public:
  // `manifest` is empty for the usual place. `plan` must outlive this.
  OutputPaths(FileSystem& files, const Plan& plan, const std::string& manifest);

  const std::string& manifest() const { return manifest_; }
  std::string journal() const;
  std::string final_path(std::string_view name) const;
  // Outside any home, so that it holds only experts, unless renaming from there cannot work.
  std::string temporary_path(std::string_view name) const;

  // The existing files that a loader could take for part of the artifact.
  const std::vector<std::string>& confusables() const { return confusables_; }

  bool is_input(const FileStatus& status) const;
  // Refuses the job if anything that it may write is an input, or is not an ordinary file.
  void check_safe(FileSystem& files) const;
  void check_path(FileSystem& files, const std::string& path) const;

 private:
  struct Input {
    std::string path;
    FileStatus status;
  };

  void add_folder(FileSystem& files, const std::string& name);
  void check_manifest(FileSystem& files) const;
  const Input* input_at(const FileStatus& status) const;

  const Plan& plan_;
  std::vector<Input> inputs_;
  std::string root_;
  std::string manifest_;
  std::string temporary_suffix_;
  std::vector<std::string> confusables_;
  std::map<std::string, std::string> temporary_prefixes_;  // by folder within the root
};

}  // namespace kconv
