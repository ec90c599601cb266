#include "scoring.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "decoder.h"
#include "failure.h"
#include "sampler.h"

namespace execubench {
namespace {

constexpr int64_t kMaxTop = 1024;

// Returns the logarithm of the sum of the logits' exponentials.
double log_total(Logits logits) {
  const double largest = logits[index_of_largest(logits)];
  double total = 0;
  for (const float logit : logits) {
    total += std::exp(logit - largest);
  }
  return largest + std::log(total);
}

// Returns the likeliest tokens, in order. Of two with equal logits, the lower id comes first.
Tokens likeliest(Logits logits, int64_t count) {
  Tokens tokens(logits.size());
  std::iota(tokens.begin(), tokens.end(), 0);
  const float* values = logits.data();
  const auto end = tokens.begin() + std::min(count, static_cast<int64_t>(tokens.size()));
  std::partial_sort(tokens.begin(), end, tokens.end(),
                    [values](int64_t a, int64_t b) { return values[a] != values[b] ? values[a] > values[b] : a < b; });
  tokens.erase(end, tokens.end());
  return tokens;
}

// A token that the model rules out gets the lowest finite value.
float log_probability(Logits logits, int64_t token, double total) {
  const double lowest = std::numeric_limits<float>::lowest();
  return static_cast<float>(std::max(logits[static_cast<size_t>(token)] - total, lowest));
}

}  // namespace

void score(Model& model, const Request& request, Connection& connection) {
  Decoder decoder(model, request);
  const Tokens tokens = decoder.read_tokens(request);
  const int64_t prompt = request.integer("prompt_tokens", 1, static_cast<int64_t>(tokens.size()) - 1);
  const int64_t top = request.integer("top", 0, kMaxTop);

  const Tokens watched = request.integers("watched", 0, decoder.vocabulary() - 1);
  const size_t positions = tokens.size() - static_cast<size_t>(prompt);
  if (watched.size() % positions != 0) {
    throw Failure("The request's `watched` does not have as many tokens for each position");
  }

  auto next_watched = watched.begin();
  Tokens top_tokens;
  std::vector<float> values;
  Tokens unseen(tokens.begin(), tokens.begin() + prompt);
  for (auto next = tokens.begin() + prompt; next != tokens.end(); ++next) {
    if (!decoder.feed(unseen, connection)) {
      break;
    }
    const Logits logits = decoder.logits();
    const double total = log_total(logits);
    values.push_back(log_probability(logits, *next, total));
    for (const int64_t token : likeliest(logits, top)) {
      top_tokens.push_back(token);
      values.push_back(log_probability(logits, token, total));
    }
    for (size_t count = 0; count < watched.size() / positions; ++count) {
      values.push_back(log_probability(logits, *next_watched++, total));
    }
    unseen.assign(1, *next);
  }
  connection.send(Reply().add("top_tokens", top_tokens).add("held", decoder.position()),
                  {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(float)});
}

}  // namespace execubench
