#include "runtime/chat/chat.h"

#include "convert/models/kimi_k3.h"
#include "formats/vocabulary/plain_text.h"
#include "quant/error.h"
#include "runtime/chat/kimi_k3.h"

namespace kconv {
namespace {

using jinja::Text;
using jinja::Value;

std::string_view template_of(const Tokenizer& tokenizer) {
  const auto& templates = tokenizer.vocabulary().chat_templates;
  const auto found = templates.find("default");
  return found == templates.end() ? std::string_view() : found->second;
}

// A role is one of ours, and some templates make a marker of it.
Value value_of(const Message& message) {
  jinja::List members{Text("role"), Text(message.role), Text("content"),
                      Text(message.content, true)};
  for (const auto& [key, text] :
       {std::pair{"name", &message.name}, {"reasoning_content", &message.reasoning}}) {
    if (!text->empty()) members.insert(members.end(), {Text(key), Text(*text, true)});
  }
  return {members, Value::Kind::kDict};
}

// What the template wrote after the last of the messages' text.
std::string_view closing_of(const Text& text) {
  size_t start = text.size();
  while (start > 0 && !text.is_input(start - 1)) --start;
  return text.bytes().substr(start);
}

bool is_blank(std::string_view text) { return Text(text).stripped(true, true).size() == 0; }

}  // namespace

Chat::Chat(const Tokenizer& tokenizer, const ChatOptions& options)
    : tokenizer_(tokenizer), format_(options.format), thinks_(options.thinks) {
  std::string_view source = format_ == nullptr ? template_of(tokenizer) : "";
  if (format_ == nullptr && source.empty() &&
      tokenizer.vocabulary().chat_templates.contains("default")) {
    fail_input("{}: its chat template is empty; download it again, or give --chat-template {}",
               tokenizer.origin(), chat_format_names());
  }
  if (format_ == nullptr) format_ = recognise_chat_format(tokenizer, source);
  if (format_ == nullptr && source.empty()) {
    fail_input(
        "{}: has no chat template, nor the tokens of a known chat format; write the prompt out "
        "without --chat, or give --chat-template {}",
        tokenizer.origin(), chat_format_names());
  }
  if (format_ != nullptr && !format_->missing_marker(tokenizer).empty()) {
    fail_usage("--chat-template: {} needs the token {}, which {} lacks; choose another format",
               format_->name, format_->missing_marker(tokenizer), tokenizer.origin());
  }
  for (std::string_view rest = format_ != nullptr ? format_->markers : ""; !rest.empty();) {
    if (const std::optional<Token> id = tokenizer.find_added(take_word(rest))) markers_.insert(*id);
  }
  // kconv's own template for it stands for that code.
  if (has_tags() && (source.empty() || source == kKimiK3ChatTemplate)) {
    end_of_turn_ = tokenizer.find_added(kimi_k3::kEnd);
    return;
  }

  const Vocabulary& vocabulary = tokenizer.vocabulary();
  variables_ = {{"tools", nullptr}, {"documents", nullptr}};
  for (const std::string kind : {"bos", "eos"}) {
    const std::optional<Token> id = tokenizer.find_special(kind);
    if (id) variables_[kind + "_token"] = Text(vocabulary.tokens[*id]);
  }
  if (source.empty()) {
    source = format_->source;
    variables_["adds_bos"] = vocabulary.adds_bos;
    variables_["has_think_token"] = tokenizer.find_added(kThinkStart).has_value();
    variables_["is_sentence_piece"] = vocabulary.is_sentence_piece();
  }
  try {
    template_.emplace(source);
  } catch (const jinja::TemplateError& error) {
    fail_input(
        "{}: line {} of its chat template cannot be read: {}; mend it, or give "
        "--chat-template {}",
        tokenizer.origin(), error.line, error.what(), chat_format_names());
  }
  study_template();
}

Text Chat::render(std::span<const Message> messages, std::optional<bool> thinks,
                  bool asks_for_reply) const {
  jinja::List list;
  for (const Message& message : messages) list.push_back(value_of(message));
  jinja::Variables variables = variables_;
  variables["messages"] = std::move(list);
  variables["add_generation_prompt"] = asks_for_reply;
  // Qwen's name for the switch, and DeepSeek's and Kimi's.
  if (thinks) variables["enable_thinking"] = variables["thinking"] = *thinks;
  return template_ ? template_->render(variables) : Text();
}

Text Chat::try_out(std::span<const Message> messages, std::optional<bool> thinks,
                   bool asks_for_reply) const {
  try {
    return render(messages, thinks, asks_for_reply);
  } catch (const jinja::TemplateError&) {
    return {};
  }
}

// A short conversation shows the template's markers, its end of a turn, and any switch.
void Chat::study_template() {
  const std::array<Message, 3> all{{{kSystemRole, "A"}, {kUserRole, "B"}, {kAssistantRole, "C"}}};
  const std::span<const Message> exchange = std::span(all).subspan(1);
  const Vocabulary& vocabulary = tokenizer_.vocabulary();
  // Some converters type markers as user-defined, which is otherwise recognised in any text.
  for (const Text& text : {try_out(all, thinks_, true), try_out(exchange, thinks_, true)}) {
    for (const Token id : tokenizer_.encode(text.bytes())) {
      const std::string& spelling = vocabulary.tokens[id];
      if (vocabulary.types[id] == kUserDefinedToken &&
          spelling.find_first_of("<>[]{}|#") != std::string::npos && spelling != kThinkStart &&
          spelling != kThinkEnd) {
        markers_.insert(id);
      }
    }
  }

  // Some other formats close their reasoning with the same marker, so their end tokens must do.
  const Text finished = format_ != nullptr ? try_out(exchange, thinks_, false) : Text();
  for (const Token id : tokenizer_.encode(closing_of(finished))) {
    const bool is_marker = vocabulary.types[id] == kControlToken || markers_.contains(id);
    if (is_marker && finished.has_input()) end_of_turn_ = id;
    if (is_marker || !is_blank(vocabulary.tokens[id])) break;
  }
  if (has_tags()) end_of_turn_ = tokenizer_.find_added(kimi_k3::kEnd);

  if (thinks_ && try_out(exchange.first(1), true, true).bytes() ==
                     try_out(exchange.first(1), false, true).bytes()) {
    fail_usage("--reasoning: {} has no known switch for it; leave it out", tokenizer_.origin());
  }
}

ChatPrompt Chat::prompt(std::span<const Message> messages, std::string_view place) const {
  require(!messages.empty());
  PromptWriter out(tokenizer_, markers_);
  if (!template_) {
    const bool thinks = thinks_.value_or(true);
    kimi_k3::write_prompt(messages, thinks, out);
    return {out.tokens(), {{end_of_turn_, true, thinks}}};
  }
  try {
    const Text text = render(messages, thinks_, true);
    // Tokenizing takes longer than writing.
    size_t most_bytes = kMiB;
    for (const Message& each : messages) {
      most_bytes += kKiB + 8 * (each.content.size() + each.name.size() + each.reasoning.size());
    }
    if (text.size() > most_bytes) jinja::refuse("it writes far more than the messages hold");
    if (out.rendered(text).tokens().empty()) jinja::refuse("it writes nothing");
    const Text closing = Text(closing_of(text)).stripped(false, true);
    const bool reasons =
        closing.bytes().ends_with(has_tags() ? kimi_k3::kReasoningStart : kThinkStart);
    return {out.tokens(), {{end_of_turn_, has_tags(), reasons}}};
  } catch (const jinja::TemplateError& error) {
    fail_input("{}: the chat template stops{}: {}; change the messages, or give --chat-template",
               place, error.line != 0 ? fmt::format(" at line {}", error.line) : "", error.what());
  }
}

}  // namespace kconv
