#include "tools/kconv/listing.h"

#include <fmt/format.h>

#include "tools/terminal/output.h"
#include "tools/terminal/units.h"

namespace kconv {

std::string format_types(const TypeTotals& totals) {
  std::vector<std::vector<std::string>> rows{
      {"type", "tensors", "weights", "bytes", "bits/weight"}};
  const auto add = [&](std::string_view label, const TypeTotal& total) {
    rows.push_back({std::string(label), format_count(total.tensors), format_count(total.weights),
                    format_count(total.size_bytes),
                    fmt::format("{:.2f}", total.bits_per_weight())});
  };
  for (const TypeTotal& total : totals.by_type()) add(total.type, total);
  add("all", totals.all());
  return format_table("<>>>>", rows);
}

std::string format_tensors(const std::vector<TensorSummary>& tensors) {
  std::vector<std::vector<std::string>> rows{{"tensor", "type", "shape", "bytes"}};
  for (const TensorSummary& tensor : tensors) {
    rows.push_back({tensor.name, std::string(tensor.type), to_string(tensor.shape),
                    format_count(tensor.size_bytes)});
  }
  return format_table("<<<>", rows);
}

void add_types(JsonWriter& document, const TypeTotals& totals) {
  document.member("parameters", totals.all().weights)
      .member("bits_per_weight", totals.all().bits_per_weight());
  document.key("types").begin_array();
  for (const TypeTotal& total : totals.by_type()) {
    document.begin_object().member("type", total.type).member("tensors", total.tensors);
    document.member("weights", total.weights).member("bytes", total.size_bytes).end();
  }
  document.end();
}

void add_files(JsonWriter& document, const std::vector<FileSummary>& files) {
  document.key("files").begin_array();
  for (const FileSummary& file : files) {
    document.begin_object().member("path", file.path).member("bytes", file.size_bytes);
    if (file.hole_bytes != 0) document.member("written_bytes", file.size_bytes - file.hole_bytes);
    document.end();
  }
  document.end();
}

void add_tensors(JsonWriter& document, const std::vector<TensorSummary>& tensors) {
  document.key("tensors").begin_array();
  for (const TensorSummary& tensor : tensors) {
    document.begin_object().member("name", tensor.name).member("type", tensor.type);
    document.member("shape", tensor.shape).member("bytes", tensor.size_bytes).end();
  }
  document.end();
}

}  // namespace kconv
