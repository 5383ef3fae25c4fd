#include "runtime/server/server.h"

#include <httplib.h>

#include <future>

#include "quant/error.h"
#include "runtime/server/client_watch.h"
#include "runtime/server/connection_threads.h"
#include "runtime/server/loopback.h"
#include "runtime/server/service.h"

namespace kconv {
namespace {

// A million tokens of text come to about half of it.
constexpr size_t kLargestBodyBytes = size_t{8} << 20;
constexpr auto kStopCheckInterval = std::chrono::milliseconds(50);
constexpr const char* kJsonType = "application/json";

// Reads all that is sent, even to refuse it: a client that is cut off never sees the answer.
std::variant<std::string, ApiError> read_body(const httplib::Request& request,
                                              const httplib::ContentReader& reader) {
  std::string body;
  size_t size_bytes = 0;
  const auto receive = [&](const char* data, size_t size) {
    size_bytes += size;
    if (size_bytes <= kLargestBodyBytes) body.append(data, size);
    return true;
  };
  if (request.is_multipart_form_data()) {
    reader([](const auto&) { return true; }, receive);
    return ApiError{415, fmt::format("{}: is a form; send JSON", kRequestBody)};
  }
  if (!reader(receive)) {
    return ApiError{400, fmt::format("{}: cannot be read to its end; send it again", kRequestBody)};
  }
  if (size_bytes > kLargestBodyBytes) {
    return ApiError{413, fmt::format("{}: has {} bytes, and the limit is {}; shorten it",
                                     kRequestBody, size_bytes, kLargestBodyBytes)};
  }
  return body;
}

class HttpServer {
 public:
  HttpServer(Service& service, const ServerOptions& options, size_t context)
      : service_(service), options_(options) {
    add_routes(model_json(options.model_name, std::time(nullptr), context));
    http_.new_task_queue = [] { return new ConnectionThreads; };
    // An idle connection would hold a thread, and delay stopping.
    http_.set_keep_alive_max_count(1);
    http_.set_tcp_nodelay(true);
    // The default is SO_REUSEPORT, with which a second server would take half of the requests.
    http_.set_socket_options([this](int socket) {
      socket_ = socket;
      const int yes = 1;
      ::setsockopt(socket, SOL_SOCKET, SO_REUSEADDR, &yes, sizeof(yes));
    });
  }

  // Returns the URL.
  std::string bind() {
    const std::string& host = options_.host;
    int port = options_.port;
    errno = 0;
    if (port == 0) {
      port = http_.bind_to_any_port(host);
    } else if (!http_.bind_to_port(host, port)) {
      port = -1;
    }
    if (port < 0 && (errno == EADDRINUSE || errno == EACCES)) {
      fail_resource("--port: {} is {} on {}; choose another, or 0 for any free one", options_.port,
                    errno == EACCES ? "reserved" : "in use", host);
    }
    if (port < 0) {
      fail_resource("--host: cannot listen on {}; give an address of this machine", host);
    }
    port_ = port;
    // The library lets five clients wait to be accepted, and the others must try again later.
    ::listen(socket_, SOMAXCONN);
    const bool is_ipv6 = host.find(':') != std::string::npos;
    return fmt::format("http://{}:{}/v1", is_ipv6 ? "[" + host + "]" : host, port);
  }

  void run(const std::atomic<bool>& stop) {
    std::future<bool> listening =
        std::async(std::launch::async, [&] { return http_.listen_after_bind(); });
    bool is_told = false;
    while (listening.wait_for(kStopCheckInterval) != std::future_status::ready) {
      // The library ignores a stop that comes before it runs, and asserts on a second one.
      if (stop && http_.is_running() && !std::exchange(is_told, true)) http_.stop();
      if (is_told) stop_receiving(port_);
    }
    if (!listening.get() && !is_told) {
      fail_resource("{}: can no longer accept connections; start the server again", options_.host);
    }
  }

 private:
  void add_routes(const std::string& model) {
    const auto always = [this](const std::string& body) {
      return [this, body](const httplib::Request& request, httplib::Response& response) {
        if (const std::optional<ApiError> error = check_site(request)) {
          return refuse(*error, response);
        }
        response.set_content(body, kJsonType);
      };
    };
    http_.Get("/v1/models", always(R"({"object":"list","data":[)" + model + "]}"));
    http_.Get("/v1/models/.+", always(model));
    // Other paths too, as the library would hold a body of any size for them.
    const httplib::Server::HandlerWithContentReader handler =
        std::bind_front(&HttpServer::receive, this);
    http_.Post(".*", handler).Put(".*", handler).Patch(".*", handler).Delete(".*", handler);
    http_.set_error_handler(httplib::Server::Handler(std::bind_front(&HttpServer::explain, this)));
  }

