// An agent whose calls take as long as their Work-Ms header says: `timed_agent.js PORT OPTIONS`.
//
// OPTIONS is JSON. With `slots`, it works on that many calls at once and queues the rest, even
// those whose callers have left. With `status`, it answers every call so, at once. With `cache`,
// it holds that many objects and keeps replacing them, which loads the garbage collector.

const http = require("node:http");
const { PerformanceObserver } = require("node:perf_hooks");

const { slots = Infinity, status, cache = 0 } = JSON.parse(process.argv[3]);
const waiting = [];
let running = 0;

function startNext() {
  if (running >= slots || waiting.length === 0) return;
  const [millis, response] = waiting.shift();
  running += 1;
  setTimeout(() => {
    response.end("{}");
    running -= 1;
    startNext();
  }, millis);
}

const entry = (n) => ({ n, next: null, tags: [n] });
const entries = Array.from({ length: cache }, (_, n) => entry(n));
const anyIndex = () => Math.floor(Math.random() * cache);
const pauses = [];
if (cache) {
  new PerformanceObserver((list) => {
    pauses.push(...list.getEntries().map((gc) => gc.duration).filter((millis) => millis > 100));
  }).observe({ entryTypes: ["gc"] });
  setInterval(() => {
    for (let n = 0; n < 600; n++) entries[anyIndex()] = entry(n);
  }, 10);
}

http
  .createServer((request, response) => {
    request.resume();
    if (request.url === "/pauses") return response.end(JSON.stringify(pauses.splice(0)));
    if (request.method !== "POST") {
      return response.writeHead(request.url === "/health" ? 200 : 404).end();
    }
    if (status) return response.writeHead(status).end();
    waiting.push([Number(request.headers["work-ms"] ?? 0), response]);
    startNext();
  })
  .listen(Number(process.argv[2]), "127.0.0.1");
