#include "convert/executor/home_links.h"

#include "formats/io/path.h"
#include "formats/store_location.h"
#include "quant/error.h"

namespace kconv {

namespace {

// A home within its artifact is found through that. Old files under a manifest in an unusual place
// need a link as well, or nothing would show that they are being replaced.
std::vector<std::string> folders_to_link(const JobContext& job) {
  std::vector<std::string> folders;
  for (const Home& home : job.plan.homes) {
    const std::string folder = job.paths.final_path(home.name);
    if (!home.path.empty() || job.files.follow_links(folder) != named_path(folder)) {
      folders.push_back(folder);
    }
  }
  if (job.plan.is_in_place && !job.plan.homes.empty()) folders.push_back(job.plan.artifact);
  return folders;
}

}  // namespace

HomeLinks::HomeLinks(const JobContext& job, const JobState& state) : job_(job) {
  FileSystem& files = job.files;
  for (const std::string& folder : folders_to_link(job)) {
    const std::string link = own_manifest_path(files, folder);
    if (same_place(link, job.paths.manifest()) ||
        !files.is_writable(nearest_existing(files, parent_path(link)))) {
      continue;
    }
    job.paths.check_path(files, link);
    const std::optional<std::string> target = read_home_link(files, link);
    const bool is_ours = target && same_place(*target, job.paths.manifest());
    if (is_ours && !is_unfinished(files, link)) {
      if (job.options.consumption != nullptr && !is_link_of_consumer(files, link)) {
        wanted_.push_back(link);
      }
      continue;
    }
    if (!target && files.status(link) && !starts_as_manifest(*files.open(link, Access::kRead))) {
      fail_usage("{}: exists and is not a manifest; move it away, or choose another folder", link);
    }
    const bool has_owner =
        files.status(target.value_or(link)) || is_unfinished(files, target.value_or(link));
    if (has_owner && !state.may_replace && holds_experts(files, folder)) {
      fail_usage(
          "{}: holds the experts of {}; add --force to replace them, or choose another folder",
          folder, target.value_or(link));
    }
    wanted_.push_back(link);
  }
}

void HomeLinks::write() const {
  for (const std::string& link : wanted_) {
    job_.files.make_directories(parent_path(link));
    // Fails if another job is at work there, and otherwise ends what one left unfinished.
    Journal other(job_.files, journal_path_for(link), Lock::kExclusive);
    write_home_link(job_.files, link, job_.paths.manifest(), job_.options.consumption != nullptr);
    other.remove();
  }
}

}  // namespace kconv
