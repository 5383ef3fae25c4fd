#include "convert/executor/home_links.h"

#include "formats/io/path.h"
#include "formats/store_location.h"
#include "quant/error.h"

namespace kconv {

HomeLinks::HomeLinks(const JobContext& job, const JobState& state) : job_(job) {
  FileSystem& files = job.files;
  for (const Home& home : job.plan.homes) {
    const std::string folder = job.paths.final_path(home.name);
    const std::string link = manifest_path_for(folder);
    // A home within its artifact needs none, unless the manifest is elsewhere and old files are.
    const bool is_needed = !home.path.empty() || (home.name == "." && job.plan.is_in_place);
    if (!is_needed || same_place(link, job.paths.manifest()) ||
        !files.is_writable(nearest_existing(files, parent_path(link)))) {
      continue;
    }
    job.paths.check_path(files, link);
    const std::optional<std::string> target = read_home_link(files, link);
    const bool is_ours = target && same_place(*target, job.paths.manifest());
    if (is_ours && !is_unfinished(files, link)) continue;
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
    Journal other(job_.files, journal_path_for(link), true);
    write_home_link(job_.files, link, job_.paths.manifest());
    other.remove();
  }
}

}  // namespace kconv
