// Path arithmetic on plain strings. Only without_detour(), named_path(), relative_path() and
// same_place() follow symbolic links.
#pragma once

#include <string>
#include <string_view>

namespace kconv {

inline constexpr std::string_view kTemporaryPrefix = ".kconv-tmp-";

std::string join_path(std::string_view directory, std::string_view name);
// "." for a bare name.
std::string parent_path(std::string_view path);
std::string file_name(std::string_view path);
// Resolves a ".." that follows a missing folder. "new/../a" names no file while an output is
// checked, and would name "a" once "new" is made.
std::string without_detour(std::string_view path);
// The same, without trailing slashes, and absolute if it would otherwise end in "." or "..", so
// that it has a name that a sibling can be called after.
std::string named_path(std::string_view path);
std::string relative_path(std::string_view path, std::string_view from_directory);
// Whether both lead to one place, whether or not anything is there.
bool same_place(std::string_view a, std::string_view b);
// Keeps symbolic links, which are how people give a drive a name that lasts.
std::string absolute_path(std::string_view path);
// True for a relative path that cannot leave the folder it is joined to.
bool stays_inside(std::string_view path);
// The same, for a path to something below that folder, with no part that is empty or ".".
bool is_plain_path(std::string_view path);
std::string temporary_beside(std::string_view path);

}  // namespace kconv
