#include "tools/terminal/output.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <system_error>

#include "quant/error.h"

namespace kconv {
namespace {

constexpr int kJsonVersion = 1;

// A message may quote a value from a file, which can have megabytes.
constexpr size_t kLongestDiagnosticBytes = 16384;
// One long name must not pad half a million rows.
constexpr size_t kWidestColumn = 200;

std::string_view program_name;

struct Character {
  std::string_view bytes;
  uint32_t code;
};

// A byte that starts no UTF-8 character is taken as Latin-1, as an 8-bit terminal would take it.
Character first_character(std::string_view text) {
  const auto lead = static_cast<uint8_t>(text.front());
  const size_t length = 2 + size_t{lead >= 0xE0} + size_t{lead >= 0xF0};
  const std::string_view bytes = text.substr(0, length);
  if (lead < 0xC0 || !is_utf8(bytes)) return {text.substr(0, 1), lead};
  uint32_t code = lead & (0x7FU >> length);
  for (const char next : bytes.substr(1)) code = code << 6 | (next & 0x3F);
  return {bytes, code};
}

// C0, DEL and C1; the separators of lines and paragraphs; and what overrides the text's direction.
bool is_control(uint32_t code) {
  return code < 0x20 || (code >= 0x7F && code <= 0x9F) || (code >= 0x2028 && code <= 0x202E) ||
         (code >= 0x2066 && code <= 0x2069);
}

// `kept` lists the ASCII controls that stay as they are.
std::string with_escapes(std::string_view text, std::string_view kept, bool is_json = false) {
  std::string result;
  result.reserve(text.size());
  while (!text.empty()) {
    const auto [bytes, code] = first_character(text);
    text.remove_prefix(bytes.size());
    if (!is_control(code) || kept.find(bytes) != std::string_view::npos) {
      result += bytes;
    } else if (is_json || bytes.size() > 1) {
      result += fmt::format("\\u{:04x}", code);
    } else {
      result += fmt::format("\\x{:02x}", code);
    }
  }
  return result;
}

void write_out(std::string_view text) {
  if (text.empty()) return;
  if (std::fwrite(text.data(), 1, text.size(), stdout) != text.size() || std::fflush(stdout) != 0) {
    fail_resource("standard output: cannot write: {}; redirect it elsewhere",
                  std::generic_category().message(errno));
  }
}

}  // namespace

void set_program_name(std::string_view name) { program_name = name; }

void print_result(std::string_view text) { write_out(with_escapes(text, "\n\t")); }

void print_generated(std::string_view text) {
  static const bool is_terminal = ::isatty(STDOUT_FILENO) != 0;
  if (!is_terminal) return write_out(text);
  std::string shown(text);
  std::erase(shown, '\r');
  print_result(shown);
}

void print_diagnostic(std::string_view message) {
  constexpr size_t kHalf = kLongestDiagnosticBytes / 2;
  const std::string shown = message.size() <= kLongestDiagnosticBytes
                                ? printable(message)
                                : printable(message.substr(0, kHalf)) + "..." +
                                      printable(message.substr(message.size() - kHalf));
  std::fputs(fmt::format("{}: {}\n", program_name, shown).c_str(), stderr);
}

void print_notes(const std::vector<std::string>& notes) {
  for (const std::string& note : notes) print_diagnostic("note: " + note);
}

size_t terminal_columns(int descriptor) {
  winsize size{};
  return ::ioctl(descriptor, TIOCGWINSZ, &size) == 0 && size.ws_col > 1 ? size.ws_col : 80;
}

std::string printable(std::string_view text) { return with_escapes(text, ""); }

JsonWriter begin_document(std::string_view command, size_t indented_levels) {
  JsonWriter document(indented_levels);
  document.begin_object().member("version", kJsonVersion).member("command", command);
  return document;
}

// The writer has escaped C0. The other controls can only be in strings, where escapes mean the
// same.
void print_document(JsonWriter& document) {
  write_out(with_escapes(document.finish() + '\n', "\n", true));
}

std::string format_table(std::string_view alignment,
                         const std::vector<std::vector<std::string>>& rows) {
  std::vector<size_t> widths(alignment.size());
  for (const auto& row : rows) {
    for (size_t i = 0; i < row.size(); ++i) {
      widths[i] = std::max(widths[i], std::min(row[i].size(), kWidestColumn));
    }
  }
  std::string table;
  for (const auto& row : rows) {
    for (size_t i = 0; i < row.size(); ++i) {
      const std::string padding(widths[i] - std::min(widths[i], row[i].size()), ' ');
      table += alignment[i] == '<' ? printable(row[i]) + padding : padding + printable(row[i]);
      table += "  ";
    }
    table.erase(table.find_last_not_of(' ') + 1);
    table += '\n';
  }
  return table;
}

}  // namespace kconv
