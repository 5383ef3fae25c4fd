#include "tools/terminal/output.h"

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <system_error>

#include "quant/error.h"

namespace kconv {
namespace {

constexpr int kJsonVersion = 1;

std::string_view program_name;

}  // namespace

void set_program_name(std::string_view name) { program_name = name; }

void print_result(std::string_view text) {
  if (text.empty()) return;
  if (std::fwrite(text.data(), 1, text.size(), stdout) != text.size() || std::fflush(stdout) != 0) {
    fail_resource("standard output: cannot write: {}; redirect it elsewhere",
                  std::generic_category().message(errno));
  }
}

void print_diagnostic(std::string_view message) {
  std::fputs(fmt::format("{}: {}\n", program_name, printable(message)).c_str(), stderr);
}

void print_notes(const std::vector<std::string>& notes) {
  for (const std::string& note : notes) print_diagnostic("note: " + note);
}

std::string printable(std::string_view text) {
  std::string result;
  for (const char c : text) {
    const auto byte = static_cast<uint8_t>(c);
    result += byte < 0x20 || byte == 0x7F ? fmt::format("\\x{:02x}", byte) : std::string(1, c);
  }
  return result;
}

JsonWriter begin_document(std::string_view command, size_t indented_levels) {
  JsonWriter document(indented_levels);
  document.begin_object().member("version", kJsonVersion).member("command", command);
  return document;
}

void print_document(JsonWriter& document) { print_result(document.finish() + '\n'); }

std::string format_table(std::string_view alignment,
                         const std::vector<std::vector<std::string>>& rows) {
  std::vector<size_t> widths(alignment.size());
  for (const auto& row : rows) {
    for (size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], row[i].size());
  }
  std::string table;
  for (const auto& row : rows) {
    for (size_t i = 0; i < row.size(); ++i) {
      const std::string padding(widths[i] - row[i].size(), ' ');
      table += alignment[i] == '<' ? printable(row[i]) + padding : padding + printable(row[i]);
      table += "  ";
    }
    table.erase(table.find_last_not_of(' ') + 1);
    table += '\n';
  }
  return table;
}

}  // namespace kconv
