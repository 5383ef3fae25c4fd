#pragma once

#include <string>

namespace kconv {

// Notices that a client has hung up, without writing to it. Debian 12's cpp-httplib gives a handler
// only the connection's addresses, so the socket is looked up among the process's own.
class ClientWatch {
 public:
  // For use only while the request is being handled, which keeps the socket open.
  ClientWatch(const std::string& remote_address, int remote_port, int local_port);

  // Never true where there is no /proc.
  bool has_left() const;

 private:
  int socket_ = -1;
};

// Ends the input of every connection to the port, so that no half-sent request holds up a stop.
void stop_receiving(int local_port);

}  // namespace kconv
