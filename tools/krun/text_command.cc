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
  add_flag("--force", "Replace an output that exists; never a model", force_);
  add_device_options();
}

std::unique_ptr<Backend> TextCommand::open_streaming_backend(size_t store_count) {
  store_options().cache_bytes =
      std::min(store_options().cache_bytes, memory_.share_bytes() / store_count);
  backend_options().is_streamed = true;
  backend_options().kept_bytes = memory_.share_bytes();
  std::unique_ptr<Backend> backend = open_backend();
  if (memory_.is_firm) opening_guard_.emplace(memory_.bytes, "raise it, or leave it out");
  return backend;
}

void TextCommand::check_length(const LoadedModel& loaded, size_t length) const {
  if (length_ != 0 && length_ != length) {
    fail_usage("--ctx-size: the base was saved with chunks of {} tokens; leave it out", length);
  }
  if (length <= trained_context(loaded.model()) && length >= Chunks::kShortest) return;
  fail_usage("{}: has a context of {} tokens, too few for chunks of {}; lower --ctx-size",
             loaded.origin(), trained_context(loaded.model()), length);
}

std::string TextCommand::text_name() const {
  if (!has_text()) return "the bundled text";
  return text_path().empty() ? "--prompt" : text_path();
}

size_t TextCommand::chunk_length(const LoadedModel& loaded) const {
  const size_t length =
      length_ != 0 ? length_ : std::min<size_t>(512, trained_context(loaded.model()));
  check_length(loaded, length);
  return length;
}

void TextCommand::open_text() {
  if (has_text() && !text_path().empty()) text_file_.emplace(text_path());
}

void TextCommand::check_room_for(std::span<const ChunkCutter> cutters) const {
  // A list that grows is held twice for a moment, and the next part of the text has tokens too.
  uint64_t needed = peak_resident_bytes() + 16 * kMiB * cutters.size();
  for (const ChunkCutter& cutter : cutters) needed += cutter.token_bytes();
  if (!memory_.is_firm || needed <= memory_.bytes || cutters.front().token_bytes() < kMiB) return;
  fail_usage(
      "--max-memory: {} bytes have no room for the tokens of {}; raise it, or take a part of the "
      "text with --chunks",
      memory_.bytes, text_name());
}

std::vector<Chunks> TextCommand::cut_text(std::span<const Tokenizer* const> tokenizers,
                                          size_t length, size_t most) {
  opening_guard_.reset();
  std::vector<ChunkCutter> cutters;
  for (const Tokenizer* tokenizer : tokenizers) cutters.emplace_back(*tokenizer, length, most);
  std::string part =
      text_file_ ? "" : decode_text(prompt().value_or(std::string(kBundledText)), "--prompt");
  do {
    for (ChunkCutter& cutter : cutters) cutter.add(part);
    part.clear();
    if (std::ranges::all_of(cutters, &ChunkCutter::is_full)) break;
    check_room_for(cutters);
  } while (text_file_ && text_file_->read_more(part));
  text_file_.reset();

  std::vector<Chunks> cuts;
  for (ChunkCutter& cutter : cutters) cuts.push_back(cutter.finish());
  return cuts;
}

void TextCommand::refuse_if_empty(const Chunks& chunks) const {
  if (!chunks.tokens.empty()) return;
  fail_input(
      "{}: is shorter than one chunk of {} tokens; give a longer text with --file, or lower "
      "--ctx-size",
      text_name(), chunks.length);
}

Chunks TextCommand::cut_text(const LoadedModel& loaded, const Tokenizer& tokenizer) {
  Chunks chunks =
      std::move(cut_text(std::array{&tokenizer}, chunk_length(loaded), most_chunks_).front());
  refuse_if_empty(chunks);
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
