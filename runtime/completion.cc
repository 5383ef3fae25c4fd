#include "runtime/completion.h"

#include <algorithm>
#include <utility>

#include "runtime/chat/reply_reader.h"
#include "runtime/tokenizer/text_stream.h"

namespace kconv {
namespace {

// At least one token must be left to feed, for its logits.
bool extends(std::span<const Token> prompt, std::span<const Token> held) {
  return prompt.size() > held.size() && std::ranges::equal(prompt.first(held.size()), held);
}

// The space that SentencePiece puts before a text is no part of it.
bool starts_with_prefix(const Tokenizer& tokenizer, const CompletionRequest& request) {
  const auto is_silent = [&](Token token) { return tokenizer.bytes_of(token).empty(); };
  return tokenizer.vocabulary().space_prefix != SpacePrefix::kNone &&
         (request.prompt.reply || std::ranges::all_of(request.prompt.tokens, is_silent));
}

}  // namespace

Completion complete(Sequence& sequence, const Tokenizer& tokenizer,
                    const CompletionRequest& request, const TextSink& sink) {
  const std::span<const Token> prompt = request.prompt.tokens;
  if (!extends(prompt, sequence.tokens())) sequence.reset();
  Completion result{.cached_tokens = sequence.tokens().size()};

  TextStream text(request.stop_texts);
  TextStream reasoning;
  const auto deliver = [&](const std::string& piece, bool is_reasoning) {
    (is_reasoning ? result.reasoning : result.text) += piece;
    if (sink && !piece.empty()) sink(piece, is_reasoning);
  };

  GenerationOptions options = request.options;
  options.is_cancelled = [&] {
    return text.has_stopped() || (request.options.is_cancelled && request.options.is_cancelled());
  };
  std::optional<ReplyReader> reader;
  if (const std::optional<ReplyMarkup>& reply = request.prompt.reply) {
    options.end_token = reply->end_of_turn;
    reader.emplace(tokenizer, *reply);
  }
  bool drops_space = starts_with_prefix(tokenizer, request);
  const auto take = [&](Token token) {
    result.tokens.push_back(token);
    std::string_view bytes = reader ? reader->read(token) : tokenizer.bytes_of(token);
    if (!bytes.empty() && std::exchange(drops_space, false) && bytes.starts_with(' ')) {
      bytes.remove_prefix(1);
    }
    if (reader && reader->is_reasoning()) {
      deliver(reasoning.add(bytes), true);
    } else {
      deliver(reasoning.finish(), true);
      deliver(text.add(bytes), false);
    }
  };
  result.reason =
      generate(sequence, tokenizer, prompt.subspan(result.cached_tokens), options, take);
  deliver(reasoning.finish(), true);
  deliver(text.finish(), false);
  if (text.has_stopped()) result.reason = StopReason::kStopText;
  return result;
}

}  // namespace kconv
