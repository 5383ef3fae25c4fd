#include "tools/terminal/progress.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <utility>

#include "tools/terminal/output.h"
#include "tools/terminal/signals.h"
#include "tools/terminal/units.h"

namespace kconv {
namespace {

constexpr std::chrono::seconds kRateWindow{20};
constexpr std::chrono::seconds kLogInterval{10};
constexpr std::chrono::milliseconds kDrawInterval{50};

bool can_redraw() {
  const char* kind = std::getenv("TERM");
  return ::isatty(STDERR_FILENO) != 0 && (kind == nullptr || std::string_view(kind) != "dumb");
}

}  // namespace

std::string progress_line(const Progress& progress, double rate, size_t columns) {
  constexpr size_t kRoomForFigures = 60;
  const double share = progress.total == 0 ? 1
                                           : static_cast<double>(progress.done) /
                                                 static_cast<double>(progress.total);
  std::string line = fmt::format("{} {:3}% ", progress.activity, static_cast<int>(100 * share));
  if (columns >= line.size() + kRoomForFigures + 5) {
    const size_t width = std::min<size_t>(columns - line.size() - kRoomForFigures, 40);
    line += fmt::format("[{:{}}] ",
                        std::string(static_cast<size_t>(share * static_cast<double>(width)), '='),
                        width);
  }
  const bool is_bytes = progress.unit.empty();
  const auto amount = is_bytes ? format_size : format_count;
  std::vector<std::string> figures{fmt::format("{} of {}{}{}", amount(progress.done),
                                               amount(progress.total), is_bytes ? "" : " ",
                                               progress.unit)};
  if (rate > 0) {
    const auto left = static_cast<double>(progress.total - std::min(progress.done, progress.total));
    figures.push_back((is_bytes || rate >= 10 ? amount(static_cast<uint64_t>(rate))
                                              : fmt::format("{:.2g}", rate)) +
                      "/s");
    figures.push_back(format_duration(left / rate) + " left");
  }
  // The time left is the last to go, and no figure is cut short.
  for (; !figures.empty(); figures.erase(figures.begin())) {
    const std::string whole = fmt::format("{}{}", line, fmt::join(figures, ", "));
    if (columns == 0 || whole.size() <= columns) return whole;
  }
  return line.substr(0, columns);
}

ProgressDisplay::ProgressDisplay() : is_terminal_(can_redraw()) {}

void ProgressDisplay::clear() {
  if (std::exchange(is_drawn_, false)) std::fputs("\r\x1b[K", stderr);
}

Supervision ProgressDisplay::supervision() {
  return {[this](const Progress& progress) { update(progress); }, catch_stop_signals()};
}

double ProgressDisplay::rate() const {
  const std::chrono::duration<double> span = recent_.back().time - recent_.front().time;
  const auto amount = static_cast<double>(recent_.back().done - recent_.front().done);
  return span.count() < 0.25 ? 0 : amount / span.count();
}

void ProgressDisplay::update(const Progress& progress) {
  const Clock::time_point now = Clock::now();
  const bool goes_on =
      !recent_.empty() && progress.activity == activity_ && progress.done >= recent_.back().done;
  if (goes_on && now - recent_.back().time < kDrawInterval) return;
  if (!goes_on) recent_.clear();
  activity_ = progress.activity;
  recent_.push_back({now, progress.done});
  while (recent_.size() > 2 && now - recent_.front().time > kRateWindow) recent_.pop_front();

  if (is_terminal_) {
    const std::string line = progress_line(progress, rate(), terminal_columns(STDERR_FILENO) - 1);
    std::fputs(("\r" + line + "\x1b[K").c_str(), stderr);
    is_drawn_ = true;
  } else if (now - last_logged_ >= kLogInterval) {
    print_diagnostic(progress_line(progress, rate(), 0));
    last_logged_ = now;
  }
}

}  // namespace kconv
