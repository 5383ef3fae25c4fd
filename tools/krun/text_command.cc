#include "tools/krun/text_command.h"

#include "quant/error.h"
#include "runtime/eval/bundled_text.h"
#include "tools/terminal/units.h"

namespace kconv {

TextCommand::TextCommand(Description description, std::string_view about_text)
    : ModelCommand(description) {
  add_text_options(about_text);
  add({"-c,--ctx-size", "N", "Tokens in a chunk (default: 512)", [this](const std::string& text) {
         length_ = parse_count(text, INT32_MAX);
         if (length_ != 0 && length_ < Chunks::kShortest) {
           fail_usage("{} is too short; give {} or more", length_, Chunks::kShortest);
         }
       }});
  add({"--chunks", "N", "The most chunks to take; -1 for all (default)",
       [this](const std::string& text) {
         most_chunks_ = text == "-1" ? SIZE_MAX : parse_count(text);
         if (most_chunks_ == 0) fail_usage("is 0; give 1 or more");
       }});
  add({"--max-memory", "SIZE",
       "The most memory to use; with more, the weights are read fewer times (default: 4GiB, or "
       "what one chunk needs)",
       [this](const std::string& text) { memory_ = {parse_size(text), true}; }});
  add_flag("--force", "Replace an output that exists", force_);
  add_device_options();
}

std::unique_ptr<Backend> TextCommand::open_streaming_backend(size_t store_count) {
  store_options().cache_bytes =
      std::min(store_options().cache_bytes, memory_.share_bytes() / store_count);
  backend_options().is_streamed = true;
  backend_options().kept_bytes = memory_.share_bytes();
  return open_backend();
}

void TextCommand::check_length(const LoadedModel& loaded, size_t length) const {
  if (length_ != 0 && length_ != length) {
    fail_usage("--ctx-size: the base was saved with chunks of {} tokens; leave it out", length);
  }
  if (length <= trained_context(loaded.model()) && length >= Chunks::kShortest) return;
  fail_usage("{}: has a context of {} tokens, too few for chunks of {}; lower --ctx-size",
             loaded.origin(), trained_context(loaded.model()), length);
}

std::string TextCommand::text_name(const std::optional<std::string>& text) const {
  if (!text) return "the bundled text";
  return text_path().empty() ? "--prompt" : text_path();
}

Chunks TextCommand::cut_text(const LoadedModel& loaded, const Tokenizer& tokenizer,
                             const std::optional<std::string>& text, size_t usual_length) const {
  const size_t length =
      length_ != 0 ? length_ : std::min(usual_length, trained_context(loaded.model()));
  check_length(loaded, length);
  Chunks chunks = cut_into_chunks(tokenizer, text ? *text : kBundledText, length, most_chunks_);
  if (chunks.tokens.empty()) {
    fail_input(
        "{}: is shorter than one chunk of {} tokens; give a longer text with --file, or lower "
        "--ctx-size",
        text_name(text), length);
  }
  return chunks;
}

std::string TextCommand::describe(const Chunks& chunks, size_t batches) {
  return fmt::format("{} of {} tokens, in {} {}", format_plural(chunks.count(), "chunk"),
                     format_count(chunks.length), batches, batches == 1 ? "batch" : "batches");
}

void TextCommand::add_chunks(JsonWriter& document, const Chunks& chunks, size_t batches) {
  document.member("chunks", chunks.count())
      .member("chunk_tokens", chunks.length)
      .member("batches", batches);
}

}  // namespace kconv
