#include "formats/jinja/lexer.h"

#include <algorithm>
#include <charconv>

namespace kconv::jinja {
namespace {

constexpr std::string_view kDigits = "0123456789";

// Removes an escape, after its backslash, and gives its character.
std::string take_escape(std::string_view& code) {
  constexpr std::string_view kLetters = "\n\\'\"abfnrtv";
  constexpr std::string_view kCharacters = " \\'\"\a\b\f\n\r\t\v";
  if (const size_t known = kLetters.find(code.front()); known != kNowhere) {
    code.remove_prefix(1);
    return std::string(known == 0 ? 0 : 1, kCharacters[known]);
  }
  if (code.front() == 'N') refuse("characters by name are not supported");
  const size_t hex = std::string_view("xuU").find(code.front());
  const size_t size = hex != kNowhere ? size_t{2} << hex : 3;
  if (hex != kNowhere) code.remove_prefix(1);
  const std::string_view digits = code.substr(0, size);
  uint32_t character = 0;
  const char* end =
      std::from_chars(digits.begin(), digits.end(), character, hex != kNowhere ? 16 : 8).ptr;
  const size_t used = end - digits.begin();
  if (hex != kNowhere && (used != size || character > 0x10FFFF)) refuse("an escape is not valid");
  code.remove_prefix(used);
  return used == 0 ? "\\" : encode_character(character);
}

bool is_in_name(char c) {
  return c == '_' || static_cast<uint8_t>(c) >= 0x80 || is_alpha(c) || is_digit(c);
}

class Lexer {
 public:
  explicit Lexer(std::string_view source)
      : source_(source.substr(0, source.size() - (source.ends_with('\n') ? 1 : 0))),
        rest_(source_) {}

  std::vector<Lexeme> run() {
    try {
      while (!rest_.empty()) read_text_and_tag();
    } catch (TemplateError& error) {
      error.line = line();
      throw;
    }
    add(Lexeme::Kind::kEnd, "");
    return std::move(lexemes_);
  }

 private:
  size_t position() const { return source_.size() - rest_.size(); }

  size_t line() {
    line_ += std::ranges::count(source_.substr(counted_, position() - counted_), '\n');
    counted_ = position();
    return line_;
  }

  void add(Lexeme::Kind kind, std::string_view spelling, Value value = {}) {
    spend(4 * sizeof(Lexeme));  // with the nodes that it becomes
    lexemes_.push_back({kind, spelling, std::move(value), line()});
  }

  std::string_view take(size_t size) {
    const std::string_view taken = rest_.substr(0, size);
    rest_.remove_prefix(taken.size());
    return taken;
  }

  bool skip(std::string_view text) { return rest_.starts_with(text) && !take(text.size()).empty(); }

  void skip_spaces() {
    for (std::string_view after = rest_; !after.empty() && is_space(take_character(after));) {
      rest_ = after;
    }
  }

  // Takes the text before a tag at `size`, less the white space that the tag removes.
  void read_text(size_t size) {
    const bool starts_line = position() == 0 || source_[position() - 1] == '\n';
    Text text(take(size));
    const std::string_view sign = rest_.substr(std::min<size_t>(2, rest_.size()), 1);
    const size_t last_line = text.bytes().rfind('\n') + 1;
    if (sign == "-") {
      text = text.stripped(false, true);
    } else if (!rest_.empty() && rest_[1] != '{' && sign != "+" && (last_line > 0 || starts_line) &&
               text.part(last_line).stripped(true, true).size() == 0) {
      text = text.part(0, last_line);
    }
    if (text.size() != 0) add(Lexeme::Kind::kText, "", std::move(text));
  }

  // Takes a tag's closing mark, if that is next, and the white space that it removes.
  bool skip_closing(const std::string& mark) {
    if (skip("-" + mark)) {
      skip_spaces();
      return true;
    }
    if (mark != "}}" && skip("+" + mark)) return true;
    if (!skip(mark)) return false;
    if (mark != "}}") skip("\n");
    return true;
  }

  void skip_opening() {
    take(2);
    if (!skip("-")) skip("+");
  }

