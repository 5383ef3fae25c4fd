#include "convert/executor/only_copy.h"

#include "formats/io/path.h"
#include "formats/remains.h"
#include "formats/store_location.h"
#include "quant/error.h"

namespace kconv {
namespace {

// Where the remains would be of every other artifact that can have some of this plan's files.
std::vector<std::string> neighbours_of(FileSystem& files, const Plan& plan) {
  std::vector<std::string> artifacts{parent_path(plan.artifact)};
  if (!plan.is_folder) {
    const SplitName split = SplitName::of(plan.artifact, 1, 1);
    artifacts.insert(artifacts.end(), {split.prefix, split.whole()});
  }
  for (const Home& home : plan.homes) {
    const std::string folder = files.follow_links(plan.real_path(home.name));
    artifacts.push_back(parent_path(folder));
    const std::optional<std::string> owner =
        read_home_link(files, own_manifest_path(files, folder));
    if (owner && files.status(*owner) && starts_as_manifest(*files.open(*owner, Access::kRead))) {
      artifacts.push_back(artifact_of(files, *owner, ManifestReader(files, *owner).head()));
    } else if (owner && owner->ends_with(kManifestEnding)) {
      artifacts.push_back(owner->substr(0, owner->size() - kManifestEnding.size()));
    }
  }
  for (std::string& artifact : artifacts) artifact = remains_folder_for(files, artifact, "");
  return artifacts;
}

}  // namespace

bool guard_only_copy(FileSystem& files, const Plan& plan, const JobOptions& options,
                     const Hash& identity) {
  const auto refuse = [&](const std::string& folder, std::string_view remedy) {
    fail_usage(
        "{}: is the only copy, since --consume-source has deleted its source; {}, or to give it up "
        "delete it and {}",
        plan.artifact, remedy, folder);
  };
  const bool overrides = options.force || plan.is_in_place;
  const std::string folder = remains_folder_for(files, plan.artifact, options.manifest);
  const std::optional<ConsumerRecord> consumer = read_consumer(files, folder);
  if (consumer && consumer->plan != identity) {
    // A spine records where its experts are, so a store's plan changes with its place.
    const bool has_moved = plan.experts && consumer->artifact != absolute_path(plan.artifact);
    refuse(folder,
           has_moved ? fmt::format("move it back to {} and repeat that command", consumer->artifact)
                     : "repeat that command, choose another output");
  }
  if (consumer && (overrides || options.part)) {
    refuse(folder, "resume it without --force, --replace-in or --part");
  }
  for (const std::string& other :
       overrides ? neighbours_of(files, plan) : std::vector<std::string>()) {
    if (read_consumer(files, other)) refuse(other, "choose another output");
  }
  return consumer.has_value();
}

}  // namespace kconv
