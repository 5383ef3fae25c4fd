// Parts of a web page. Whatever text they are given is shown as text.
#pragma once

#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "convert/recipes/allocation.h"

namespace kconv {

// The rules that the parts need, for a <style> element.
std::string_view html_style();

std::string html_text(std::string_view text);
std::string html_element(std::string_view tag, std::string_view text);
// The first row is the heading.
std::string html_table(const std::vector<std::vector<std::string>>& rows);

struct HeatCell {
  std::string_view tensor;      // whose name gives it its row and its column
  std::optional<double> value;  // shaded on a logarithmic scale; grey if empty
  std::string label;            // shown if the layers are few enough
  std::string detail;           // shown on pointing at it
};

// Roles down and layers across. `format` labels the ends of the scale. A value of 0 is grey too, or
// with `is_zero_bad` red.
std::string html_heat_map(std::span<const HeatCell> cells, int hue,
                          const std::function<std::string(double)>& format,
                          bool is_zero_bad = false);

// Loss against size, on logarithmic axes, with a mark for `chosen`.
std::string html_curve(std::span<const Cost> frontier, const Cost& chosen,
                       std::string_view loss_name);

}  // namespace kconv
