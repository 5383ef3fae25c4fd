#pragma once

#include "formats/json_writer.h"
#include "runtime/eval/scores.h"

namespace kconv {

// In percent.
double perplexity_change(const Comparison& comparison);

std::string format_perplexity(const Mean& loss);
std::string format_comparison(const Comparison& comparison, std::string_view verdict);
std::string format_layers(const Comparison& comparison);
// As members of the open object.
void add_comparison(JsonWriter& document, const Comparison& comparison, const Chunks& chunks,
                    const Tokenizer& tokenizer);

}  // namespace kconv
