#include "tools/kconv/quality_report.h"

#include <algorithm>
#include <map>

#include "convert/recipes/calibration.h"
#include "tools/terminal/output.h"
#include "tools/terminal/units.h"

namespace kconv {
namespace {

using Table = std::vector<std::vector<std::string>>;

// Relative RMS. Both are empty where nothing was measured.
struct Errors {
  std::optional<double> plain;
  std::optional<double> weighted;
};

struct TensorQuality {
  const Section* section;
  uint64_t inexact_scales;
  Errors errors;

  double bits_per_weight() const {
    return TypeTotal{.weights = element_count(section->shape()),
                     .size_bytes = section->size_bytes()}
        .bits_per_weight();
  }
  // The error that the encoder aimed to keep small.
  double rank() const { return errors.weighted.value_or(errors.plain.value_or(0)); }
};

bool is_calibrated(const Section& section) {
  return section.importance && !section.importance->is_estimate();
}

std::vector<TensorQuality> quality_of(const Plan& plan, const JobReport& report) {
  std::vector<TensorQuality> tensors;
  for (size_t i = 0; i < plan.sections.size(); ++i) {
    const Section& section = plan.sections[i];
    const auto& [is_written, inexact_scales, distortion] = report.sections[i];
    if (!section.is_tensor) continue;
    Errors errors;
    // A repack is not decoded again, so what rounding a scale cost is not known.
    if (is_written && inexact_scales == 0) errors.plain = distortion.relative_rms();
    if (is_written && is_calibrated(section)) errors.weighted = distortion.weighted_relative_rms();
    tensors.push_back({&section, inexact_scales, errors});
  }
  return tensors;
}

double file_bits_per_weight(const Plan& plan, const JobReport& report) {
  return TypeTotal{.weights = plan.totals.all().weights, .size_bytes = report.total_bytes}
      .bits_per_weight();
}

std::string percent(const std::optional<double>& error) {
  return error ? fmt::format("{:.2f}%", 100 * *error) : "";
}

// Tensors that differ only in their layer share a line.
std::string format_fallbacks(const Plan& plan) {
  std::map<std::vector<std::string>, std::vector<const Section*>> groups;
  for (const Section& section : plan.sections) {
    if (section.fallback_from == nullptr) continue;
    const LayerName name(section.name);
    groups[{fmt::format("{}{}", name.layer ? "blk.*." : "", name.rest),
            format_count(section.tensor->columns()), std::string(section.fallback_from->name),
            std::string(section.type())}]
        .push_back(&section);
  }
  if (groups.empty()) return "";
  Table rows{{"falls back", "row length", "from", "to", "tensors"}};
  for (const auto& [cells, sections] : groups) {
    rows.push_back(cells);
    if (sections.size() == 1) rows.back().front() = sections.front()->name;
    rows.back().push_back(format_count(sections.size()));
  }
  return format_table("<><<>", rows) + '\n';
}

std::string format_worst(std::vector<TensorQuality> tensors) {
  constexpr size_t kListed = 5;
  std::erase_if(tensors, [](const TensorQuality& tensor) { return tensor.rank() == 0; });
  if (tensors.empty()) return "";
  std::ranges::stable_sort(tensors, std::greater(), &TensorQuality::rank);
  Table rows{{"largest errors", "type", "RMS error", ""}};
  for (const auto& [section, inexact_scales, errors] :
       std::span(tensors).first(std::min(tensors.size(), kListed))) {
    rows.push_back({section->name, std::string(section->type()), percent(errors.plain),
                    percent(errors.weighted)});
    if (errors.weighted) rows.front().back() = "by importance";
  }
  return format_table("<<>>", rows) + '\n';
}

void add_number(JsonWriter& document, std::string_view name, const std::optional<double>& number) {
  number ? document.member(name, *number) : document.member(name, Json());
}

}  // namespace

std::string format_tensor_quality(const Plan& plan, const JobReport& report) {
  Table rows{{"tensor", "type", "shape", "bytes", "", "", ""}};
  for (const auto& [section, inexact_scales, errors] : quality_of(plan, report)) {
    const Codec* wanted = section->fallback_from;
    rows.push_back({section->name, std::string(section->type()), to_string(section->shape()),
                    format_count(section->size_bytes()), percent(errors.plain),
                    percent(errors.weighted), std::string(wanted != nullptr ? wanted->name : "")});
    if (errors.plain) rows.front()[4] = "RMS error";
    if (errors.weighted) rows.front()[5] = "by importance";
    if (wanted != nullptr) rows.front()[6] = "falls back from";
  }
  return format_table("<<<>>><", rows);
}

std::string format_quality(const Plan& plan, const JobReport& report) {
  return format_fallbacks(plan) + format_worst(quality_of(plan, report)) +
         fmt::format("{:.3f} bits per weight, counting every byte of the files\n",
                     file_bits_per_weight(plan, report));
}

void add_quality(JsonWriter& document, const Plan& plan, const JobReport& report) {
  document.member("file_bits_per_weight", file_bits_per_weight(plan, report));
  document.member("unreached_experts", count_unreached_experts(plan.sections));
  document.key("tensors").begin_array();
  for (const TensorQuality& tensor : quality_of(plan, report)) {
    const Section& section = *tensor.section;
    document.begin_object().member("name", section.name).member("type", section.type());
    document.member("shape", section.shape()).member("bytes", section.size_bytes());
    document.member("bits_per_weight", tensor.bits_per_weight());
    add_number(document, "error", tensor.errors.plain);
    add_number(document, "weighted_error", tensor.errors.weighted);
    document.key("fallback_from");
    section.fallback_from != nullptr ? document.value(section.fallback_from->name)
                                     : document.value(Json());
    document.member("has_importance", is_calibrated(section));
    document.member("has_estimated_importance", section.importance && !is_calibrated(section));
    document.member("unreached", section.importance ? section.importance->unreached().size() : 0);
    document.member("inexact_scales", tensor.inexact_scales).end();
  }
  document.end();
}

}  // namespace kconv
