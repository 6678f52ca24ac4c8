#include <gmock/gmock.h>

#include <deque>

#include "server/test_server.h"

namespace causeway {
namespace {

using namespace std::chrono_literals;
using testing::AllOf;
using testing::HasSubstr;
using testing::StartsWith;

constexpr std::string_view kCompletions = "/v1/completions";
constexpr std::string_view kStream = R"({"prompt": [1], "stream": true})";

auto is_refusal(std::string_view status, std::string_view words) {
  return AllOf(StartsWith(fmt::format("HTTP/1.1 {}", status)), HasSubstr(std::string(words)));
}

auto is_retryable(std::string_view status, std::string_view words) {
  return AllOf(is_refusal(status, words), HasSubstr("Retry-After: 5\r"));
}

std::string upload_head(int64_t bytes, std::string_view path = "/tokenize") {
  return fmt::format("POST {} HTTP/1.1\r\nExpect: 100-continue\r\nContent-Length: {}\r\n\r\n", path, bytes);
}

std::string answer_to(const TestServer& server, std::string_view path, std::string_view body) {
  Client client(server);
  client.post(path, body);
  return client.read_response();
}

void open_stream(Client& client, std::string_view body = kStream) {
  client.post(kCompletions, body);
  ASSERT_THAT(client.read_through("\r\n\r\n"), StartsWith("HTTP/1.1 200"));
}

TEST(BodyLimit, IsHeardByAClientThatIsStillUploading) {
  TestServer server({.max_body_bytes = 1024});
  EXPECT_THAT(answer_to(server, "/tokenize", std::string(16 << 20, ' ')), is_refusal("413", "of 1.00 KiB"));
}

TEST(BodyLimit, AppliesBeforeADeclaredBodyAndToAChunkedOne) {
  TestServer server;
  Client largest(server);
  largest.send(upload_head(512 << 20));
  EXPECT_EQ(largest.read_through("\r\n\r\n"), "HTTP/1.1 100 Continue\r\n\r\n");
  Client larger(server);
  larger.send(upload_head((512 << 20) + 1));
  EXPECT_THAT(larger.read_until_closed(), is_refusal("413", "of 512.00 MiB"));
  Client chunked(server);
  chunked.send("POST /tokenize HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n20000001\r\n");
  EXPECT_THAT(chunked.read_until_closed(), is_refusal("413", "of 512.00 MiB"));
}

TEST(BodyLimit, TrailersHaveTheLimitOfHeaders) {
  TestServer server;
  Client client(server);
  client.send("POST /tokenize HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n0\r\nX: " +
              std::string(200'000, 'x'));
  EXPECT_THAT(client.read_until_closed(), is_refusal("431", "64.00 KiB"));
}

TEST(BodyLimit, IsLowerForTextThanForImages) {
  TestServer server;
  const auto padded = [](std::string_view unit) {
    std::string body = R"({"tokens": [], "padding": ")";
    while (body.size() <= (33 << 20)) body += unit;
    return body + "\"}";
  };
  EXPECT_THAT(answer_to(server, "/detokenize", padded("Some words of text. ")),
              is_refusal("413", "not counting images, is larger than the limit of 32.00 MiB"));
  EXPECT_THAT(answer_to(server, "/detokenize", padded(R"(iVBORw0KGgo+AAANSUhEUg\/A)")),
              StartsWith("HTTP/1.1 200"));
}

TEST(BodyLimit, BoundsAllUploadsTogetherButSparesSmallOnes) {
  constexpr int64_t kLimit = 128 << 10;
  TestServer server({.max_body_bytes = kLimit});
  std::deque<Client> uploads;
  for (int upload = 0; upload < 8; ++upload) {
    uploads.emplace_back(server).send(upload_head(kLimit, "/detokenize"));
    ASSERT_THAT(uploads.back().read_through("\r\n\r\n"), StartsWith("HTTP/1.1 100"));
  }
  std::string body = R"({"tokens": []})";
  EXPECT_THAT(answer_to(server, "/detokenize", body), StartsWith("HTTP/1.1 200"));
  body.resize(kLimit, ' ');
  EXPECT_THAT(answer_to(server, "/detokenize", body), is_retryable("429", "limit of 1.00 MiB"));
  uploads.front().send(body);
  EXPECT_THAT(uploads.front().read_response(), StartsWith("HTTP/1.1 200"));
  EXPECT_THAT(answer_to(server, "/detokenize", body), StartsWith("HTTP/1.1 200"));
}

TEST(ApiKey, IsCheckedBeforeALargeBodyIsRead) {
  TestServer server({}, {.api_key = "sesame"});
  Client client(server);
  client.send(upload_head(100 << 20));
  EXPECT_THAT(client.read_until_closed(), is_refusal("401", "invalid_api_key"));
}

TEST(DepthLimit, Is256) {
  TestServer server;
  const auto nested = [](size_t depth) {
    return fmt::format(R"({{"tokens": [], "x": {}{}}})", std::string(depth - 1, '['),
                       std::string(depth - 1, ']'));
  };
  EXPECT_THAT(answer_to(server, "/detokenize", nested(256)), StartsWith("HTTP/1.1 200"));
  for (const size_t depth : {257, 1'000'000}) {
    EXPECT_THAT(answer_to(server, "/detokenize", nested(depth)), is_refusal("400", "the limit of 256"));
  }
}

TEST(QueueLimit, CountsEachChoiceUntilItEnds) {
  TestServer server({}, {.queue = {.requests = 3}});
  Client first(server);
  open_stream(first, R"({"prompt": [1], "n": 2, "stream": true})");
  const auto full = is_retryable("429", "its limit is 3 requests");
  EXPECT_THAT(answer_to(server, kCompletions, R"({"prompt": [1], "n": 2})"), full);
  Client second(server);
  open_stream(second);
  EXPECT_THAT(answer_to(server, kCompletions, kStream), AllOf(full, HasSubstr(R"("code":"queue_full")")));
  EXPECT_THAT(answer_to(server, "/v1/messages", "not even read"),
              AllOf(full, HasSubstr(R"({"type":"error","error":{"type":"rate_limit_error")")));
  EXPECT_THAT(answer_to(server, "/tokenize", R"({"prompt": "a"})"), StartsWith("HTTP/1.1 200"));
  EXPECT_THAT(Client(server).get("/metrics"), HasSubstr("reason=\"max_num_queued_reqs\"} 3\n"));

  server.engine.generate(0, {5}, FinishReason::kLength);
  first.read_event();
  Client third(server);
  open_stream(third);
}

TEST(QueueLimit, CountsPromptsUntilTheirFirstToken) {
  TestServer server({}, {.queue = {.tokens = 5}});
  constexpr std::string_view kThreeTokens = R"({"prompt": [1, 2, 3], "stream": true})";
  Client first(server);
  open_stream(first, kThreeTokens);
  EXPECT_THAT(answer_to(server, kCompletions, kThreeTokens), is_retryable("429", "is 5 prompt tokens"));
  server.engine.generate(0, {5});
  first.read_event();
  Client second(server);
  open_stream(second, kThreeTokens);
}

TEST(QueueLimit, LosesNoRoomHoweverARequestEnds) {
  TestServer server({}, {.queue = {.requests = 1, .tokens = 1}});
  EXPECT_THAT(answer_to(server, kCompletions, R"({"prompt": 7})"), StartsWith("HTTP/1.1 400"));
  {
    Client leaving(server);
    open_stream(leaving);
  }
  ASSERT_TRUE(server.engine.gets_cancelled(0));
  Client client(server);
  open_stream(client);
  server.engine.deliver(1, {.finish = FinishReason::kError, .error = "NaN"});
  client.read_through("[DONE]\n\n\r\n0\r\n\r\n");
  // Alone, a request may be larger than the whole queue.
  open_stream(client, R"({"prompt": [1, 2], "n": 2, "stream": true})");
}

TEST(ConnectionLimit, RefusesAllButProbesUntilOneCloses) {
  TestServer server({.max_connections = 2});
  Client staying(server);
  open_stream(staying);
  {
    Client leaving(server);
    open_stream(leaving);
    EXPECT_THAT(answer_to(server, kCompletions, kStream), is_retryable("503", "too_many_connections"));
    EXPECT_THAT(Client(server).get("/health"),
                AllOf(StartsWith("HTTP/1.1 200"), HasSubstr("Connection: close")));
  }
  ASSERT_TRUE(server.engine.gets_cancelled(1));
  Client next(server);
  open_stream(next);
}

TEST(ConnectionLimit, ThoseFarPastItWaitForTheirAnswer) {
  TestServer server({.max_connections = 1});
  Client staying(server);
  open_stream(staying);
  std::deque<Client> crowd;
  for (int client = 0; client < 100; ++client) crowd.emplace_back(server).post(kCompletions, kStream);
  for (; !crowd.empty(); crowd.pop_front()) {
    ASSERT_THAT(crowd.front().read_response(), is_retryable("503", "too_many_connections"));
  }
}

TEST(TimeLimit, ClosesAnIdleConnectionButNotOneThatAwaitsItsAnswer) {
  TestServer server({.idle_timeout = 300ms});
  Client waiting(server);
  waiting.post(kCompletions, R"({"prompt": [1]})");
  server.engine.request(0);
  EXPECT_EQ(Client(server).read_until_closed(), "");
  server.engine.generate(0, {5}, FinishReason::kLength);
  EXPECT_THAT(waiting.read_until_closed(), StartsWith("HTTP/1.1 200"));
}

TEST(TimeLimit, RefusesHeadersOrABodyThatTrickle) {
  TestServer server({.request_timeout = 50ms, .idle_timeout = 1h});
  for (const char* start :
       {"GET /health HTTP/1.1\r\nCookie: ", "POST /tokenize HTTP/1.1\r\nContent-Length: 60000\r\n\r\n"}) {
    Client client(server);
    client.send(start);
    while (!client.hears_within(5ms)) client.send("x");
    EXPECT_THAT(client.read_until_closed(), is_refusal("408", "arriving too slowly"));
  }
}

TEST(TimeLimit, RefusesAnUploadThatStopsHoweverMuchTimeItEarned) {
  TestServer server({.request_timeout = 1h, .idle_timeout = 300ms});
  Client client(server);
  client.send("POST /tokenize HTTP/1.1\r\nContent-Length: 2000000\r\n\r\n" + std::string(1'000'000, ' '));
  EXPECT_THAT(client.read_until_closed(), is_refusal("408", "request_timeout"));
}

// Far more than the kernel buffers, in events of a megabyte.
void flood_a_client_that_does_not_read(TestServer& server) {
  const Client client(server, /*receive_buffer=*/4096);
  client.post(kCompletions, R"({"prompt": [1], "stream": true, "logprobs": 0, "return_token_ids": true})");
  for (int event = 0; event < 16; ++event) server.engine.generate(0, std::vector<TokenId>(30'000, 1000));
  EXPECT_TRUE(server.engine.gets_cancelled(0));
}

TEST(AClientThatStopsReading, IsDroppedAfterTheIdleTimeoutDespiteKeepAlives) {
  TestServer server({.idle_timeout = 300ms, .keep_alive_interval = 5ms});
  flood_a_client_that_does_not_read(server);
}

TEST(AClientThatStopsReading, IsDroppedOnceItIsTooFarBehind) {
  TestServer server({.max_unsent_bytes = 1 << 20, .idle_timeout = 1h});
  flood_a_client_that_does_not_read(server);
}

}  // namespace
}  // namespace causeway
