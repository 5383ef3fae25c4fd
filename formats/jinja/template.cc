#include "formats/jinja/template.h"

#include <algorithm>
#include <array>
#include <ctime>
#include <deque>

#include "formats/jinja/library.h"
#include "formats/jinja/operators.h"
#include "formats/jinja/printing.h"
#include "formats/vocabulary/plain_text.h"

namespace kconv::jinja {
namespace {

// A macro keeps the scope that it was defined in.
struct Scope {
  std::shared_ptr<const Scope> outer;
  Variables variables;

  void set(const std::string& name, Value value) {
    spend(4 * kStepBytes + name.size());
    variables.insert_or_assign(name, std::move(value));
  }

  Value get(std::string_view name) const {
    spend(name.size());
    const auto found = variables.find(name);
    if (found != variables.end()) return found->second;
    return outer ? outer->get(name) : Value::undefined(name);
  }
};
using ScopePtr = std::shared_ptr<Scope>;

ScopePtr scope_within(const ScopePtr& outer) { return std::make_shared<Scope>(Scope{outer, {}}); }

Value range(const Arguments& a) {
  constexpr size_t kLongest = 100'000;  // as in Jinja's sandbox
  const bool has_start = a.positional.size() > 1;
  const int64_t stop = a.get(has_start ? 1 : 0, "").integer();
  const int64_t step = a.get(2, "", int64_t{1}).integer();
  if (step == 0) refuse("a range's step is zero");
  List items;
  for (int64_t i = has_start ? a.get(0, "").integer() : 0; step > 0 ? i < stop : i > stop;) {
    if (items.size() == kLongest) refuse("a range has more than {} items", kLongest);
    items.emplace_back(i);
    if (__builtin_add_overflow(i, step, &i)) break;
  }
  return items;
}

Value dict(const Arguments& a) {
  const Value first = a.get(0, "", List());
  List members;
  for (const Value& pair : first.is(Value::Kind::kDict) ? pairs_of(first) : first.elements()) {
    if (pair.length() != 2) refuse("a dict is made of pairs");
    set_member(members, pair.elements()[0], pair.elements()[1]);
  }
  for (size_t i = 0; i < a.named.size(); i += 2) set_member(members, a.named[i], a.named[i + 1]);
  return {members, Value::Kind::kDict};
}

Value strftime_now(const Arguments& a) {
  const Value format = a.get(0, "format");
  const std::string pattern(text_of(format).bytes());
  const std::time_t now = std::time(nullptr);
  std::tm local{};
  std::array<char, 1024> text{};
  const size_t size =
      std::strftime(text.data(), text.size(), pattern.c_str(), ::localtime_r(&now, &local));
  return Text({text.data(), size}, format.text().has_input());
}

Value raise_exception(const Arguments& a) {
  refuse("{:.500}", text_of(a.get(0, "message")).bytes());
}

Value loop_state(const List& items, size_t at) {
  const auto index = static_cast<int64_t>(at);
  const auto length = static_cast<int64_t>(items.size());
  static const std::array<Value, 11> names{Text("last"),      Text("index0"),   Text("first"),
                                           Text("index"),     Text("length"),   Text("revindex"),
                                           Text("revindex0"), Text("previtem"), Text("nextitem"),
                                           Text("depth"),     Text("depth0")};
  const std::array<Value, names.size()> values{index + 1 == length,
                                               index,
                                               index == 0,
                                               index + 1,
                                               length,
                                               length - index,
                                               length - index - 1,
                                               at > 0 ? items[at - 1] : Value(),
                                               at + 1 < items.size() ? items[at + 1] : Value(),
                                               int64_t{1},
                                               int64_t{0}};
  List members;
  for (size_t i = 0; i < names.size(); ++i) members.insert(members.end(), {names[i], values[i]});
  return {members, Value::Kind::kDict};
}

// Whether it uses "loop" for more than where it has been.
bool looks_ahead(const Node& node) {
  spend(1);
  if (node.kind == Node::Kind::kAttribute && has_word("first index index0 previtem", node.name)) {
    return false;
  }
  return (node.kind == Node::Kind::kVariable && node.name == "loop") ||
         std::ranges::any_of(node.children, looks_ahead);
}

class Renderer {
  using enum Node::Kind;

