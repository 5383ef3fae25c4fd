#include "tools/kconv/quality_report.h"

#include <algorithm>
#include <map>

#include "convert/recipes/calibration.h"
#include "convert/recipes/forecast.h"
#include "tools/kconv/tensor_quality.h"
#include "tools/terminal/output.h"
#include "tools/terminal/units.h"

namespace kconv {
namespace {

using Table = std::vector<std::vector<std::string>>;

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

std::string format_methods(const Plan& plan) {
  uint64_t tensors = 0;
  double compensated = 0;
  double weights = 0;
  for (const Section& section : plan.sections) {
    const auto count = static_cast<double>(element_count(section.shape()));
    weights += count;
    if (!section.covariance) continue;
    ++tensors;
    compensated += count;
  }
  std::string text;
  if (tensors != 0) {
    text = fmt::format("rounding errors are compensated in {}, with {:.0f}% of the weights\n",
                       format_plural(tensors, "tensor"), 100 * compensated / weights);
  }
  if (!plan.forecast || plan.forecast->basis != Forecast::Basis::kProbes) return text;
  return text + fmt::format("predicted KL divergence: {:.2g}\n", plan.forecast->loss);
}

void add_forecast(JsonWriter& document, const Forecast& forecast) {
  constexpr std::array<std::string_view, 3> kBases{"weights", "importance", "probes"};
  document.key("forecast").begin_object();
  document.member("basis", kBases.at(static_cast<size_t>(forecast.basis)));
  document.key("target_bytes");
  forecast.target_bytes != 0 ? document.value(forecast.target_bytes) : document.value(Json());
  document.member("smallest_bytes", forecast.frontier.front().size_bytes);
  document.member("predicted_loss", forecast.loss).end();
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
                     file_bits_per_weight(plan, report)) +
         format_methods(plan);
}

void add_quality(JsonWriter& document, const Plan& plan, const JobReport& report) {
  document.member("file_bits_per_weight", file_bits_per_weight(plan, report));
  document.member("unreached_experts", count_unreached_experts(plan.sections));
  if (plan.forecast) add_forecast(document, *plan.forecast);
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
    document.member("is_compensated", section.covariance != nullptr);
    if (plan.forecast && plan.forecast->tensors.contains(section.name)) {
      const Forecast::TensorForecast& forecast = plan.forecast->tensors.at(section.name);
      document.member("stake", forecast.stake).member("predicted_loss", forecast.loss);
    }
    document.member("inexact_scales", tensor.inexact_scales).end();
  }
  document.end();
}

}  // namespace kconv
