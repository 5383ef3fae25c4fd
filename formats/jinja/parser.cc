// Recursive descent, with Jinja's order of operators.
#include <algorithm>
#include <array>
#include <utility>

#include "formats/jinja/lexer.h"
#include "formats/jinja/syntax.h"
#include "formats/vocabulary/plain_text.h"

namespace kconv::jinja {
namespace {

// From the loosest to the tightest.
constexpr std::array<std::string_view, 4> kArithmeticLevels{"+ -", "~", "* / // %", "**"};

class Parser {
  using enum Node::Kind;

 public:
  explicit Parser(std::string_view source) : lexemes_(split_lexemes(source)) {}

  Node run() {
    try {
      return block_until("");
    } catch (TemplateError& error) {
      error.line = next().line;
      throw;
    }
  }

 private:
  const Lexeme& next(size_t ahead = 0) const {
    return lexemes_[std::min(at_ + ahead, lexemes_.size() - 1)];
  }

  bool sees(std::string_view words) const {
    return !next().spelling.empty() && has_word(words, next().spelling);
  }

  bool skip(std::string_view words) { return sees(words) && ++at_ != 0; }

  [[noreturn]] void refuse_next(std::string_view wanted) const {
    if (next().kind == Lexeme::Kind::kEnd) refuse("it ends where {} should come", wanted);
    refuse("{} should come, not {:.80}", wanted,
           next().spelling.empty() ? "a constant" : next().spelling);
  }

  void expect(std::string_view word) {
    if (!skip(word)) refuse_next(word);
  }

  std::string name() {
    if (next().kind != Lexeme::Kind::kName) refuse_next("a name");
    return std::string(lexemes_[at_++].spelling);
  }

  static void adopt(Node& parent, Node child) {
    parent.depth = std::max(parent.depth, child.depth + 1);
    if (parent.depth > kMostDepth) refuse("it nests more than {} deep", kMostDepth);
    parent.children.push_back(std::move(child));
  }

  template <class... Children>
  Node make(Node::Kind kind, std::string_view label = "", Children... children) const {
    Node node{.kind = kind, .name = std::string(label), .line = next().line};
    (adopt(node, std::move(children)), ...);
    return node;
  }

  Node constant(Value value) const { return {.constant = std::move(value), .line = next().line}; }

  // Calls `read` for each of the items that come before `closing`, with commas between.
  template <class Read>
  void list_until(std::string_view closing, Read read) {
    while (!skip(closing)) {
      read();
      if (!sees(closing)) expect(",");
    }
  }

  // Statements, up to and with the first word of a tag that is one of `ends`.
  Node block_until(std::string_view ends) {
    const Nesting nesting;
    Node block = make(kBlock);
    while (next().kind != Lexeme::Kind::kEnd) {
      if (next().kind == Lexeme::Kind::kText) {
        adopt(block, make(kOutput, "", constant(lexemes_[at_++].value)));
      } else if (skip("{{")) {
        adopt(block, make(kOutput, "", expressions()));
        expect("}}");
      } else {
        expect("{%");
        if (skip(ends)) return block;
        adopt(block, statement());
        expect("%}");
      }
    }
    if (!ends.empty()) refuse_next(ends.substr(ends.rfind(' ') + 1));
    return block;
  }

  Node body_until(std::string_view ends) {
    skip(":");
    expect("%}");
    return block_until(ends);
  }

  bool has_ended_with(std::string_view word) const { return lexemes_[at_ - 1].spelling == word; }

  Node statement() {
    if (skip("if")) return if_statement();
    if (skip("for")) return for_statement();
    if (skip("set")) return set_statement();
    if (skip("macro")) return macro_statement();
    if (skip("break")) return make(kBreak);
    if (skip("continue")) return make(kContinue);
    if (skip("filter")) return make(kOutput, "", filtered_capture("endfilter", true));
    if (skip("generation")) return make(kScope, "", body_until("endgeneration"));
    if (!skip("with")) refuse("the statement \"{:.80}\" is not supported here", name());
    Node scope = make(kScope);
    while (!sees("%}")) {
      const std::string variable = name();
      expect("=");
      adopt(scope, make(kKeyword, variable, expression()));
      skip(",");
    }
    adopt(scope, body_until("endwith"));
    return scope;
  }