  // A server that listens for this machine only does not answer other sites' pages.
  std::optional<ApiError> check_site(const httplib::Request& request) const {
    const bool listens_everywhere = options_.host.find_first_not_of("0.:") == std::string::npos;
    if (listens_everywhere || !is_loopback_address(request.local_addr)) return std::nullopt;
    for (const char* header : {"Host", "Origin"}) {
      for (size_t i = 0; i < request.get_header_value_count(header); ++i) {
        const std::string value = request.get_header_value(header, i);
        const std::string host = host_named_by(value);
        if (is_local_host(host) || host == host_named_by(options_.host)) continue;
        return ApiError{
            403,
            fmt::format(
                "{}: \"{:.100}\" is not this machine; use localhost, or serve others with --host",
                header, value)};
      }
    }
    return std::nullopt;
  }

  std::string report(const ApiError& error) const {
    options_.log(fmt::format("{}: {:.300}", error.status, error.message));
    return error.json();
  }

  void refuse(const ApiError& error, httplib::Response& response) const {
    response.status = error.status;
    response.set_content(report(error), kJsonType);
  }

  // Gives a body to an error that has only a status.
  void explain(const httplib::Request& request, httplib::Response& response) const {
    if (!response.body.empty()) return;
    const std::string_view cause =
        response.status == 404
            ? "is not served; use POST /v1/chat/completions, POST /v1/completions or GET /v1/models"
            : "cannot be handled; send plain HTTP/1.1";
    refuse({response.status, fmt::format("{} {}: {}", request.method, request.path, cause)},
           response);
  }

  void receive(const httplib::Request& request, httplib::Response& response,
               const httplib::ContentReader& reader) {
    const auto body = read_body(request, reader);
    if (const std::optional<ApiError> error = check_site(request)) return refuse(*error, response);
    const bool is_chat = request.path == "/v1/chat/completions";
    if (request.method != "POST" || (!is_chat && request.path != "/v1/completions")) {
      response.status = 404;
      return;
    }
    if (const auto* error = std::get_if<ApiError>(&body)) return refuse(*error, response);
    auto prepared =
        service_.prepare(is_chat ? Endpoint::kChat : Endpoint::kText, std::get<std::string>(body));
    if (const auto* error = std::get_if<ApiError>(&prepared)) return refuse(*error, response);

    auto& job = std::get<Service::Job>(prepared);
    const ClientWatch client(request.remote_addr, request.remote_port, request.local_port);
    if (!job.request.is_streamed) return answer(job, client, response);
    response.set_header("Cache-Control", "no-cache");
    response.set_chunked_content_provider(
        "text/event-stream", [this, job = std::move(job), client](size_t, httplib::DataSink& sink) {
          stream(job, client, sink);
          sink.done();
          return true;
        });
  }

  void answer(const Service::Job& job, const ClientWatch& client, httplib::Response& response) {
    const ResponseWriter writer(options_.model_name, job.request, job.completion.prompt.tokens);
    const auto result = service_.run(job, [&] { return client.has_left(); });
    if (const auto* error = std::get_if<ApiError>(&result)) return refuse(*error, response);
    response.set_content(writer.whole(std::get<Completion>(result)), kJsonType);
  }

  void stream(const Service::Job& job, const ClientWatch& client, httplib::DataSink& sink) {
    const ResponseWriter writer(options_.model_name, job.request, job.completion.prompt.tokens);
    bool is_heard = true;
    const auto send = [&](const std::string& events) {
      // An empty write would end the stream.
      is_heard = is_heard && (events.empty() || sink.write(events.data(), events.size()));
    };
    send(writer.first_events());
    const auto result = service_.run(
        job, [&] { return !is_heard || client.has_left(); },
        [&](std::string_view text, bool is_reasoning) {
          send(writer.text_event(text, is_reasoning));
        });
    const auto* error = std::get_if<ApiError>(&result);
    send(error != nullptr ? as_event(report(*error))
                          : writer.last_events(std::get<Completion>(result)));
  }

  Service& service_;
  const ServerOptions& options_;
  httplib::Server http_;
  int socket_ = -1;
  int port_ = 0;
};

}  // namespace

void serve(Sequence& sequence, const Tokenizer& tokenizer, const Chat* chat,
           const ServerOptions& options, const std::atomic<bool>& stop) {
  Service service(sequence, tokenizer, chat, options, stop);
  HttpServer server(service, options, sequence.context());
  options.on_listening(server.bind());
  server.run(stop);
}

}  // namespace kconv
