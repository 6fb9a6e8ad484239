// The agent of the `crowd` scenario: `crowd_agent.js FD`, where FD is a bound socket.
// The last part of a path says how to answer.
// It counts the calls that it gets more than once, by their message ids.

const http = require("node:http");

const megabyte = Buffer.alloc(1_000_000, "x");
const events = { "Content-Type": "text/event-stream" };
const seen = new Set();
let twice = 0;
let held = [];

const answers = {
  tiny: (response) => response.end("{}"),
  checked: (response) => response.end("{}"),
  medium: (response) => response.end(megabyte.subarray(0, 20_000)),
  large: (response) => response.end(megabyte.subarray(0, 900_000)),
  stream: (response) => response.writeHead(200, events).write("data: 1\n\n"),
  flood(response) {
    const write = () => response.write(megabyte.subarray(0, 65_536)) && setImmediate(write);
    response.socket.setNoDelay();
    response.writeHead(200, events).on("drain", write);
    write();
  },
  job: (response) => (held ? held.push(response) : response.end(megabyte)),
  slowly: (response) => setTimeout(() => response.end("{}"), 5000),
  release(response) {
    held?.forEach((job) => job.end(megabyte));
    held = null;
    response.end();
  },
  twice: (response) => response.end(String(twice)),
};

const server = http.createServer((request, response) => {
  const answer = answers[request.url.split("/").pop()];
  if (!answer) return response.writeHead(request.url === "/health" ? 200 : 404).end();
  const id = request.headers["agent-reach-message-id"];
  // A callback bears the id of its call, and may be repeated.
  if (request.headers["agent-reach-intent"] === "execute" && answer !== answers.slowly) {
    twice += seen.has(id);
    seen.add(id);
  }
  request.on("end", () => answer(response)).resume();
});
server.requestTimeout = 0;
server.listen({ fd: Number(process.argv[2]), backlog: 4096 });
