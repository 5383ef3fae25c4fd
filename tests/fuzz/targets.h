// What the fuzzers run, and the ordinary tests replay. See docs/limits.md.
#pragma once

#include <span>
#include <string>
#include <string_view>

namespace kconv {

struct FuzzTarget {
  std::string_view name;
  // The input is this file, but that a line "==> NAME <==" starts another.
  std::string_view first_file;
  // Repairs what no mutation could get right, such as a checksum. May be null.
  void (*mend)(std::string_view name, std::string& contents);
  void (*read)(const std::string& folder);

  // Puts the input's files in the folder, in place of any others, and reads them. Returns the
  // reader's refusal, or nothing if there was none. Whatever is thrown is a finding.
  std::string run(std::string_view input, const std::string& folder) const;
};

std::span<const FuzzTarget> fuzz_targets();

}  // namespace kconv
