// Values as text, spelled as Python spells them.
#pragma once

#include "formats/jinja/value.h"

namespace kconv::jinja {

// str()
Text text_of(const Value& value);
// json.dumps(), with the arguments that transformers' tojson takes.
Text json_of(const Value& value, const Arguments& arguments);
// For HTML, unless it is marked safe.
Text escaped(const Value& value);
// pattern % values
Text format_with_percent(const Text& pattern, const List& values);
// pattern.format(arguments)
Text format_with_braces(const Text& pattern, const Arguments& arguments);

}  // namespace kconv::jinja
