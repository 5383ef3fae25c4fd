// The prompt in which llama.cpp's server puts a {query} and a {document}.
#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace kconv {

// The one that Qwen3-Reranker was trained on. `instruction` may be empty, for the usual one.
std::string qwen_rerank_prompt(std::string_view instruction);

// What a chat template makes of messages with the roles "query" and "document", and "system" if
// there is an `instruction`. Empty if the template does more than put them into a text.
std::optional<std::string> rerank_prompt_of(std::string_view source, std::string_view instruction);

}  // namespace kconv
