#include "generation.h"

#include <algorithm>
#include <limits>

#include "clock.h"
#include "decoder.h"
#include "sampler.h"

namespace execubench {
namespace {

constexpr int64_t kMaxInteger = std::numeric_limits<int64_t>::max();
constexpr int64_t kMaxBatchMs = 3'600'000;
constexpr double kMaxTemperature = 100;

// Sampled tokens that have not been sent yet. The request's time starts when this is made.
class Batch {
 public:
  void add(int64_t token, int64_t sampled_ns) {
    tokens_.push_back(token);
    monotonic_ns_.push_back(sampled_ns);
    wall_ms_.push_back(wall_ms());
  }

  // Returns them as a reply, and forgets them.
  Reply take(const Decoder& decoder) {
    Reply reply;
    reply.add("encoder_ns", decoder.encoder_ns());
    reply.add("start_ns", start_ns_).add("start_wall_ms", start_wall_ms_);
    reply.add("tokens", tokens_).add("monotonic_ns", monotonic_ns_).add("wall_ms", wall_ms_);
    tokens_.clear();
    monotonic_ns_.clear();
    wall_ms_.clear();
    return reply;
  }

 private:
  const int64_t start_wall_ms_ = wall_ms();
  const int64_t start_ns_ = monotonic_ns();
  Tokens tokens_;
  std::vector<int64_t> monotonic_ns_;
  std::vector<int64_t> wall_ms_;
};

// Tokens that must not be sampled: the request's `banned`, and for the first token also its `banned_first`.
class Ban {
 public:
  Ban(const Request& request, int64_t vocabulary)
      : always_(read(request, "banned", vocabulary)), first_(read(request, "banned_first", vocabulary)) {}

  // Returns the logits with those of the banned tokens at minus infinity. The next call overwrites them.
  Logits apply(Logits logits, bool is_first) {
    if (always_.empty() && first_.empty()) {
      return logits;
    }
    allowed_.assign(logits.begin(), logits.end());
    rule_out(always_);
    if (is_first) {
      rule_out(first_);
    }
    return {allowed_.data(), allowed_.size()};
  }

 private:
  static Tokens read(const Request& request, std::string_view name, int64_t vocabulary) {
    return request.list(name).empty() ? Tokens() : request.integers(name, 0, vocabulary - 1);
  }

  void rule_out(const Tokens& tokens) {
    for (const int64_t token : tokens) {
      allowed_[static_cast<size_t>(token)] = -std::numeric_limits<float>::infinity();
    }
  }

  const Tokens always_;
  const Tokens first_;
  std::vector<float> allowed_;
};

}  // namespace

void feed(Model& model, const Request& request, Connection& connection) {
  Decoder decoder(model, request);
  const bool finished = decoder.feed(decoder.read_tokens(request), connection);
  const Logits logits = finished ? decoder.logits() : Logits();
  connection.send(Reply().add("held", decoder.position()),
                  {reinterpret_cast<const char*>(logits.data()), logits.size() * sizeof(float)});
}

void generate(Model& model, const Request& request, Connection& connection) {
  Decoder decoder(model, request);
  Tokens unseen = decoder.read_tokens(request);
  // The last sampled token does not enter the cache.
  const int64_t cap = request.integer("cap", 1, decoder.room() - static_cast<int64_t>(unseen.size()) + 1);
  const Tokens end_tokens = request.integers("end_tokens", 0, kMaxInteger);
  const int64_t batch_ns = request.integer("batch_ms", 0, kMaxBatchMs) * kNsPerMs;
  Sampler sampler(request.real("temperature", 0, kMaxTemperature), request.real("top_p", 0, 1),
                  static_cast<uint64_t>(request.integer("seed", 0, kMaxInteger)));
  Ban ban(request, decoder.vocabulary());

  const char* finish = "length";
  int64_t posted_ns = 0;
  Batch batch;
  for (int64_t sampled = 1; sampled <= cap; ++sampled) {
    if (!decoder.feed(unseen, connection)) {
      finish = "cancelled";
      break;
    }
    const int64_t token = sampler.choose(ban.apply(decoder.logits(), sampled == 1));
    const int64_t now_ns = monotonic_ns();
    batch.add(token, now_ns);
    if (std::find(end_tokens.begin(), end_tokens.end(), token) != end_tokens.end()) {
      finish = "stop";
      break;
    }
    // Each write wakes other processes, which then compete for the cores. So once the client has its first text, it
    // asks for batches.
    if (!connection.batching() || now_ns - posted_ns >= batch_ns) {
      connection.post(batch.take(decoder));
      posted_ns = now_ns;
    }
    unseen.assign(1, token);
  }

  connection.send(batch.take(decoder).add("finish", finish).add("held", decoder.position()));
}

}  // namespace execubench