  // Takes the tag that comes next if it holds only this word.
  bool skip_statement(std::string_view word) {
    const std::string_view before = rest_;
    skip_opening();
    skip_spaces();
    if (skip(word)) {
      skip_spaces();
      // This one tag keeps the line break after it.
      if ((word == "raw" && skip("%}")) || skip_closing("%}")) return true;
    }
    rest_ = before;
    return false;
  }

  void read_raw() {
    for (size_t at = 0; (at = rest_.find("{%", at)) != kNowhere; ++at) {
      const std::string_view start = rest_;
      take(at);
      const bool is_end = skip_statement("endraw");
      rest_ = start;
      if (!is_end) continue;
      read_text(at);
      skip_statement("endraw");
      return;
    }
    refuse("a raw block does not end");
  }

  void read_text_and_tag() {
    size_t at = 0;
    while ((at = rest_.find('{', at)) != kNowhere &&
           rest_.substr(at + 1, 1).find_first_of("{%#") != 0) {
      ++at;
    }
    read_text(at);
    if (rest_.empty()) return;
    const std::string_view opening = rest_.substr(0, 2);
    if (opening == "{%" && skip_statement("raw")) return read_raw();
    skip_opening();
    if (opening == "{#") {
      const size_t end = rest_.find("#}");
      if (end == kNowhere) refuse("a comment does not end");
      take(std::max<size_t>(end, 1) - 1);
      while (!skip_closing("#}")) take(1);
      return;
    }
    const std::string_view closing = opening == "{{" ? "}}" : "%}";
    add(Lexeme::Kind::kSymbol, opening);
    for (int open_brackets = 0;;) {
      skip_spaces();
      if (rest_.empty()) refuse("a tag does not end");
      if (open_brackets <= 0 && skip_closing(std::string(closing))) break;
      if (rest_.substr(0, 1).find_first_of("([{") == 0) ++open_brackets;
      if (rest_.substr(0, 1).find_first_of(")]}") == 0) --open_brackets;
      read_code();
    }
    add(Lexeme::Kind::kSymbol, closing);
  }

  void read_code() {
    if (rest_.front() == '"' || rest_.front() == '\'') return read_string();
    if (kDigits.find(rest_.front()) != kNowhere) return read_number();
    if (is_in_name(rest_.front())) {
      return add(Lexeme::Kind::kName,
                 take(std::ranges::find_if_not(rest_, is_in_name) - rest_.begin()));
    }
    const bool is_pair =
        std::ranges::any_of(std::array{"//", "**", "==", "!=", "<=", ">="},
                            [&](const char* pair) { return rest_.starts_with(pair); });
    add(Lexeme::Kind::kSymbol, take(is_pair ? 2 : 1));
  }

  void read_string() {
    const std::string_view quote = take(1);
    std::string text;
    while (!skip(quote)) {
      if (rest_.size() < 2) refuse("a string does not end");
      text += skip("\\") ? take_escape(rest_) : std::string(take(1));
    }
    add(Lexeme::Kind::kConstant, "", Text(text));
  }

  void read_number() {
    const bool is_index = source_[position() - 1] == '.';  // as in items.0.1
    std::string digits;
    const auto add_digits = [&](std::string_view lead) {
      const std::string_view next = rest_.substr(std::min(lead.size(), rest_.size()), 1);
      if (!rest_.starts_with(lead) || next.find_first_of(kDigits) != 0) return false;
      digits += take(rest_.find_first_not_of("0123456789_", lead.size()));
      return true;
    };
    add_digits("");
    bool is_float = !is_index && add_digits(".");
    is_float |=
        !is_index && std::ranges::any_of(std::array{"e", "e-", "e+", "E", "E-", "E+"}, add_digits);
    std::erase(digits, '_');
    const auto read = [&](auto number) {
      if (std::from_chars(digits.data(), digits.data() + digits.size(), number).ec != std::errc()) {
        refuse("the number {:.80} is too large", digits);
      }
      return Value(number);
    };
    add(Lexeme::Kind::kConstant, "", is_float ? read(0.0) : read(int64_t{0}));
  }

  std::string_view source_;
  std::string_view rest_;
  size_t line_ = 1;
  size_t counted_ = 0;
  std::vector<Lexeme> lexemes_;
};

}  // namespace

std::vector<Lexeme> split_lexemes(std::string_view source) { return Lexer(source).run(); }

}  // namespace kconv::jinja