  Node if_statement() {
    Node node = make(kIf);
    do {
      adopt(node, expressions(false));
      adopt(node, body_until("elif else endif"));
    } while (has_ended_with("elif"));
    if (has_ended_with("else")) {
      adopt(node, constant(true));
      adopt(node, body_until("endif"));
    }
    return node;
  }

  Node for_statement() {
    Node node = make(kFor, "", target());
    expect("in");
    adopt(node, expressions(false));
    adopt(node, skip("if") ? expression() : constant(true));
    adopt(node, body_until("else endfor"));
    adopt(node, has_ended_with("else") ? body_until("endfor") : make(kBlock));
    return node;
  }

  Node set_statement() {
    Node node = make(kSet, "", target());
    adopt(node, skip("=") ? expressions() : filtered_capture("endset", false));
    return node;
  }

  Node macro_statement() {
    Node node = make(kMacro, name());
    expect("(");
    list_until(")", [&] {
      const std::string parameter = name();
      adopt(node, make(kKeyword, parameter,
                       skip("=") ? expression() : constant(Value::undefined(parameter))));
    });
    adopt(node, body_until("endmacro"));
    return node;
  }

  // The filters are written before the block that they apply to.
  Node filtered_capture(std::string_view end, bool starts_with_filter) {
    std::vector<Node> filters;
    while (std::exchange(starts_with_filter, false) || skip("|")) filters.push_back(filter({}));
    Node node = make(kCapture, "", body_until(end));
    for (Node& each : filters) {
      each.depth = std::max(each.depth, node.depth + 1);
      if (each.depth > kMostDepth) refuse("it nests more than {} deep", kMostDepth);
      each.children.front() = std::move(node);
      node = std::move(each);
    }
    return node;
  }

  Node target() {
    const Nesting nesting;
    Node tuple = make(kTuple);
    do {
      if (!tuple.children.empty() && sees("in = )")) return tuple;
      const bool is_nested = skip("(");
      Node one = is_nested ? target() : make(kVariable, name());
      if (is_nested) expect(")");
      if (!is_nested && skip(".")) one = make(kAttribute, name(), std::move(one));
      if (tuple.children.empty() && !sees(",")) return one;
      adopt(tuple, std::move(one));
    } while (skip(","));
    return tuple;
  }

  // One, or a tuple without its brackets.
  Node expressions(bool takes_if = true) {
    Node first = takes_if ? expression() : disjunction();
    if (!sees(",")) return first;
    Node tuple = make(kTuple, "", std::move(first));
    while (skip(",") && !sees(") }} %}")) adopt(tuple, takes_if ? expression() : disjunction());
    return tuple;
  }

  Node expression() {
    const Nesting nesting;
    Node node = disjunction();
    while (skip("if")) {
      node = make(kChoice, "", disjunction(), std::move(node));
      adopt(node, skip("else") ? expression() : constant({}));
    }
    return node;
  }

  Node disjunction() {
    Node node = conjunction();
    while (skip("or")) node = make(kOr, "", std::move(node), conjunction());
    return node;
  }

  Node conjunction() {
    Node node = negation();
    while (skip("and")) node = make(kAnd, "", std::move(node), negation());
    return node;
  }

  Node negation() {
    if (!skip("not")) return comparison();
    const Nesting nesting;
    return make(kNot, "", negation());
  }

  std::string_view comparator() {
    if (sees("not") && next(1).spelling == "in") {
      at_ += 2;
      return "not in";
    }
    return skip("== != < <= > >= in") ? lexemes_[at_ - 1].spelling : "";
  }

  // a < b < c means a < b and b < c, so b is read twice.
  Node comparison() {
    Node node = arithmetic(0);
    size_t middle = 0;
    for (std::string_view sign; !(sign = comparator()).empty();) {
      const size_t start = at_;
      if (middle == 0) {
        node = make(kOperator, sign, std::move(node), arithmetic(0));
      } else {
        at_ = middle;
        Node left = arithmetic(0);
        at_ = start;
        node =
            make(kAnd, "", std::move(node), make(kOperator, sign, std::move(left), arithmetic(0)));
      }
      middle = start;
    }
    return node;
  }

