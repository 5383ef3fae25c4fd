#include "tools/kconv/fit_arguments.h"

#include "convert/executor/download_check.h"
#include "convert/executor/model_parts.h"
#include "convert/executor/needed_inputs.h"
#include "convert/executor/only_copy.h"
#include "convert/recipes/recipe_file.h"
#include "formats/io/path.h"
#include "quant/error.h"
#include "tools/kconv/gguf_arguments.h"
#include "tools/kconv/html_report.h"
#include "tools/terminal/units.h"

namespace kconv {
namespace {

void set_target(QuantizeOptions& options, const SizeTarget& target) {
  if (options.target) {
    fail_usage("there is a target already; give one of --target-size and --target-bpw");
  }
  options.target = target;
}

Argument path_argument(std::string name, std::string help, std::string& path) {
  return {std::move(name), "PATH", std::move(help), [&path](const std::string& text) {
            if (text.empty() || text.ends_with('/')) fail_usage("is not a file's name; give one");
            path = system_files().follow_links(text);
          }};
}

// They are the same, or one would have to be a folder that holds the other.
bool collide(const std::string& a, const std::string& b) {
  return stays_inside(relative_path(a, b)) || stays_inside(relative_path(b, a));
}

bool is_part_of_job(const std::string& path, const Plan& plan, const JobOptions& job) {
  std::vector<std::string> used{plan.artifact};
  std::ranges::copy(plan.source.option_files, std::back_inserter(used));
  if (!job.manifest.empty()) used.push_back(job.manifest);
  for (const PlannedFile& file : plan.files) used.push_back(plan.real_path(file.path));
  for (const InputFile* input : plan.source.inputs()) used.push_back(input->path);
  if (plan.source.imatrix != nullptr) used.push_back(plan.source.imatrix->path);
  return std::ranges::any_of(used, [&](const std::string& other) { return collide(path, other); });
}

[[noreturn]] void refuse_own_file(const std::string& path) {
  fail_usage("{}: is one of the job's own files, or is named like one; choose another name", path);
}

// A file that starts with `own_start` may be an earlier one of its `kind`.
void check_side_file(const std::string& path, bool is_forced, std::string_view kind,
                     std::string_view own_start) {
  if (path.empty()) return;
  FileSystem& files = system_files();
  if (path.ends_with(".gguf") || file_name(path).find(kManifestEnding) != std::string::npos) {
    refuse_own_file(path);
  }
  check_creatable(files, path);
  const std::optional<FileStatus> existing = files.status(path);
  if (!existing) {
    refuse_if_only_copy(files, path);
    return;
  }
  if (!existing->is_regular) {
    fail_usage("{}: exists and is not an ordinary file; choose another name", path);
  }
  refuse_if_needed(files, {&path, 1});
  if (existing->size_bytes == 0 || file_starts_with(*files.open(path, Access::kRead), own_start)) {
    return;
  }
  if (!is_forced) {
    fail_usage("{}: already exists, and is not a saved {}; choose another name", path, kind);
  }
  refuse_if_only_copy(files, path);
  refuse_if_part_of_model(system_files(), path);
}

// True if writing `text` there would lose nothing.
bool is_empty_or_holds(const std::string& path, std::string_view text) {
  const uint64_t size_bytes = system_files().status(path).value_or(FileStatus{}).size_bytes;
  return size_bytes == 0 || (size_bytes == text.size() && read_whole(system_files(), path) == text);
}

void write_side_file(const std::string& path, const std::string& text) {
  system_files().make_directories(parent_path(path));
  write_whole(system_files(), path, std::array{bytes_of(text)});
}

}  // namespace

std::vector<Argument> FitArguments::declare(QuantizeOptions& options) {
  return {
      {"--target-size", "SIZE", "Choose each tensor's type to make the best model within this size",
       [&](const std::string& text) { set_target(options, {.size_bytes = parse_size(text)}); }},
      {"--target-bpw", "BITS", "The same, in bits per weight, counting every byte of the files",
       [&](const std::string& text) {
         const double bits = parse_real(text);
         if (bits > 64) {
           fail_usage("{} is more than any type has; give bits per weight, as in 2.5", text);
         }
         set_target(options, {.bits_per_weight = bits});
       }},
      offering(type_choices(),
               {"--experts", "TYPE",
                "The type of the routed experts, or native; without --type or a target, the rest "
                "is Q8_0, or below 4 bits Q6_K",
                [&](const std::string& text) {
                  options.types.experts = {
                      find_mix(text) == &mix_named("native") ? nullptr : &type_named(text), false};
                }}),
      path_argument("--save-recipe",
                    "Write the types as rules for --tensor-type-file, even with --dry-run",
                    recipe_path_),
      path_argument("--report",
                    "Write a web page of bits, errors and predicted loss, even with --dry-run",
                    report_path_)};
}

void FitArguments::settle(QuantizeOptions& options, bool has_type, bool consumes) const {
  if (options.target) {
    const std::string_view flag = options.target->flag();
    if (has_type || options.types.is_pure) {
      fail_usage("{}: chooses the types; leave out {}, and fix any with --tensor-type or --experts",
                 flag, has_type ? "the type" : "--pure");
    }
    // A run that resumes would have to sample the shards that are gone.
    if (consumes) {
      fail_usage(
          "{}: cannot be used with --consume-source; run it with --dry-run --save-recipe FILE "
          "instead of that, and then give the file to --tensor-type-file",
          flag);
    }
  }
  if (options.types.experts && options.types.is_pure && !has_type) {
    fail_usage("--pure: has no type for what --experts leaves; add --type, or leave it out");
  }
  if (options.types.experts) options.types.experts->decides_rest = !has_type && !options.target;
  options.makes_forecast = !report_path_.empty() && !consumes;
  if (!report_path_.empty() && !recipe_path_.empty() && collide(report_path_, recipe_path_)) {
    fail_usage("{}: is named for both the recipe and the report; give each its own", report_path_);
  }
}

void FitArguments::check_paths(const JobOptions& job) const {
  check_side_file(recipe_path_, job.force, "recipe", "^");
  check_side_file(report_path_, job.force, "report", kReportStart);
}

void FitArguments::check_against(const Plan& plan, const JobOptions& job) const {
  for (const std::string& path : {recipe_path_, report_path_}) {
    if (!path.empty() && is_part_of_job(path, plan, job)) refuse_own_file(path);
  }
  if (!recipe_path_.empty() && !job.force && !is_empty_or_holds(recipe_path_, recipe_text(plan))) {
    fail_usage("{}: already holds another recipe; remove it, or choose another name", recipe_path_);
  }
}

void FitArguments::check_source(const Plan& plan, const JobOptions& job) const {
  // A run that writes checks its source before its report.
  if (recipe_path_.empty() && (report_path_.empty() || !job.is_dry_run)) return;
  DownloadCheck downloads(system_files(), plan.source, job.supervision);
  downloads.demand_all();
  downloads.finish_all(resolve_threads(job.threads));
}

void FitArguments::write_recipe(const Plan& plan) const {
  if (!recipe_path_.empty()) write_side_file(recipe_path_, recipe_text(plan));
}

void FitArguments::write_report(const Plan& plan, const JobReport& report) const {
  if (!report_path_.empty()) write_side_file(report_path_, html_report(plan, report));
}

}  // namespace kconv
