#pragma once

#include <memory>
#include <string_view>
#include <vector>

struct pcre2_real_code_8;

namespace kconv {

// A regular expression over UTF-8. Safe to share between threads.
class Pattern {
 public:
  explicit Pattern(std::string_view written);

  // Appends the matches and the text between them, in order. Invalid UTF-8 matches nothing.
  void split(std::string_view text, std::vector<std::string_view>& pieces) const {
    cut(text, true, pieces);
  }
  std::vector<std::string_view> matches(std::string_view text) const;

 private:
  void cut(std::string_view text, bool keeps_gaps, std::vector<std::string_view>& pieces) const;

  std::shared_ptr<pcre2_real_code_8> code_;
};

}  // namespace kconv
