#include "runtime/server/client_watch.h"

#include <dirent.h>
#include <netdb.h>
#include <poll.h>

#include <array>
#include <cstdlib>
#include <memory>
#include <vector>

namespace kconv {
namespace {

struct Address {
  std::string host;
  int port = -1;

  bool operator==(const Address&) const = default;
};

// `query` is getsockname or getpeername.
Address address_of(int descriptor, int (*query)(int, sockaddr*, socklen_t*)) {
  sockaddr_storage storage{};
  auto* address = reinterpret_cast<sockaddr*>(&storage);
  socklen_t size = sizeof(storage);
  std::array<char, NI_MAXHOST> host{};
  std::array<char, NI_MAXSERV> port{};
  if (query(descriptor, address, &size) != 0 ||
      ::getnameinfo(address, size, host.data(), host.size(), port.data(), port.size(),
                    NI_NUMERICHOST | NI_NUMERICSERV) != 0) {
    return {};
  }
  return {host.data(), std::atoi(port.data())};
}

std::vector<int> sockets_on(int local_port) {
  std::vector<int> sockets;
  const std::unique_ptr<DIR, int (*)(DIR*)> folder(::opendir("/proc/self/fd"), ::closedir);
  if (!folder) return sockets;
  while (const dirent* entry = ::readdir(folder.get())) {
    const int descriptor = std::atoi(entry->d_name);
    if (address_of(descriptor, ::getsockname).port == local_port) sockets.push_back(descriptor);
  }
  return sockets;
}

}  // namespace

ClientWatch::ClientWatch(const std::string& remote_address, int remote_port, int local_port) {
  for (const int socket : sockets_on(local_port)) {
    if (address_of(socket, ::getpeername) == Address{remote_address, remote_port}) socket_ = socket;
  }
}

bool ClientWatch::has_left() const {
  pollfd watched{.fd = socket_, .events = POLLRDHUP};
  return ::poll(&watched, 1, 0) > 0;
}

void stop_receiving(int local_port) {
  for (const int socket : sockets_on(local_port)) ::shutdown(socket, SHUT_RD);
}

}  // namespace kconv
