// A template as a tree.
#pragma once

#include "formats/jinja/value.h"

namespace kconv::jinja {

struct Node {
  // Each comment lists the children.
  enum class Kind : uint8_t {
    kConstant,
    kVariable,
    kList,       // the items
    kTuple,      // the same
    kDict,       // a key, its value, ...
    kAttribute,  // the object
    kItem,       // the object, the key
    kSlice,      // the object, start, stop, step
    kCall,       // the function, the arguments
    kFilter,     // the value, the arguments
    kTest,       // the same
    kKeyword,    // the value of an argument, a parameter's default, or a name that "with" sets
    kSpread,     // the list or dict of arguments after a * or **
    kOperator,   // left, right
    kNot,        // the operand
    kAnd,        // left, right
    kOr,         // the same
    kChoice,     // the condition, the value if it holds, the value otherwise
    kCapture,    // a block, whose output is the value

    kBlock,   // the statements
    kScope,   // any keywords, a block
    kOutput,  // the value
    kIf,      // a condition, its block, ...
    kFor,     // the target, the list, the condition, the body, the block for no items
    kSet,     // the target, the value
    kMacro,   // a keyword for each parameter, the body
    kBreak,
    kContinue,
  };

  Kind kind = Kind::kConstant;
  std::string name;  // of a variable, attribute, filter, test, keyword, operator or macro
  std::vector<Node> children;
  Value constant;
  size_t line = 0;
  size_t depth = 0;
};

Node parse_template(std::string_view source);

}  // namespace kconv::jinja
