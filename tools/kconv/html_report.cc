#include "tools/kconv/html_report.h"

#include <algorithm>

#include "convert/recipes/calibration.h"
#include "convert/recipes/forecast.h"
#include "formats/io/path.h"
#include "tools/kconv/html_parts.h"
#include "tools/kconv/tensor_quality.h"
#include "tools/terminal/units.h"

namespace kconv {
namespace {

std::string as_percent(double share) { return fmt::format("{:.1f}%", 100 * share); }
std::string as_bits(double bits) { return fmt::format("{:.2f} bits", bits); }
std::string as_tokens(double tokens) {
  return format_plural(static_cast<uint64_t>(std::min(tokens, 1e18)), "token");
}

std::string heading(std::string_view title, std::string_view explanation) {
  return html_element("h2", title) + html_element("p", explanation);
}

HeatCell coverage_of(const Section& section) {
  if (!is_calibrated(section)) {
    const bool wants_it = section.is_encoded() && !section.codec->is_float();
    return {section.name, std::nullopt, wants_it ? "none" : "",
            wants_it ? "has no statistics" : "needs no statistics"};
  }
  std::vector<float> tokens = section.importance->tokens();
  for (const uint32_t matrix : section.importance->unreached()) {
    // The heads of one tensor may share a count.
    if (matrix < tokens.size()) tokens[matrix] = 0;
  }
  std::ranges::sort(tokens);
  std::string detail = as_tokens(tokens.front());
  if (tokens.front() != tokens.back()) {
    detail += fmt::format(" at least, {} in the middle, {} at most; {} of {} experts unreached",
                          as_tokens(tokens[tokens.size() / 2]), as_tokens(tokens.back()),
                          section.importance->unreached().size(), tokens.size());
  }
  if (section.covariance) detail += "; rounding is compensated";
  const std::string label = tokens.front() < 1000 ? fmt::format("{:.0f}", tokens.front())
                                                  : fmt::format("{:.0f}k", tokens.front() / 1000);
  return {section.name, tokens.front(), label, detail};
}

class Page {
 public:
  Page(const Plan& plan, const JobReport& report)
      : plan_(plan), report_(report), tensors_(quality_of(plan, report)) {
    std::erase_if(tensors_, [](const TensorQuality& tensor) {
      return !tensor.section->has_choice && tensor.section->codec->is_float();
    });
  }

  std::string html() const {
    return fmt::format(
        "{}<meta name=\"viewport\" content=\"width=device-width\">\n"
        "<meta http-equiv=\"Content-Security-Policy\" "
        "content=\"default-src 'none'; style-src 'unsafe-inline'\">\n"
        "{}<style>{}</style>\n</head>\n<body>\n{}</body>\n</html>\n",
        kReportStart, html_element("title", file_name(plan_.artifact)), html_style(),
        summary() + curve() + bits() + errors() + losses() + coverage() + every_tensor());
  }

 private:
  bool has_unit() const { return plan_.forecast->basis == Forecast::Basis::kProbes; }

  // Null if there is none.
  const Forecast::TensorForecast* forecast_of(const TensorQuality& tensor) const {
    if (!plan_.forecast) return nullptr;
    const auto found = plan_.forecast->tensors.find(tensor.section->name);
    return found == plan_.forecast->tensors.end() ? nullptr : &found->second;
  }

  std::optional<double> error_of(const TensorQuality& tensor) const {
    if (tensor.errors.plain) return tensor.rank();
    const Forecast::TensorForecast* forecast = forecast_of(tensor);
    if (forecast == nullptr) return std::nullopt;
    return is_calibrated(*tensor.section) ? forecast->distortion.weighted_relative_rms()
                                          : forecast->distortion.relative_rms();
  }

  double loss_share_of(const TensorQuality& tensor) const {
    const Forecast::TensorForecast* forecast = forecast_of(tensor);
    return forecast == nullptr || forecast->loss == 0 ? 0 : forecast->loss / plan_.forecast->loss;
  }

  std::vector<HeatCell> cells(const std::function<HeatCell(const TensorQuality&)>& make) const {
    std::vector<HeatCell> all;
    std::ranges::transform(tensors_, std::back_inserter(all), make);
    return all;
  }