 public:
  Text run(const Node& root, const Variables& variables) {
    const ScopePtr globals = std::make_shared<Scope>(Scope{nullptr, variables});
    const auto define = [&](const char* name, Function function) {
      globals->variables.emplace(name, own(std::move(function)));
    };
    define("dict", dict);
    define("range", range);
    define("raise_exception", raise_exception);
    define("strftime_now", strftime_now);
    define("namespace",
           [&](const Arguments& a) { return Value(&namespaces_.emplace_back(dict(a).items())); });
    try {
      return capture(root, globals);
    } catch (TemplateError& error) {
      error.line = line_;
      throw;
    }
  }

 private:
  Value own(Function function) {
    spend(8 * kStepBytes);
    return Value(&functions_.emplace_back(std::move(function)));
  }

  Text capture(const Node& block, const ScopePtr& outer) {
    Text out;
    if (execute(block, scope_within(outer), out) != kBlock) {
      refuse("it leaves a loop that is not there");
    }
    return out;
  }

  // Returns kBreak or kContinue if it ends with one, and otherwise kBlock.
  Node::Kind execute(const Node& node, const ScopePtr& scope, Text& out) {
    const Nesting nesting;
    const std::vector<Node>& children = node.children;
    switch (node.kind) {
      case kBlock:
        for (const Node& child : children) {
          if (const Node::Kind end = execute(child, scope, out); end != kBlock) return end;
        }
        break;
      case kScope: {
        const ScopePtr inner = scope_within(scope);
        for (const Node& keyword : std::span(children).first(children.size() - 1)) {
          inner->set(keyword.name, evaluate(keyword.children[0], scope));
        }
        return execute(children.back(), inner, out);
      }
      case kOutput:
        out += text_of(evaluate(children[0], scope));
        break;
      case kIf:
        for (size_t i = 0; i < children.size(); i += 2) {
          if (evaluate(children[i], scope).is_true()) return execute(children[i + 1], scope, out);
        }
        break;
      case kFor:
        return loop(node, scope, out);
      case kSet:
        assign(children[0], evaluate(children[1], scope), *scope);
        break;
      case kMacro:
        scope->set(node.name, own([this, &node, scope](const Arguments& a) {
                     return expand(node, scope, a);
                   }));
        break;
      default:
        return node.kind;
    }
    return kBlock;
  }

  Node::Kind loop(const Node& node, const ScopePtr& outer, Text& out) {
    const auto scope_for = [&](const Value& item) {
      ScopePtr scope = scope_within(outer);
      assign(node.children[0], item, *scope);
      return scope;
    };
    const Node& condition = node.children[2];
    const List all = evaluate(node.children[1], outer).elements();
    List items;
    size_t tried = 0;
    // The condition sees what earlier passes have set, unless the body needs to look ahead.
    const bool is_lazy = condition.kind != kConstant && !looks_ahead(node.children[3]);
    const auto has_item = [&](size_t index) {
      for (; tried < all.size() && (!is_lazy || items.size() <= index); ++tried) {
        if (condition.constant.is_true() || evaluate(condition, scope_for(all[tried])).is_true()) {
          items.push_back(all[tried]);
        }
      }
      return index < items.size();
    };
    // Jinja counts only a pass that reaches the end of the body.
    bool has_passed = false;
    for (size_t i = 0; has_item(i); ++i) {
      const ScopePtr scope = scope_for(items[i]);
      scope->set("loop", loop_state(items, i));
      const Node::Kind end = execute(node.children[3], scope, out);
      if (end == kBreak) break;
      has_passed |= end == kBlock;
    }
    return has_passed ? kBlock : execute(node.children[4], scope_within(outer), out);
  }

