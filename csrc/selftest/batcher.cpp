// Random submits, cancels, grants and stops from several threads: mostly for the sanitizers to watch.
#include "session/batcher.h"

#include <map>
#include <thread>

#include "selftest/programs.h"
#include "session/session.h"

namespace bigru::selftest {
namespace {

constexpr Index kKinds = 12, kClients = 3, kJobsAClient = 14, kSourceFloats = kLength * 6 * kHidden;
using Tokens = std::vector<std::vector<Index>>;  // for each row

Index rows_of(Index kind) { return 1 + kind % 3; }
bool fails(Index kind) { return kind == 7; }

Request request_of(Index kind) {
  Request request;
  request.settings = {{.seed = std::uint64_t(kind),
                       .max_new_tokens = kind % 6,
                       .top_k = 9,
                       .no_repeat_ngram_size = kind % 2,
                       .temperature = float(kind % 4 != 0),
                       .frequency_penalty = 1}};
  request.streams_count_up = true;
  request.bos_id = 1;
  request.prompt = {std::vector<Index>(kind, fails(kind) ? kVocabulary : 5), {0, kind}};
  request.logprobs = kind % 5 == 0;
  request.beams = kind % 4 == 0 && kind < 10 ? 2 : 1;
  return request;
}

Tokens alone(const Engine& engine, const Floats& source, Index kind) {
  Host host;
  Executor executor(engine, host);
  Batch batch{rows_of(kind), nullptr, {source}};
  const Request request = request_of(kind);
  Session session(executor, batch, batch.rows);
  session.begin(engine.program(), request);
  Tokens tokens;
  if (request.beams > 1) {
    for (const auto& found : session.beam_search(executor)) tokens.push_back(found.at(0).tokens);
  } else {
    for (const Output& output : session.decode(executor, 99)) tokens.push_back(output.tokens);
  }
  return tokens;
}

// Submits jobs whose id tells their kind, cancels some, and may stop the batcher. Returns how many it took.
Index act_as_client(Batcher& batcher, const Floats& source, Index client, unsigned seed, bool stops) {
  std::mt19937 random(seed);
  Index accepted = 0;
  for (Index turn = 0; turn < kJobsAClient; ++turn) {
    const Index kind = random() % kKinds, id = (client * kJobsAClient + turn) * kKinds + kind;
    auto job = std::make_unique<Job>();
    job->id = id;
    job->batch = {rows_of(kind), nullptr, {source}};
    job->request = request_of(kind);
    if (job->request.beams == 1 && random() % 2) job->credit = 1;
    try {
      accepted += batcher.submit(job, 20);
    } catch (const std::invalid_argument&) {  // another client has stopped it
    }
    std::this_thread::sleep_for(std::chrono::microseconds(random() % 2000));
    if (random() % 4 == 0) batcher.cancel(id);
    if (random() % 4 == 0) batcher.metrics();
    if (stops && turn == kJobsAClient * 2 / 3) batcher.stop();
  }
  return accepted;
}

void append(Tokens& tokens, std::size_t row, const std::vector<Index>& more) {
  tokens.resize(std::max(tokens.size(), row + 1));
  tokens[row].insert(tokens[row].end(), more.begin(), more.end());
}

// Returns how many jobs were done.
Index run_round(const Engine& engine, const Floats& source, const std::vector<Tokens>& expected,
                unsigned round) {
  // In odd rounds a job of several rows counts as a long start.
  Host host;
  const double one_row = Executor(engine, host).prefill_work({});
  Batcher batcher(engine, 7, {0.001}, round % 2 ? std::optional(one_row) : std::nullopt);
  std::vector<std::jthread> threads;
  threads.emplace_back([&] { batcher.run_batch(host); });
  threads.emplace_back([&] { batcher.run_long_starts(host); });
  std::atomic<Index> accepted = 0, clients_left = kClients;
  for (Index client = 0; client < kClients; ++client) {
    threads.emplace_back([&, client] {
      accepted +=
          act_as_client(batcher, source, client, round * kClients + client, round % 4 >= 2 && client == 0);
      --clients_left;
      batcher.wake();
    });
  }

  std::map<Index, Tokens> drawn;
  Index ended = 0, done = 0;
  while (clients_left > 0 || ended < accepted) {
    for (const Update& update : batcher.collect(std::chrono::seconds(1))) {
      Tokens& tokens = drawn[update.id];
      for (std::size_t row = 0; row < update.drawn.size(); ++row)
        append(tokens, row, update.drawn[row].tokens);
      if (!update.ended) {
        batcher.grant(update.id, 1);
        continue;
      }
      ++ended;
      const Job& job = *update.ended;
      const Index kind = job.id % kKinds;
      if (job.outcome == Job::Outcome::Cancelled) continue;
      check((job.outcome == Job::Outcome::Failed) == fails(kind), "only a job with a bad token fails");
      if (fails(kind)) continue;
      for (std::size_t row = 0; row < job.sequences.size(); ++row)
        append(
            tokens, row,
            job.searches.empty() ? job.sequences[row].output.tokens : job.searches[row].found.at(0).tokens);
      check(tokens == expected[kind], "a job in the batch draws what it draws alone");
      ++done;
    }
  }
  const Batcher::Metrics metrics = batcher.metrics();
  check(ended == accepted && metrics.waiting == 0 && metrics.running_rows == 0, "each job ends once");
  batcher.stop();
  return done;
}

}  // namespace

void test_batcher(const Kernels& kernels) {
  const Decoder decoder;
  const Engine engine(decoder.program, kernels, 2, Format::Float32);
  const Floats source = noise(3 * kSourceFloats, 3);
  std::vector<Tokens> expected;
  for (Index kind = 0; kind < kKinds; ++kind) expected.push_back(alone(engine, source, kind));
  const char* rounds = std::getenv("BIGRU_SELFTEST_ROUNDS");
  Index done = 0;
  for (int round = 0; round < (rounds ? std::atoi(rounds) : 4); ++round)
    done += run_round(engine, source, expected, round);
  check(done > 0, "some jobs were done");
}

// Copies share their memory, and must still not see each other's tokens.
void test_history() {
  History root;
  root.caller_needs_all = true;
  const Index prompt[] = {1, 7};
  root.add_prompt(prompt, 1);
  std::vector<History> copies(3, root);
  {
    std::vector<std::jthread> threads;
    for (Index i = 0; i < 3; ++i) {
      copies[i].caller_needs_all = i == 0;
      threads.emplace_back([&copy = copies[i], i] {
        for (int step = 0; step < 2000; ++step) {
          copy.add_output(10 + i);
          copy.unfed = 1;
        }
      });
    }
  }
  for (Index i = 0; i < 3; ++i) {
    const std::vector<Seen> counts = copies[i].counts();
    check(counts.size() == 2 && counts[0].in_prompt == 1 && counts[1].token == 10 + i &&
              counts[1].in_output == 2000,
          "a history counts its own tokens");
    const Index known = std::ssize(copies[i].tokens());
    check(i == 0 ? known == 2002 : known >= History::kRecentTokens && known < 1000,
          "old tokens are forgotten");
  }
  check(root.tokens().size() == 2, "the original is unchanged");
}

}  // namespace bigru::selftest