  Node arithmetic(size_t level) {
    if (level == kArithmeticLevels.size()) return with_filters(signed_operand());
    Node node = arithmetic(level + 1);
    while (skip(kArithmeticLevels[level])) {
      const std::string_view sign = lexemes_[at_ - 1].spelling;
      node = make(kOperator, sign, std::move(node), arithmetic(level + 1));
    }
    return node;
  }

  Node signed_operand() {
    if (!skip("+ -")) return with_suffixes(primary());
    const Nesting nesting;
    const int64_t factor = has_ended_with("-") ? -1 : 1;
    return make(kOperator, "*", make(kOperator, "+", constant(int64_t{0}), signed_operand()),
                constant(factor));
  }

  Node primary() {
    spend(sizeof(Node));
    if (next().kind == Lexeme::Kind::kConstant) {
      const Value first = lexemes_[at_++].value;
      if (!first.is_string()) return constant(first);
      Text text = first.text().part(0);
      while (next().kind == Lexeme::Kind::kConstant) text += lexemes_[at_++].value.text();
      return constant(std::move(text));
    }
    if (skip("true True")) return constant(true);
    if (skip("false False")) return constant(false);
    if (skip("none None")) return constant(nullptr);
    if (skip("(")) {
      Node node = sees(")") ? make(kTuple) : expressions();
      expect(")");
      return node;
    }
    if (!skip("[ {")) return make(kVariable, name());
    Node node = make(has_ended_with("[") ? kList : kDict);
    list_until(node.kind == kList ? "]" : "}", [&] {
      adopt(node, expression());
      if (node.kind == kList) return;
      expect(":");
      adopt(node, expression());
    });
    return node;
  }

  Node with_suffixes(Node node) {
    while (sees(". [ (")) {
      if (sees("(")) {
        node = with_arguments(make(kCall, "", std::move(node)));
      } else if (skip("[")) {
        node = subscript(std::move(node));
      } else if (skip(".") && next().kind == Lexeme::Kind::kConstant) {
        node = make(kItem, "", std::move(node), primary());
      } else {
        node = make(kAttribute, name(), std::move(node));
      }
    }
    return node;
  }

  Node subscript(Node object) {
    const auto bound = [&] { return sees(": ]") ? constant(nullptr) : expression(); };
    Node node = make(kItem, "", std::move(object), bound());
    if (skip(":")) {
      node.kind = kSlice;
      adopt(node, bound());
      adopt(node, skip(":") ? bound() : constant(nullptr));
    }
    expect("]");
    return node;
  }

  Node with_arguments(Node node) {
    if (!skip("(")) return node;
    list_until(")", [&] {
      if (skip("* **")) {
        const std::string_view stars = lexemes_[at_ - 1].spelling;
        return adopt(node, make(kSpread, stars, expression()));
      }
      if (next(1).spelling != "=") return adopt(node, expression());
      const std::string keyword = name();
      expect("=");
      adopt(node, make(kKeyword, keyword, expression()));
    });
    return node;
  }

  Node filter(Node value) { return with_arguments(make(kFilter, name(), std::move(value))); }

  Node test(Node value) {
    const bool is_negated = skip("not");
    Node node = make(kTest, name(), std::move(value));
    if (sees("(")) {
      node = with_arguments(std::move(node));
    } else if ((next().kind != Lexeme::Kind::kSymbol || sees("[ {")) && !sees("else or and")) {
      adopt(node, with_suffixes(primary()));
    }
    return is_negated ? make(kNot, "", std::move(node)) : std::move(node);
  }

  Node with_filters(Node node) {
    while (skip("| is")) {
      node = has_ended_with("|") ? filter(std::move(node)) : test(std::move(node));
    }
    return node;
  }

  std::vector<Lexeme> lexemes_;
  size_t at_ = 0;
};

}  // namespace

Node parse_template(std::string_view source) {
  const Budget budget;
  const std::string text = with_plain_line_ends(source);
  return Parser(text).run();
}

}  // namespace kconv::jinja
