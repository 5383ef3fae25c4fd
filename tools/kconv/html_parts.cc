#include "tools/kconv/html_parts.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <map>

#include "convert/recipes/roles.h"
#include "tools/terminal/output.h"
#include "tools/terminal/units.h"

namespace kconv {
namespace {

constexpr std::string_view kStyle = R"css(
body{font:15px/1.45 system-ui,sans-serif;color:#1f2328;background:#fff;max-width:76rem;
margin:2rem auto;padding:0 1rem;overflow-wrap:anywhere}
h1{font-size:1.6rem}h2{font-size:1.15rem;margin:2rem 0 .2rem}p{margin:.3rem 0 .7rem;color:#59636e}
table{border-collapse:collapse;font-variant-numeric:tabular-nums;font-size:14px}
th,td{padding:.15rem .7rem;text-align:right;border-bottom:1px solid #e4e8ec}
th:first-child,td:first-child{text-align:left;padding-left:0}summary{cursor:pointer}
.map{display:grid;gap:1px;font-size:11px;overflow-x:auto;white-space:nowrap;line-height:20px}
.map i{font-style:normal;text-align:center;overflow:hidden;background:#e4e8ec}
.map b{font-weight:400;font-size:13px;padding-right:.6rem;overflow:hidden;text-overflow:ellipsis}
.map small{font-size:11px;color:#59636e;justify-self:center}
.key{font-size:13px;margin-top:.4rem}.key i{display:inline-block;width:9rem;height:.7rem}
svg{max-width:46rem;font-size:13px}
)css";

constexpr std::string_view kAlarm = "#cf222e";

// Places positive numbers between 0 and 1.
class LogScale {
 public:
  void include(double value) {
    least_ = std::min(least_, value);
    most_ = std::max(most_, value);
  }

  double least() const { return least_; }
  double most() const { return most_; }
  double place(double value) const {
    const double span = std::log(most_) - std::log(least_);
    return span > 0 ? (std::log(value) - std::log(least_)) / span : 0.5;
  }

  // Round numbers, at most about ten.
  std::vector<double> ticks() const {
    const double decades = std::log10(most_) - std::log10(least_);
    std::vector<double> factors{1};
    if (decades < 3) factors = {1, 2, 5};
    if (decades < 1.2) factors = {1, 1.5, 2, 3, 4, 5, 6, 8};
    std::vector<double> ticks;
    for (int power = static_cast<int>(std::floor(std::log10(least_))); power <= std::log10(most_);
         power += 1 + static_cast<int>(decades / 10)) {
      for (const double factor : factors) ticks.push_back(factor * std::pow(10, power));
    }
    std::erase_if(ticks, [&](double tick) { return tick < least_ || tick > most_; });
    return ticks;
  }

 private:
  double least_ = INFINITY;
  double most_ = 0;
};

std::string colour_of(int hue, double shade) {
  return fmt::format("oklch({:.0f}% {:.3f} {})", 94 - 56 * shade, 0.03 + 0.1 * shade, hue);
}

std::string paint_for(const HeatCell& cell, int hue, const LogScale& scale, bool is_zero_bad) {
  if (is_zero_bad && cell.value == 0) return fmt::format(";background:{};color:#fff", kAlarm);
  const double value = cell.value.value_or(0);
  if (value <= 0) return "";
  const double shade = scale.place(value);
  return fmt::format(";background:{}{}", colour_of(hue, shade), shade > 0.65 ? ";color:#fff" : "");
}

}  // namespace

std::string_view html_style() { return kStyle; }

std::string html_text(std::string_view text) {
  std::string html;
  for (const char c : printable(text)) {
    const bool is_markup = std::string_view("&<>\"'").find(c) != std::string_view::npos;
    html += is_markup ? fmt::format("&#{};", int{c}) : std::string(1, c);
  }
  return html;
}

std::string html_element(std::string_view tag, std::string_view text) {
  return fmt::format("<{0}>{1}</{0}>\n", tag, html_text(text));
}

std::string html_table(const std::vector<std::vector<std::string>>& rows) {
  std::string html = "<table>\n";
  for (const std::vector<std::string>& row : rows) {
    html += "<tr>";
    for (const std::string& cell : row) {
      html += html_element(&row == rows.data() ? "th" : "td", cell);
    }
    html += "</tr>";
  }
  return html + "</table>\n";
}

std::string html_heat_map(std::span<const HeatCell> cells, int hue,
                          const std::function<std::string(double)>& format, bool is_zero_bad) {
  constexpr size_t kMostLabelledLayers = 32;
  std::map<uint64_t, size_t> columns;
  std::map<std::pair<bool, std::string_view>, size_t> rows;
  LogScale scale;
  for (const HeatCell& cell : cells) {
    const LayerName name(cell.tensor);
    if (name.layer) columns[*name.layer];
    rows[{!name.layer, name.rest}];
    if (const double value = cell.value.value_or(0); value > 0) scale.include(value);
  }
  const bool is_labelled = columns.size() <= kMostLabelledLayers;
  std::string html = fmt::format(
      "<div class=\"map\" style=\"grid-template-columns:12rem repeat({},minmax({}px,4rem))\">\n",
      std::max<size_t>(columns.size(), 1), is_labelled ? 28 : 6);
  for (size_t next = 2; auto& [layer, column] : columns) {
    column = next++;
    if (!is_labelled && layer % 5 != 0) continue;
    html += fmt::format("<small style=\"grid-area:1/{}\">{}</small>\n", column, layer);
  }
  for (size_t next = 2; auto& [key, row] : rows) {
    row = next++;
    html += fmt::format("<b style=\"grid-area:{}/1\">{}</b>\n", row,
                        html_text(key.second.substr(0, key.second.rfind(".weight"))));
  }
  for (const HeatCell& cell : cells) {
    const LayerName name(cell.tensor);
    html += fmt::format("<i style=\"grid-area:{}/{}{}\" title=\"{}: {}\">{}</i>\n",
                        rows.at({!name.layer, name.rest}),
                        name.layer ? std::to_string(columns.at(*name.layer)) : "2/auto/-1",
                        paint_for(cell, hue, scale, is_zero_bad), html_text(cell.tensor),
                        html_text(cell.detail),
                        is_labelled || !name.layer ? html_text(cell.label) : "");
  }
  html += "</div>\n";
  if (is_zero_bad && std::ranges::count(cells, 0.0, &HeatCell::value) != 0) {
    html += fmt::format("<div class=\"key\"><i style=\"width:1rem;background:{}\"></i> {}</div>\n",
                        kAlarm, html_text(format(0)));
  }
  if (scale.least() >= scale.most()) return html;
  return html +
         fmt::format(
             "<div class=\"key\">{} <i style=\"background:linear-gradient(90deg,{},{},{})\"></i> "
             "{}</div>\n",
             html_text(format(scale.least())), colour_of(hue, 0), colour_of(hue, 0.5),
             colour_of(hue, 1), html_text(format(scale.most())));
}

std::string html_curve(std::span<const Cost> frontier, const Cost& chosen,
                       std::string_view loss_name) {
  // Toward the lossless end the curve falls without limit.
  const double least_loss = frontier.front().loss * 1e-4;
  std::vector<Cost> points;
  std::ranges::copy_if(frontier, std::back_inserter(points),
                       [&](const Cost& point) { return point.loss > least_loss; });
  if (points.empty()) return html_element("p", "No choice of types would lose anything.");
  LogScale sizes;
  LogScale losses;
  const auto include = [&](const Cost& point) {
    sizes.include(static_cast<double>(point.size_bytes));
    losses.include(point.loss);
  };
  std::ranges::for_each(points, include);
  if (chosen.loss > 0) include(chosen);
  const auto x = [&](auto bytes) { return 80 + 590 * sizes.place(static_cast<double>(bytes)); };
  const auto y = [&](double loss) { return 330 - 295 * losses.place(loss); };

  std::string svg = fmt::format(
      "<svg viewBox=\"0 0 760 370\" role=\"img\" aria-label=\"{0} against size\">\n"
      "<text y=\"14\">{0}</text>\n",
      html_text(loss_name));
  for (const double tick : sizes.ticks()) {
    svg += fmt::format(
        "<path d=\"M{0:.1f} 25V340\" stroke=\"#e4e8ec\"/>"
        "<text x=\"{0:.1f}\" y=\"358\" text-anchor=\"middle\">{1}</text>\n",
        x(tick), format_size(std::llround(tick)));
  }
  for (const double tick : losses.ticks()) {
    svg += fmt::format(
        "<path d=\"M70 {0:.1f}H680\" stroke=\"#e4e8ec\"/>"
        "<text x=\"62\" y=\"{0:.1f}\" dy=\"4\" text-anchor=\"end\">{1:.2g}</text>\n",
        y(tick), tick);
  }
  svg += R"(<polyline fill="none" stroke="#0969da" stroke-width="2" points=")";
  for (const Cost& point : points) {
    svg += fmt::format("{:.1f},{:.1f} ", x(point.size_bytes), y(point.loss));
  }
  svg += "\"/>\n";
  if (chosen.loss > 0) {
    svg += fmt::format(
        "<circle cx=\"{0:.1f}\" cy=\"{1:.1f}\" r=\"5\" fill=\"#bc4c00\"/>"
        "<text x=\"{0:.1f}\" y=\"{1:.1f}\" dx=\"9\" dy=\"-6\" fill=\"#bc4c00\">this model</text>\n",
        x(chosen.size_bytes), y(chosen.loss));
  }
  return svg + "</svg>\n";
}

}  // namespace kconv
