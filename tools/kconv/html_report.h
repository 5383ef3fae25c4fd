#pragma once

#include "convert/executor/job.h"

namespace kconv {

inline constexpr std::string_view kReportStart =
    "<!DOCTYPE html>\n<html lang=\"en\">\n<head>\n<meta charset=\"utf-8\">\n"
    "<meta name=\"generator\" content=\"kconv\">\n";

// One page about a plan that measures error. It has no scripts and loads nothing.
std::string html_report(const Plan& plan, const JobReport& report);

}  // namespace kconv
