#include "formats/text_decoder.h"

#include <unicode/ucnv.h>

#include <algorithm>
#include <array>
#include <utility>

#include "quant/error.h"

namespace kconv {

struct TextDecoder::Converters {
  // Takes any byte-order mark off `bytes`.
  Converters(std::string_view& bytes, TextMode mode) {
    const bool is_file = mode != TextMode::kGenerated;
    int32_t mark_bytes = 0;
    const std::string start(bytes.substr(0, 8));
    const char* marked = ucnv_detectUnicodeSignature(
        start.data(), static_cast<int32_t>(start.size()), &mark_bytes, &status);
    // UTF-7's mark, "+/v8", is also how a plain text may start.
    if (is_file && marked != nullptr && std::string_view(marked) != "UTF-7") {
      encoding = marked;
      bytes.remove_prefix(static_cast<size_t>(mark_bytes));
    }
    status = U_ZERO_ERROR;
    from.adoptInstead(ucnv_open(encoding, &status));
    to.adoptInstead(ucnv_open("UTF-8", &status));
    ucnv_setToUCallBack(from.getAlias(),
                        is_file ? UCNV_TO_U_CALLBACK_STOP : UCNV_TO_U_CALLBACK_SUBSTITUTE, nullptr,
                        nullptr, nullptr, &status);
  }

  // As much as fits in `block`. `status` tells why it stopped.
  std::string_view convert(std::string_view& bytes, bool is_last) {
    if (status == U_BUFFER_OVERFLOW_ERROR) status = U_ZERO_ERROR;
    const char* start = bytes.empty() ? "" : bytes.data();
    const char* source = start;
    char* target = block.data();
    ucnv_convertEx(to.getAlias(), from.getAlias(), &target, block.data() + block.size(), &source,
                   start + bytes.size(), pivot.data(), &pivot_source, &pivot_target,
                   pivot.data() + pivot.size(), UBool{0}, static_cast<UBool>(is_last), &status);
    bytes.remove_prefix(static_cast<size_t>(source - start));
    return {block.data(), target};
  }

  const char* encoding = "UTF-8";
  UErrorCode status = U_ZERO_ERROR;
  icu::LocalUConverterPointer from, to;
  std::array<char, 16384> block{};
  std::array<UChar, 1024> pivot{};
  UChar* pivot_source = pivot.data();
  UChar* pivot_target = pivot.data();
};

TextDecoder::TextDecoder(std::string origin, TextMode mode)
    : origin_(std::move(origin)), mode_(mode) {}

TextDecoder::~TextDecoder() = default;

void TextDecoder::decode(std::string_view bytes, bool is_last, std::string& text) {
  if (!converters_) {
    const bool is_file = mode_ != TextMode::kGenerated;
    // A pipe may give a byte-order mark in parts. No mark has a line break.
    if (!start_.empty() || bytes.size() < 4) bytes = start_.append(bytes);
    if (is_file && bytes.size() < 4 && !is_last && !bytes.ends_with('\n')) return;
    converters_ = std::make_unique<Converters>(bytes, mode_);
  }
  do {
    append(converters_->convert(bytes, is_last), text);
  } while (converters_->status == U_BUFFER_OVERFLOW_ERROR);
  if (converters_->status == U_MEMORY_ALLOCATION_ERROR) throw std::bad_alloc();
  if (converters_->status > U_ZERO_ERROR) {
    // The lines just before the fault are still in the pivot.
    converters_->status = U_ZERO_ERROR;
    bytes = {};
    append(converters_->convert(bytes, false), text);
    refuse(fmt::format("is not {} text", converters_->encoding));
  }
}

void TextDecoder::append(std::string_view decoded, std::string& text) {
  const bool is_plain = mode_ == TextMode::kPlain;
  const size_t nul = is_plain ? decoded.find('\0') : std::string_view::npos;
  decoded = decoded.substr(0, nul);
  const size_t start = text.size();
  while (!decoded.empty()) {
    if (follows_return_ && decoded.starts_with('\n')) decoded.remove_prefix(1);
    const size_t end = is_plain ? decoded.find('\r') : std::string_view::npos;
    follows_return_ = end != std::string_view::npos;
    text += decoded.substr(0, end);
    if (follows_return_) text += '\n';
    decoded.remove_prefix(follows_return_ ? end + 1 : decoded.size());
  }
  line_ += std::ranges::count(std::string_view(text).substr(start), '\n');
  if (nul != std::string_view::npos) {
    refuse("has a NUL, as in a binary file or unmarked UTF-16, and so is not UTF-8 text");
  }
}

void TextDecoder::refuse(std::string_view cause) const {
  fail_input("{}: line {} {}; save the text as UTF-8, or get it again if it is damaged", origin_,
             line_, cause);
}

std::string decode_text(std::string_view bytes, const std::string& origin) {
  std::string text;
  text.reserve(bytes.size());
  TextDecoder(origin).decode(bytes, true, text);
  return text;
}

}  // namespace kconv
