#pragma once

#include "formats/jinja/value.h"

namespace kconv::jinja {

// Arithmetic, "~", the comparisons, "in" and "not in", by their spelling.
Value apply_operator(std::string_view name, const Value& left, const Value& right);

// object.name prefers a method to an item of that name, and object[key] the item.
Value attribute_of(const Value& object, std::string_view name);
Value item_of(const Value& object, const Value& key);
// A bound that is left out is none.
Value slice_of(const Value& object, const Value& start, const Value& stop, const Value& step);

}  // namespace kconv::jinja
