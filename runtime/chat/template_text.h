// The little of Jinja that the formats need.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace kconv {

// The first text between `start` and `end` that is constant, and not put together from variables.
// Escapes in the template's strings count as their characters.
std::optional<std::string> find_literal(std::string_view source, std::string_view start,
                                        std::string_view end);

// What the template sets bos_token to, or else `usual`.
std::string bos_in(std::string_view source, std::string_view usual);

// The first words of each piece of prose that the template may write unasked, such as a default
// system prompt. Errors do not count, nor what depends on tools or another option of a request.
std::vector<std::string> find_prose(std::string_view source);

// The filter of that name, which removes what Python calls white space.
std::string_view trim(std::string_view text);

// What follows the last </think>, or all of it.
std::string_view without_reasoning(std::string_view reply);

}  // namespace kconv
