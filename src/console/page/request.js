// One request: the tree of its calls, on a timeline.

import { agentLink, empty, html } from './dom.js';
import { CALLER_LEFT, badge, clock, duration, figure, outcome, plural, readable, span, ticks } from './format.js';

/** Deeper calls are indented no further, and have their depth as a number. */
const MOST_INDENTS = 12;

/** `tree` is the server's answer: undefined until it comes, or with `problem`. */
export function request(tree, id, mesh) {
  if (!id) {
    return empty('Follow one request', 'Search for its context id or trace id. Every answer has them, as ',
      html('code', 'Agent-Reach-Context-ID'), ' and ', html('code', 'Agent-Reach-Trace-ID'), '.');
  }
  if (!tree) return empty('Looking for its calls…');
  if (tree.problem) return empty('The request cannot be shown', readable(tree.problem));
  const { calls, omitted, failed_first: first } = tree;
  if (calls.length === 0) {
    return empty('No calls have this id', 'A call appears a few seconds after it ends, and is kept for 15 minutes. A busy agent keeps only some of its calls, and those for less long.');
  }
  const begins = (call) => call.started_us / 1000;
  const took = (call) => (call.status ? call.took_us / 1000 : Math.max(call.took_us / 1000, mesh.now_ms - begins(call)));
  const start = Math.min(...calls.map(begins));
  const length = Math.max(...calls.map((call) => begins(call) + took(call) - start), 0.001);
  const [failed, open] = [calls.filter(({ status }) => status >= 400).length, calls.filter(({ status }) => !status).length];
  const called = new Set(calls.flatMap(({ from, to }) => [from, to]));
  const busy = mesh.agents.filter(({ name, unrecorded }) => unrecorded > 0 && called.has(name));
  const row = (call) => html('details.call', { class: levelOf(call), 'data-key': call.id ?? `${call.from} ${call.started_us}`, 'data-depth': call.depth },
    html('summary',
      html('span.branch', Array.from({ length: Math.min(call.depth, MOST_INDENTS) }, () => html('i')),
        html('span', call.depth > MOST_INDENTS && badge(call.depth + 1), call.depth === 0 && html('span.muted', call.from, ' → '), html('b', call.to), ' ', readable(call.what))),
      html('span', badge(call.status ?? 'open', levelOf(call)), call.failed_first && badge('failed first', 'bad')),
      span(begins(call) - start, took(call), length),
      html('span.number', duration(took(call)))),
    explanation(call),
    html('p.example', `${clock(begins(call))} · from `, agentLink(call.from),
      [['instance', call.instance], ['message', call.message], ['context', call.context], ['trace', call.trace]].map(([name, value]) => value ? [` · ${name} `, html('span', value)] : null)));
  return html('section.request', { 'data-key': id },
    html('h2', 'Request ', html('span.code', id)),
    html('div.figures.wide',
      figure(calls.length + omitted === 1 ? 'call' : 'calls', calls.length + omitted), figure('failed', failed, failed > 0 && 'bad'),
      open > 0 && figure('open', open, 'warn'), figure('began', clock(start)), figure('lasted', duration(length))),
    first && html('article.card.bad', html('p.finding', 'Failed first: ', agentLink(first.from), ' → ', first.to && agentLink(first.to), ' ', readable(first.what)), explanation(first)),
    calls.some(({ depth, parent }) => depth === 0 && parent) && html('p.hint', 'Some calls were made for one that has no record yet, or no longer.'),
    busy.map(({ name }) => html('p.hint', agentLink(name), ' has lately had more calls than it records, so some may be missing.')),
    html('div.axis', html('span', 'Call'), html('span', 'Result'), ticks(length), html('span.number', 'Took')),
    calls.map(row),
    omitted > 0 && html('p.hint', `and ${plural(omitted, 'more call')}`));
}

function levelOf({ status }) {
  if (status >= CALLER_LEFT) return 'bad';
  return !status || status >= 400 ? 'warn' : 'good';
}

function explanation(call) {
  if (!call.status) return html('p.detail', 'It has not been answered.');
  return call.status >= 400 && html('p.detail', outcome(call), call.detail && ` ${readable(call.detail)}`);
}
