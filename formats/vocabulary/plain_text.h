// The text files of a tokenizer, as any editor or checkout may have saved them.
#pragma once

#include <string>
#include <string_view>

#include "formats/io/input_file.h"

namespace kconv {

std::string replace_all(std::string_view text, std::string_view old, std::string_view replacement);
// SentencePiece's mark for a space becomes one.
std::string with_spaces(std::string_view text);
// CRLF and CR become LF, as they do in Python's text files and in Jinja.
std::string with_plain_line_ends(std::string_view text);
// A file as UTF-8, with such line ends.
std::string read_plain_text(const InputFile& input);
// Removes the first line from `text`, and returns it without its end.
std::string_view take_line(std::string_view& text);
// The same for a list of words with a space between.
std::string_view take_word(std::string_view& words);
bool has_word(std::string_view words, std::string_view word);

}  // namespace kconv
