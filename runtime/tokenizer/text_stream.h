#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "formats/text_decoder.h"

namespace kconv {

// Turns the bytes of tokens into text that can be shown at once: whole UTF-8 characters, U+FFFD for
// bytes that can never be one, and nothing from a stop text on.
class TextStream {
 public:
  // The stop texts must be UTF-8, and not empty.
  explicit TextStream(std::vector<std::string> stop_texts = {})
      : stop_texts_(std::move(stop_texts)) {}

  // Holds back an unfinished character, and what may yet become a stop text.
  std::string add(std::string_view bytes);
  // What was held back.
  std::string finish();
  bool has_stopped() const { return has_stopped_; }

 private:
  std::string release(bool is_last);

  std::vector<std::string> stop_texts_;
  TextDecoder decoder_{"the reply", TextMode::kGenerated};
  std::string text_;
  bool has_stopped_ = false;
};

}  // namespace kconv
