#include "convert/executor/output_lock.h"

#include <algorithm>

#include "formats/io/path.h"

namespace kconv {

OutputLock::OutputLock(FileSystem& files, const Plan& plan, Lock kind) {
  // Splits have the same names whether or not they were asked for with ".gguf".
  std::vector<std::string> places{plan.is_folder ? files.follow_links(plan.artifact)
                                                 : SplitName::of(plan.artifact, 1, 1).whole()};
  for (const Home& home : plan.homes) {
    const std::string folder = files.follow_links(plan.real_path(home.name));
    const auto is_same = [&](const std::string& place) { return same_place(place, folder); };
    if (std::ranges::none_of(places, is_same)) places.push_back(folder);
  }
  for (const std::string& place : places) {
    // The folder around a mount point is often not writable.
    for (const std::string& name : {temporary_beside(place), join_path(place, kTemporaryPrefix)}) {
      if (!files.is_writable(nearest_existing(files, parent_path(name)))) continue;
      files.make_directories(parent_path(name));
      locks_.emplace_back(files, name + ".lock", kind);
      break;
    }
  }
}

}  // namespace kconv
