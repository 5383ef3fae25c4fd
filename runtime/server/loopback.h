// Tells this machine's names from other sites'. Any page in a browser can send requests to a local
// port: from its own origin, or under its own host name once that resolves to this machine.
#pragma once

#include <string>
#include <string_view>

namespace kconv {

// In 127.0.0.0/8, or ::1.
bool is_loopback_address(const std::string& address);
// The host, in lower case, of a Host header's "name:port" or an Origin's "scheme://name:port".
std::string host_named_by(std::string_view header);
// A loopback address, "localhost", or a name below it (RFC 6761).
bool is_local_host(const std::string& host);

}  // namespace kconv
