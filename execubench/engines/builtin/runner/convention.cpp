#include "convention.h"

#include <limits>

#include "failure.h"

namespace execubench {
namespace {

constexpr int64_t kMaxWindow = std::numeric_limits<int32_t>::max();

Convention::Cache parse_cache(const std::string& name) {
  if (name == "own") {
    return Convention::Cache::kOwn;
  }
  if (name == "caller") {
    return Convention::Cache::kCaller;
  }
  if (name == "none") {
    return Convention::Cache::kNone;
  }
  throw Failure("The request's `cache` is unknown");
}

}  // namespace

Convention::Convention(const Request& request)
    : window(request.integer("window", 1, kMaxWindow)),
      chunk(static_cast<size_t>(request.integer("chunk", 1, kMaxWindow))),
      cache(parse_cache(request.text("cache"))),
      position_for_each_token(request.integer("each_position", 0, 1) == 1),
      padded(request.integer("padded", 0, 1) == 1),
      selects_logits(request.integer("selects_logits", 0, 1) == 1),
      has_prefill(!request.list("has_prefill").empty()),
      logit_scale(request.real("logit_scale", 0, std::numeric_limits<float>::max())),
      logit_zero_point(request.integer("logit_zero_point", 0, UINT16_MAX)) {}

}  // namespace execubench
