#include "tools/kconv/job_report.h"

#include <fmt/core.h>

#include "formats/io/path.h"
#include "tools/kconv/listing.h"
#include "tools/terminal/output.h"
#include "tools/terminal/units.h"

namespace kconv {
namespace {

// The selected part of a plan.
struct Contents {
  Contents(const Plan& plan, bool with_tensors) {
    for (const PlannedFile& file : plan.files) {
      if (!file.is_selected) continue;
      files.push_back({join_path(plan.root(), file.path), file.size_bytes});
      for (const Section& section : plan.sections_of(file)) {
        if (!with_tensors || !section.is_tensor) continue;
        tensors.push_back({section.name, section.type(), section.shape(), section.size_bytes()});
      }
    }
  }

  std::vector<FileSummary> files;
  std::vector<TensorSummary> tensors;
};

std::vector<std::string> notes_for(const Plan& plan, const JobReport& report) {
  std::vector<std::string> notes = plan.notes;
  if (report.inexact_scales != 0) {
    notes.push_back(
        fmt::format("{} could not be held exactly in Q4_0's F16, and took the nearest value",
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
  return notes;
}

std::string format_files(const std::vector<FileSummary>& files) {
  constexpr size_t kMostListed = 30;
  std::vector<std::vector<std::string>> rows{{"file", "bytes"}};
  for (const FileSummary& file : std::span(files).first(std::min(files.size(), kMostListed))) {
    rows.push_back({file.path, format_count(file.size_bytes)});
  }
  if (files.size() > kMostListed) {
    rows.push_back({fmt::format("and {} more", format_count(files.size() - kMostListed))});
  }
  return format_table("<>", rows);
}

void print_text(const Plan& plan, const JobReport& report, const ReportStyle& style,
                const Contents& contents) {
  const std::string whole = fmt::format("{} in {}", format_size(report.total_bytes),
                                        format_plural(contents.files.size(), "file"));
  const std::string artifact = printable(plan.artifact);
  const std::string resumed =
      report.resumed_bytes == 0
          ? ""
          : fmt::format("; {} was already done", format_size(report.resumed_bytes));
  if (style.lists_tensors) print_result(format_tensors(contents.tensors) + '\n');
  if (report.was_finished && !style.is_dry_run) {
    print_result(fmt::format("{} is already finished: {}\n", artifact, whole));
    return;
  }
  std::string text = format_types(plan.totals) + '\n';
  if (style.is_dry_run) text += format_files(contents.files) + '\n';
  for (const DroppedTensors& dropped : plan.dropped) {
    text += fmt::format("left out {}: {}\n", format_plural(dropped.count, "tensor"), dropped.rule);
  }
  if (style.is_dry_run) {
    text += fmt::format(
        "would write {}: {} ({} bytes){}\nneeds {} of disk, with {} free, and at least {}MiB of "
        "memory\n",
        artifact, whole, format_count(report.total_bytes), resumed,
        format_size(report.needed_bytes), format_size(report.free_bytes),
        report.minimum_memory_bytes / kMiB);
  } else {
    text += fmt::format("wrote {}: {}, in {}{}\n", artifact, whole, format_duration(style.seconds),
                        resumed);
    if (!plan.is_folder && contents.files.size() > 1) {
      text += fmt::format("llama.cpp opens it as {}\n", printable(contents.files.front().path));
    }
  }
  print_result(text);
}

void print_json(const Plan& plan, const JobReport& report, const ReportStyle& style,
                const Contents& contents) {
  JsonWriter document = begin_document(plan.stage);
  document.member("artifact", plan.artifact).member("manifest", report.manifest);
  document.member("dry_run", style.is_dry_run).member("already_finished", report.was_finished);
  document.member("total_bytes", report.total_bytes).member("resumed_bytes", report.resumed_bytes);
  document.member("needed_bytes", report.needed_bytes).member("free_bytes", report.free_bytes);
  document.member("fits", report.needed_bytes <= report.free_bytes);
  document.member("minimum_memory_bytes", report.minimum_memory_bytes);
  document.member("inexact_scales", report.inexact_scales).member("seconds", style.seconds);
  add_types(document, plan.totals);
  add_files(document, contents.files);
  if (style.lists_tensors) add_tensors(document, contents.tensors);
  document.key("dropped").begin_array();
  for (const DroppedTensors& dropped : plan.dropped) {
    document.begin_object().member("rule", dropped.rule).member("tensors", dropped.count).end();
  }
  print_document(document.end().member("notes", notes_for(plan, report)));
}

}  // namespace

void print_job_report(const Plan& plan, const JobReport& report, const ReportStyle& style) {
  (style.is_json ? print_json : print_text)(plan, report, style,
                                            Contents(plan, style.lists_tensors));
  print_notes(notes_for(plan, report));
}

}  // namespace kconv
