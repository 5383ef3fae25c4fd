#include "runtime/server/loopback.h"

#include <arpa/inet.h>

#include "formats/letter_case.h"

namespace kconv {

bool is_loopback_address(const std::string& address) {
  in6_addr parsed{};
  if (::inet_pton(AF_INET6, address.c_str(), &parsed) != 1 &&
      ::inet_pton(AF_INET6, ("::ffff:" + address).c_str(), &parsed) != 1) {
    return false;
  }
  return IN6_IS_ADDR_LOOPBACK(&parsed) ||
         (IN6_IS_ADDR_V4MAPPED(&parsed) && parsed.s6_addr[12] == IN_LOOPBACKNET);
}

std::string host_named_by(std::string_view header) {
  if (const size_t scheme = header.find("://"); scheme != std::string_view::npos) {
    header.remove_prefix(scheme + 3);
  }
  const size_t before_port = header.find_last_not_of("0123456789");
  if (before_port != std::string_view::npos && header[before_port] == ':') {
    header = header.substr(0, before_port);
  }
  if (header.starts_with('[') && header.ends_with(']')) {
    header = header.substr(1, header.size() - 2);
  }
  if (header.ends_with('.')) header.remove_suffix(1);
  return lower_case(header);
}

bool is_local_host(const std::string& host) {
  return host == "localhost" || host.ends_with(".localhost") || is_loopback_address(host);
}

}  // namespace kconv
