// Path arithmetic on plain strings. Only named_path() and relative_path() follow symbolic links.
#pragma once

#include <string>
#include <string_view>

namespace kconv {

inline constexpr std::string_view kTemporaryPrefix = ".kconv-tmp-";

std::string join_path(std::string_view directory, std::string_view name);
// "." for a bare name.
std::string parent_path(std::string_view path);
std::string file_name(std::string_view path);
// Without trailing slashes, and absolute if it would otherwise end in "." or "..", so that it has a
// name that a sibling can be called after.
std::string named_path(std::string_view path);
std::string relative_path(std::string_view path, std::string_view from_directory);
// True for a relative path that cannot leave the folder it is joined to.
bool stays_inside(std::string_view path);
std::string temporary_beside(std::string_view path);

}  // namespace kconv
