// What quantizing did to each tensor: its type, any fallback, and its error.
#pragma once

#include "convert/executor/job.h"
#include "formats/json_writer.h"

namespace kconv {

// All take a plan that measures error, and its report.

// Every tensor.
std::string format_tensor_quality(const Plan& plan, const JobReport& report);
// The fallbacks, the worst tensors, and the true bits per weight.
std::string format_quality(const Plan& plan, const JobReport& report);
// Adds members to the open object.
void add_quality(JsonWriter& document, const Plan& plan, const JobReport& report);

}  // namespace kconv
