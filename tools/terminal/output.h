// Results go to stdout and everything else to stderr.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "formats/json_writer.h"

namespace kconv {

void set_program_name(std::string_view name);

// Flushes. A failure to write is an error. Controls but line breaks and tabs are shown as escapes.
void print_result(std::string_view text);
// A model's text, in whole characters. The same on a terminal, but a file or a pipe gets every
// byte.
void print_generated(std::string_view text);
// One line, after the program's name.
void print_diagnostic(std::string_view message);
void print_notes(const std::vector<std::string>& notes);

// 80 if the descriptor is not a terminal's.
size_t terminal_columns(int descriptor);

// Names come from other people's files, and must not break a line or steer the terminal.
std::string printable(std::string_view text);

// An open object that starts with the version of the JSON output and the command's name.
JsonWriter begin_document(std::string_view command, size_t indented_levels = 2);
void print_document(JsonWriter& document);

// Aligned columns. `alignment` has '<' or '>' for each.
std::string format_table(std::string_view alignment,
                         const std::vector<std::vector<std::string>>& rows);

}  // namespace kconv
