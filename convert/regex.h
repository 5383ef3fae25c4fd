#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

struct pcre2_real_code_8;

namespace kconv {

// A pattern for tensor names, in Perl's syntax, which is Python's too. Safe to share.
class Regex {
 public:
  enum class Mode : uint8_t { kAnywhereInEitherCase, kAtStart };

  Regex() = default;
  Regex(std::string_view pattern, Mode mode);

  // Empty if the pattern is well formed.
  const std::string& fault() const { return fault_; }
  // Empty if finding out takes too long.
  std::optional<bool> matches(std::string_view name) const;

 private:
  std::shared_ptr<pcre2_real_code_8> code_;
  std::string fault_;
};

}  // namespace kconv
