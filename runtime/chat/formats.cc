#include "runtime/chat/formats.h"

#include <array>

#include "formats/vocabulary/plain_text.h"
#include "quant/error.h"

namespace kconv {
namespace {

// Besides transformers' variables, these see adds_bos, has_think_token and is_sentence_piece.

constexpr std::string_view kKimiK2Source = R"jinja(
{%- for m in messages %}
  {{- "<|im_" + m.role + "|>" + m.role + "<|im_middle|>" }}
  {{- "<think></think>" if m.role == "assistant" and has_think_token }}
  {{- m.content + "<|im_end|>" }}
{%- endfor %}
{%- if add_generation_prompt %}
  {{- "<|im_assistant|>assistant<|im_middle|>" }}
  {{- ("<think>" if thinking else "<think></think>") if thinking is defined }}
{%- endif %})jinja";

constexpr std::string_view kDeepSeekSource = R"jinja(
{{- "<｜begin▁of▁sentence｜>" }}
{{- messages | selectattr("role", "eq", "system") | join("\n\n", "content") }}
{%- for m in messages if m.role != "system" %}
  {%- if m.role == "user" %}
    {{- "<｜User｜>" + m.content }}
  {%- else %}
    {{- "<｜Assistant｜>" ~ ("</think>" if thinking is defined) ~ m.content ~ "<｜end▁of▁sentence｜>" }}
  {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}
  {{- "<｜Assistant｜>" ~ (("<think>" if thinking else "</think>") if thinking is defined) }}
{%- endif %})jinja";

constexpr std::string_view kChatMlSource = R"jinja(
{{- bos_token if adds_bos }}
{%- for m in messages %}
  {{- "<|im_start|>" + m.role + "\n" + m.content + "<|im_end|>\n" }}
{%- endfor %}
{{- "<|im_start|>assistant\n" if add_generation_prompt }})jinja";

constexpr std::string_view kQwen3Source = R"jinja(
{%- for m in messages %}
  {%- set parts = m.content.split("</think>") if m.role == "assistant" else [m.content] %}
  {{- "<|im_start|>" + m.role + "\n" }}
  {{- (parts[-1].lstrip("\n") if parts[1:] else m.content) + "<|im_end|>\n" }}
{%- endfor %}
{%- if add_generation_prompt %}
  {{- "<|im_start|>assistant\n" ~ ("<think>\n\n</think>\n\n" if thinking is false) }}
{%- endif %})jinja";

constexpr std::string_view kLlama3Source = R"jinja(
{{- "<|begin_of_text|>" }}
{%- for m in messages %}
  {{- "<|start_header_id|>" + m.role + "<|end_header_id|>\n\n" + m.content | trim + "<|eot_id|>" }}
{%- endfor %}
{{- "<|start_header_id|>assistant<|end_header_id|>\n\n" if add_generation_prompt }})jinja";

// As the latest release with such a vocabulary has it. All system messages join the last question.
constexpr std::string_view kMistralSource = R"jinja(
{%- set space = " " if is_sentence_piece else "" %}
{%- set system %}
  {%- for m in messages if m.role == "system" %}{{ m.content + "\n\n" }}{% endfor %}
{%- endset %}
{%- set questions = messages | selectattr("role", "eq", "user") | list %}
{%- set state = namespace(left=questions | length) %}
{{- "<s>" ~ ("[INST]" + space + system + "[/INST]" if system and not questions) }}
{%- for m in messages %}
  {%- if m.role == "user" %}
    {%- set state.left = state.left - 1 %}
    {{- "[INST]" ~ space ~ (system if state.left == 0) ~ m.content ~ "[/INST]" }}
  {%- elif m.role == "assistant" %}
    {{- space + (m.content | trim if space else m.content) + "</s>" }}
  {%- endif %}
{%- endfor %})jinja";

// The first that fits is taken. ChatML precedes Llama 3, since fine-tunes add its markers to that
// vocabulary in order to use them.
constexpr std::array<ChatFormat, 7> kChatFormats{{
    {"kimi-k3", "<|end_of_msg|> <|open|> <|close|> <|sep|>", "<|end_of_msg|>", ""},
    {"kimi-k2", "<|im_middle|> <|im_system|> <|im_user|> <|im_assistant|> <|im_end|>",
     "<|im_middle|>", kKimiK2Source},
    {"deepseek3", "<｜User｜> <｜Assistant｜> <｜begin▁of▁sentence｜> <｜end▁of▁sentence｜>",
     "<｜User｜>", kDeepSeekSource},
    {"qwen3", "<|im_start|> <|im_end|>", "ns.multi_step_tool", kQwen3Source},
    {"chatml", "<|im_start|> <|im_end|>", "<|im_start|>", kChatMlSource},
    {"llama3", "<|start_header_id|> <|end_header_id|> <|begin_of_text|> <|eot_id|>",
     "<|start_header_id|>", kLlama3Source},
    {"mistral", "<s> </s>", "[INST]", kMistralSource},
}};

}  // namespace

std::string_view ChatFormat::missing_marker(const Tokenizer& tokenizer) const {
  for (std::string_view rest = markers; !rest.empty();) {
    const std::string_view marker = take_word(rest);
    if (!tokenizer.find_added(marker)) return marker;
  }
  return {};
}

std::span<const ChatFormat> chat_formats() { return kChatFormats; }

std::string chat_format_names() {
  std::string names;
  for (const ChatFormat& format : kChatFormats) {
    if (!names.empty()) names += &format == &kChatFormats.back() ? " or " : ", ";
    names += format.name;
  }
  return names;
}

const ChatFormat& find_chat_format(std::string_view name) {
  for (const ChatFormat& format : kChatFormats) {
    if (format.name == name) return format;
  }
  fail_usage("\"{}\" is not a chat format; choose {}", name, chat_format_names());
}

const ChatFormat* recognise_chat_format(const Tokenizer& tokenizer, std::string_view source) {
  for (const ChatFormat& format : kChatFormats) {
    const bool has_sign = source.empty() ? tokenizer.find_added(format.sign).has_value()
                                         : source.find(format.sign) != std::string_view::npos;
    if (has_sign && format.missing_marker(tokenizer).empty()) return &format;
  }
  return nullptr;
}

}  // namespace kconv