  static void assign(const Node& target, const Value& value, Scope& scope) {
    if (target.kind == kVariable) return scope.set(target.name, value);
    if (target.kind == kAttribute) {
      return set_member(scope.get(target.children[0].name).attributes(), Text(target.name), value);
    }
    const List items = value.elements();
    if (items.size() != target.children.size()) {
      refuse("{} values are unpacked into {} names", items.size(), target.children.size());
    }
    for (size_t i = 0; i < items.size(); ++i) assign(target.children[i], items[i], scope);
  }

  Value expand(const Node& macro, const ScopePtr& outer, const Arguments& arguments) {
    const ScopePtr scope = scope_within(outer);
    const size_t count = macro.children.size() - 1;
    const Value named(arguments.named, Value::Kind::kDict);
    size_t used = 0;
    for (size_t i = 0; i < count; ++i) {
      const Node& parameter = macro.children[i];
      const Value* given = i < arguments.positional.size() ? &arguments.positional[i]
                                                           : named.find(Text(parameter.name));
      used += given != nullptr ? 1 : 0;
      scope->set(parameter.name,
                 given != nullptr ? *given : evaluate(parameter.children[0], scope));
    }
    if (used != arguments.positional.size() + named.length()) {
      refuse("the macro \"{:.80}\" is given an argument that it does not name", macro.name);
    }
    return capture(macro.children.back(), scope);
  }

  Arguments evaluate_all(std::span<const Node> nodes, const ScopePtr& scope) {
    Arguments result;
    for (const Node& node : nodes) {
      if (node.kind == kKeyword) {
        set_member(result.named, Text(node.name), evaluate(node.children[0], scope));
      } else if (node.kind == kSpread && node.name == "*") {
        std::ranges::copy(evaluate(node.children[0], scope).elements(),
                          std::back_inserter(result.positional));
      } else if (node.kind == kSpread) {
        for (const Value& pair : pairs_of(evaluate(node.children[0], scope))) {
          set_member(result.named, pair.items()[0], pair.items()[1]);
        }
      } else {
        result.positional.push_back(evaluate(node, scope));
      }
    }
    return result;
  }

  Value evaluate(const Node& node, const ScopePtr& scope) {
    const Nesting nesting;
    line_ = node.line;
    const auto child = [&](size_t i) { return evaluate(node.children[i], scope); };
    switch (node.kind) {
      case kConstant:
        return node.constant;
      case kVariable:
        return scope->get(node.name);
      case kNot:
        return !child(0).is_true();
      case kAnd:
      case kOr: {
        const Value left = child(0);
        return left.is_true() == (node.kind == kOr) ? left : child(1);
      }
      case kChoice:
        return child(child(0).is_true() ? 1 : 2);
      case kCapture:
        return capture(node.children[0], scope);
      default:
        return apply(node, evaluate_all(node.children, scope));
    }
  }

  // For a node that needs all of its children's values.
  static Value apply(const Node& node, const Arguments& all) {
    const List& values = all.positional;
    switch (node.kind) {
      case kList:
      case kTuple:
        return {values, node.kind == kList ? Value::Kind::kList : Value::Kind::kTuple};
      case kDict: {
        List members;
        for (size_t i = 0; i < values.size(); i += 2) set_member(members, values[i], values[i + 1]);
        return {members, Value::Kind::kDict};
      }
      case kAttribute:
        return attribute_of(values[0], node.name);
      case kItem:
        return item_of(values[0], values[1]);
      case kSlice:
        return slice_of(values[0], values[1], values[2], values[3]);
      case kFilter:
        return apply_filter(node.name, values[0], all.after(1));
      case kTest:
        return passes_test(node.name, values[0], all.after(1));
      case kCall:
        if (!values[0].is(Value::Kind::kMethod)) return values[0].function()(all.after(1));
        return call_method(values[0].items()[0], values[0].items()[1].text().bytes(), all.after(1));
      default:
        return apply_operator(node.name, values[0], values[1]);
    }
  }

  std::deque<List> namespaces_;
  std::deque<Function> functions_;
  size_t line_ = 0;
};

}  // namespace

Text Template::render(const Variables& variables) const {
  const Budget budget;
  return Renderer().run(root_, variables);
}

}  // namespace kconv::jinja
