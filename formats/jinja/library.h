// The filters, tests and methods that templates call. An unknown name is refused when it is used.
#pragma once

#include "formats/jinja/value.h"

namespace kconv::jinja {

Value apply_filter(std::string_view name, const Value& value, const Arguments& arguments);
bool passes_test(std::string_view name, const Value& value, const Arguments& arguments);

// As in transformers' sandbox, no method changes its object.
bool has_method(const Value& object, std::string_view name);
Value call_method(const Value& object, std::string_view name, const Arguments& arguments);

Text joined(const List& items, const Text& separator);
// A dict's keys and values, as tuples.
List pairs_of(const Value& dict);

}  // namespace kconv::jinja
