#pragma once

#include "convert/consumption.h"
#include "formats/json_writer.h"

namespace kconv {

// What will be deleted and lost, in lines for standard error before the work starts.
std::vector<std::string> announce(const Consumption& consumption, bool is_dry_run);
void add_consumption(JsonWriter& document, const Consumption& consumption);

}  // namespace kconv
