#include "tools/kconv/job_report.h"

#include <fmt/format.h>

#include <algorithm>

#include "formats/gguf.h"
#include "tools/kconv/listing.h"
#include "tools/kconv/quality_report.h"
#include "tools/terminal/output.h"
#include "tools/terminal/units.h"

namespace kconv {
namespace {

// The selected part of some plans.
struct Contents {
  Contents(std::span<const Plan> plans, bool with_tensors) {
    for (const Plan& plan : plans) {
      totals.add(plan.totals);
      for (const PlannedFile& file : plan.files) {
        if (!file.is_selected) continue;
        files.push_back({plan.real_path(file.path), file.length_bytes(), file.hole_bytes});
        for (const Section& section : plan.sections_of(file)) {
          if (!with_tensors || !section.is_tensor) continue;
          tensors.push_back({section.name, section.type(), section.shape(), section.size_bytes()});
        }
      }
    }
  }

  TypeTotals totals;
  std::vector<FileSummary> files;
  std::vector<TensorSummary> tensors;
};

JobReport combine(std::span<const JobReport> reports) {
  JobReport all = reports.back();
  for (const JobReport& report : reports.first(reports.size() - 1)) {
    all.total_bytes += report.total_bytes;
    all.resumed_bytes += report.resumed_bytes;
    all.reused_bytes += report.reused_bytes;
    for (const std::string& warning : report.warnings) {
      if (std::ranges::count(all.warnings, warning) == 0) all.warnings.push_back(warning);
    }
    all.inexact_scales += report.inexact_scales;
    all.minimum_memory_bytes = std::max(all.minimum_memory_bytes, report.minimum_memory_bytes);
    all.was_finished = all.was_finished && report.was_finished;
    all.removed_files.insert(all.removed_files.end(), report.removed_files.begin(),
                             report.removed_files.end());
  }
  return all;
}

void add_notes(std::span<const Plan> plans, const JobReport& report,
               std::vector<std::string>& notes) {
  for (const Plan& plan : plans) notes.insert(notes.end(), plan.notes.begin(), plan.notes.end());
  if (report.inexact_scales != 0) {
    notes.push_back(
        fmt::format("{} could not be held exactly in a block's F16, and took the nearest value",
                    format_plural(report.inexact_scales, "scale")));
  }
  if (!report.removed_files.empty()) {
    notes.push_back(fmt::format("this removes {} of the old artifact, from {} on",
                                format_plural(report.removed_files.size(), "file"),
                                report.removed_files.front()));
  }
  if (report.needed_bytes > report.free_bytes) {
    notes.emplace_back("the output does not fit in the free space");
  }
}

std::string format_files(const std::vector<FileSummary>& files) {
  constexpr size_t kMostListed = 30;
  std::vector<std::vector<std::string>> rows{{"file", "bytes"}};
  for (const FileSummary& file : std::span(files).first(std::min(files.size(), kMostListed))) {
    rows.push_back({file.path, format_count(file.size_bytes - file.hole_bytes)});
    if (file.hole_bytes != 0) rows.push_back({"  with its hole", format_count(file.size_bytes)});
  }
  if (files.size() > kMostListed) {
    rows.push_back({fmt::format("and {} more", format_count(files.size() - kMostListed))});
  }
  return format_table("<>", rows);
}

std::string format_outcome(const Plan& plan, const JobReport& report, const ReportStyle& style) {
  std::string artifact = printable(plan.artifact);
  if (style.part && !report.was_finished) {
    artifact = fmt::format("part {} of {} of {}", style.part->number, style.part->count, artifact);
  }
  const std::string whole = fmt::format("{} in {}", format_size(report.total_bytes),
                                        format_plural(report.file_count, "file"));
  std::string resumed = report.resumed_bytes == 0 ? ""
                                                  : fmt::format("; {} was already done",
                                                                format_size(report.resumed_bytes));
  if (plan.reuse && !style.is_dry_run) {
    resumed += fmt::format("; {} was reused", format_size(report.reused_bytes));
  }
  if (!report.deleted_shards.empty()) {
    resumed += "; deleted " + format_plural(report.deleted_shards.size(), "source shard");
  }
  if (style.is_dry_run) {
    return fmt::format("would write {}: {} ({} bytes){}\n", artifact, whole,
                       format_count(report.total_bytes), resumed);
  }
  if (report.was_finished) return fmt::format("{} is already finished: {}\n", artifact, whole);
  return fmt::format("wrote {}: {}, in {}{}\n", artifact, whole, format_duration(report.seconds),
                     resumed);
}

std::string format_report(std::span<const Plan> plans, std::span<const JobReport> reports,
                          const ReportStyle& style) {
  const Contents contents(plans, style.lists_tensors);
  const JobReport all = combine(reports);
  const bool has_quality = plans.back().measures_error;
  std::string text;
  if (style.lists_tensors) {
    text =
        has_quality ? format_tensor_quality(plans.back(), all) : format_tensors(contents.tensors);
    text += '\n';
  }
  if (!style.part && (style.is_dry_run || !all.was_finished)) {
    if (contents.totals.all().tensors != 0) text += format_types(contents.totals) + '\n';
    if (style.is_dry_run) text += format_files(contents.files) + '\n';
    if (has_quality) text += format_quality(plans.back(), all);
    for (const DroppedTensors& dropped : plans.back().dropped) {
      text +=
          fmt::format("left out {}: {}\n", format_plural(dropped.count, "tensor"), dropped.rule);
    }
  }
  for (size_t i = 0; i < plans.size(); ++i) text += format_outcome(plans[i], reports[i], style);
  if (style.is_dry_run) {
    text += fmt::format("needs {} of disk, with {} free, and at least {}MiB of memory\n",
                        format_size(all.needed_bytes), format_size(all.free_bytes),
                        all.minimum_memory_bytes / kMiB);
  } else if (!all.was_finished && style.part) {
    text += "once every part has ended, run the same command without --part\n";
  } else if (!all.was_finished && SplitName::parse(plans.back().files.front().path)) {
    text += fmt::format("llama.cpp opens it as {}\n", printable(contents.files.front().path));
  }
  return text;
}

void add_report(JsonWriter& document, std::span<const Plan> plans,
                std::span<const JobReport> reports, const ReportStyle& style) {
  const Contents contents(plans, style.lists_tensors);
  const JobReport all = combine(reports);
  document.member("artifact", plans.back().artifact).member("manifest", all.manifest);
  document.member("dry_run", style.is_dry_run).member("already_finished", all.was_finished);
  document.member("total_bytes", all.total_bytes).member("resumed_bytes", all.resumed_bytes);
  document.member("reused_bytes", all.reused_bytes).member("deleted_shards", all.deleted_shards);
  if (style.part) {
    document.member("part", uint64_t{style.part->number})
        .member("parts", uint64_t{style.part->count});
  }
  document.member("needed_bytes", all.needed_bytes).member("free_bytes", all.free_bytes);
  document.member("fits", all.needed_bytes <= all.free_bytes);
  document.member("minimum_memory_bytes", all.minimum_memory_bytes);
  document.member("inexact_scales", all.inexact_scales).member("seconds", style.seconds);
  document.key("artifacts").begin_array();
  for (size_t i = 0; i < plans.size(); ++i) {
    document.begin_object()
        .member("artifact", plans[i].artifact)
        .member("manifest", reports[i].manifest);
    document.member("total_bytes", reports[i].total_bytes).end();
  }
  add_types(document.end(), contents.totals);
  add_files(document, contents.files);
  if (plans.back().measures_error) {
    add_quality(document, plans.back(), all);
  } else if (style.lists_tensors) {
    add_tensors(document, contents.tensors);
  }
  std::vector<std::string> warnings = plans.back().warnings;
  warnings.insert(warnings.end(), all.warnings.begin(), all.warnings.end());
  document.member("warnings", warnings);
  document.key("dropped").begin_array();
  for (const DroppedTensors& dropped : plans.back().dropped) {
    document.begin_object().member("rule", dropped.rule).member("tensors", dropped.count).end();
  }
  document.end();
}

}  // namespace

void print_job_report(std::span<const Plan> plans, std::span<const JobReport> reports,
                      const ReportStyle& style, const Postscript& postscript) {
  std::vector<std::string> notes = postscript.notes;
  if (!plans.empty()) add_notes(plans, combine(reports), notes);
  if (style.part && !plans.empty() && reports.back().file_count == 0) {
    notes.emplace_back(
        "there are more parts than files, so this one has none; ask for smaller splits or shards");
  }
  if (style.is_json) {
    JsonWriter document = begin_document(style.command);
    if (!plans.empty()) add_report(document, plans, reports, style);
    for (const auto& add_members : postscript.members) add_members(document);
    print_document(document.member("notes", notes));
  } else {
    print_result((plans.empty() ? "" : format_report(plans, reports, style)) + postscript.text);
  }
  print_notes(notes);
}

}  // namespace kconv
