#include "formats/io/path.h"

#include <filesystem>

namespace kconv {
namespace {

std::string_view without_trailing_slashes(std::string_view path) {
  while (path.size() > 1 && path.ends_with('/')) path.remove_suffix(1);
  return path;
}

// The library throws at an empty path, which a record may hold.
std::filesystem::path plain_absolute(std::string_view path) {
  return std::filesystem::absolute(path.empty() ? "." : path);
}

std::filesystem::path real_absolute(std::string_view path) {
  const std::filesystem::path absolute = plain_absolute(path);
  std::error_code error;
  const std::filesystem::path real = std::filesystem::weakly_canonical(absolute, error);
  return error ? absolute.lexically_normal() : real;
}

}  // namespace

std::string join_path(std::string_view directory, std::string_view name) {
  if (directory == "." || name.starts_with('/')) return std::string(name);
  std::string path(directory);
  if (name == ".") return path;
  if (!path.ends_with('/')) path += '/';
  return path.append(name);
}

std::string parent_path(std::string_view path) {
  path = without_trailing_slashes(path);
  const size_t slash = path.rfind('/');
  if (slash == std::string_view::npos) return ".";
  return std::string(without_trailing_slashes(path.substr(0, slash + 1)));
}

std::string file_name(std::string_view path) {
  path = without_trailing_slashes(path);
  return std::string(path.substr(path.rfind('/') + 1));
}

std::string without_detour(std::string_view path) {
  const size_t last = path.rfind("/../");
  if (last == std::string_view::npos) return std::string(path);
  const std::string_view detour = path.substr(0, last + 4);
  std::error_code error;
  if (std::filesystem::exists(detour, error)) return std::string(path);
  std::string start = real_absolute(detour).string();
  if (!start.ends_with('/')) start += '/';
  return start.append(path.substr(detour.size()));
}

std::string named_path(std::string_view path) {
  const std::string name = file_name(path);
  if (name != "." && name != "..") return without_detour(without_trailing_slashes(path));
  return std::string(without_trailing_slashes(real_absolute(path).string()));
}

std::string relative_path(std::string_view path, std::string_view from_directory) {
  return real_absolute(path).lexically_relative(real_absolute(from_directory)).string();
}

bool same_place(std::string_view a, std::string_view b) { return relative_path(a, b) == "."; }

std::string absolute_path(std::string_view path) {
  const std::string plain = plain_absolute(path).lexically_normal();
  // After a link, ".." is not the folder that the text suggests.
  return named_path(same_place(plain, path) ? plain : real_absolute(path).string());
}

bool stays_inside(std::string_view path) {
  constexpr size_t kNowhere = std::string_view::npos;
  return !path.empty() && !path.starts_with('/') && path.find('\0') == kNowhere && path != ".." &&
         !path.starts_with("../") && !path.ends_with("/..") && path.find("/../") == kNowhere;
}

bool is_plain_path(std::string_view path) {
  const std::string enclosed = '/' + std::string(path) + '/';
  return stays_inside(path) && enclosed.find("//") == std::string::npos &&
         enclosed.find("/./") == std::string::npos;
}

std::string temporary_beside(std::string_view path) {
  return join_path(parent_path(path), std::string(kTemporaryPrefix) + file_name(path));
}

}  // namespace kconv
