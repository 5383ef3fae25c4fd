// The lists of types, files and tensors that inspect and the writing commands share.
#pragma once

#include "convert/summary.h"
#include "formats/json_writer.h"

namespace kconv {

std::string format_types(const TypeTotals& totals);
std::string format_tensors(const std::vector<TensorSummary>& tensors);

// Each adds members to the open object.
void add_types(JsonWriter& document, const TypeTotals& totals);
void add_files(JsonWriter& document, const std::vector<FileSummary>& files);
void add_tensors(JsonWriter& document, const std::vector<TensorSummary>& tensors);

}  // namespace kconv
