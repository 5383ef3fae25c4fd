#include "convert/executor/output_lock.h"

#include <algorithm>
#include <climits>
#include <utility>

#include "formats/io/path.h"
#include "formats/store_location.h"
#include "quant/error.h"

namespace kconv {

OutputLock::OutputLock(FileSystem& files, const Plan& plan, Lock kind)
    : files_(files), kind_(kind) {
  // Splits have the same names whether or not they were asked for with ".gguf".
  std::vector<std::string> places{plan.is_folder ? files.follow_links(plan.artifact)
                                                 : SplitName::of(plan.artifact, 1, 1).whole()};
  // A store in that folder has a spine of this name too.
  if (file_name(plan.artifact) == kSpineName) {
    places.push_back(files.follow_links(parent_path(absolute_path(plan.artifact))));
  }
  for (const Home& home : plan.homes) {
    const std::string folder = files.follow_links(plan.real_path(home.name));
    const auto is_same = [&](const std::string& place) { return same_place(place, folder); };
    if (std::ranges::none_of(places, is_same)) places.push_back(folder);
  }
  take(places.front());
  for (const std::string& folder : std::span(places).subspan(1)) {
    if (files.status(parent_path(folder))) {
      take(folder);
    } else {
      postponed_.push_back(folder);
    }
  }
}

OutputLock::OutputLock(FileSystem& files, const std::string& path)
    : files_(files), kind_(Lock::kExclusive) {
  take(SplitName::parse(path).value_or(SplitName::of(path, 1, 1)).whole());
}

void OutputLock::take_the_rest() {
  for (const std::string& folder : std::exchange(postponed_, {})) {
    take(folder);
    if (kind_ == Lock::kExclusive && holds_experts(files_, folder)) {
      fail_resource("{}: was filled by another kconv while this one began; choose another folder",
                    folder);
    }
  }
}

void OutputLock::take(const std::string& place) {
  // The folder around a mount point is often not writable.
  for (const std::string& name : {temporary_beside(place), join_path(place, kTemporaryPrefix)}) {
    if (!files_.is_writable(nearest_existing(files_, parent_path(name)))) continue;
    files_.make_directories(parent_path(name));
    const std::string lock = name + ".lock";
    const std::string shorter = temporary_beside(
        join_path(parent_path(name), hash_of(bytes_of(file_name(name))).hex() + ".lock"));
    locks_.emplace_back(files_, file_name(lock).size() > NAME_MAX ? shorter : lock, kind_);
    return;
  }
}

}  // namespace kconv