  std::string summary() const {
    std::string facts = fmt::format("{} in {}, at {} per weight", format_size(report_.total_bytes),
                                    format_plural(report_.file_count, "file"),
                                    as_bits(file_bits_per_weight(plan_, report_)));
    if (plan_.forecast && plan_.forecast->target_bytes != 0) {
      facts += ", for a target of " + format_size(plan_.forecast->target_bytes);
    }
    if (plan_.forecast && has_unit()) {
      facts += fmt::format(". The predicted KL divergence is {:.2g}", plan_.forecast->loss);
    }
    std::string html =
        html_element("h1", file_name(plan_.artifact)) + html_element("p", facts + ".");
    html += "<ul>\n";
    for (const std::vector<std::string>* lines : {&plan_.warnings, &plan_.notes}) {
      for (const std::string& line : *lines) html += html_element("li", line);
    }
    return html + "</ul>\n";
  }

  std::string curve() const {
    if (!plan_.forecast) return "";
    return heading("Predicted loss against size",
                   "The line is the best choice of types at each size, going by sampled rows.") +
           html_curve(plan_.forecast->frontier, {report_.total_bytes, plan_.forecast->loss},
                      has_unit() ? "KL divergence" : "Loss, in no unit");
  }

  std::string bits() const {
    const auto cell = [](const TensorQuality& tensor) {
      const Section& section = *tensor.section;
      return HeatCell{section.name, tensor.bits_per_weight(),
                      fmt::format("{:.1f}", tensor.bits_per_weight()),
                      fmt::format("{}, {}", section.type(), format_size(section.size_bytes()))};
    };
    return heading("Bits per weight", "Layers run across. Point at a cell for its type.") +
           html_heat_map(cells(cell), 255, as_bits);
  }

  std::string errors() const {
    const auto cell = [&](const TensorQuality& tensor) {
      const std::optional<double> error = error_of(tensor);
      if (!error) return HeatCell{tensor.section->name, error, "", "was not measured"};
      return HeatCell{tensor.section->name, error, fmt::format("{:.1f}", 100 * *error),
                      as_percent(*error) + (tensor.errors.plain ? "" : ", in sampled rows")};
    };
    return heading("Error",
                   "Relative RMS error in percent, weighed by the calibration where there is any. "
                   "A dry run takes it from sampled rows.") +
           html_heat_map(cells(cell), 50, as_percent);
  }

  std::string losses() const {
    if (!plan_.forecast || plan_.forecast->loss == 0) return "";
    const auto cell = [&](const TensorQuality& tensor) {
      const double share = loss_share_of(tensor);
      return HeatCell{tensor.section->name, std::max(share, 1e-4),
                      fmt::format("{:.1f}", 100 * share), as_percent(share)};
    };
    return heading("Share of the predicted loss",
                   "In percent: each tensor's error, times how much the model minds it.") +
           html_heat_map(cells(cell), 305, as_percent);
  }

  std::string coverage() const {
    constexpr std::string_view kTitle = "Calibration coverage";
    if (plan_.source.imatrix == nullptr) return heading(kTitle, "No importance matrix was given.");
    std::string explanation =
        fmt::format("The tokens of {} that reached each tensor, or the least used of its experts.",
                    plan_.source.imatrix->name);
    if (const uint64_t count = count_unreached_experts(plan_.sections); count != 0) {
      explanation += fmt::format(" None reached {}.", format_plural(count, "routed expert"));
    }
    const auto cell = [](const TensorQuality& tensor) { return coverage_of(*tensor.section); };
    return heading(kTitle, explanation) + html_heat_map(cells(cell), 150, as_tokens, true);
  }

  std::string every_tensor() const {
    std::vector<std::vector<std::string>> rows{
        {"tensor", "type", "shape", "size", "error", "share of loss", "calibration"}};
    for (const TensorQuality& tensor : tensors_) {
      const Section& section = *tensor.section;
      const std::optional<double> error = error_of(tensor);
      rows.push_back({section.name, std::string(section.type()), to_string(section.shape()),
                      format_size(section.size_bytes()), error ? as_percent(*error) : "",
                      plan_.forecast ? as_percent(loss_share_of(tensor)) : "",
                      coverage_of(section).detail});
    }
    return html_element("h2", "Tensors") + "<details>" +
           html_element("summary", "The same figures as a table") + html_table(rows) +
           "</details>\n";
  }

  const Plan& plan_;
  const JobReport& report_;
  std::vector<TensorQuality> tensors_;
};

}  // namespace

std::string html_report(const Plan& plan, const JobReport& report) {
  return Page(plan, report).html();
}

}  // namespace kconv
