// Asks the server, and draws whichever view the address names.

import { choices, empty, html, link, place, show } from './dom.js';
import { clock, count, duration, figure, percent, rate, trend } from './format.js';
import { graph, steer } from './graph.js';
import { isFailing, isRefusing, judge } from './model.js';
import { panel } from './panel.js';
import { request } from './request.js';
import { sessions } from './sessions.js';
import { agents, suspicious } from './tables.js';

const REFRESH_MS = 2000;
/** With no answer for this long, the page says that what it shows is old. */
const LATE_MS = 5000;
/** A search reads much of the store, so it is repeated only after this many times as long as it took. */
const REST = 10;
/** Longer than the server waits for both of its stores. */
const PATIENCE_MS = 30_000;
const SEARCHES = { sessions: 'Session id', request: 'Context id or trace id' };
const REQUEST_ID = /^[0-9a-f][0-9a-f-]{31,54}$/i;
const WINDOWS = [['1 min', '60'], ['5 min', '300']];

const element = (id) => document.getElementById(id);
const search = () => (place().q ?? '').trim();
const windowOf = (at) => (at.window === '60' ? '60' : '300');

let mesh = null;
let lost = null;
/** The last answer from each route, and the address that it was for. */
const answers = new Map();

const address = (route, query) => `api/${route}?${new URLSearchParams(Object.entries(query).filter(([, value]) => value))}`;

function known(route, query) {
  const last = answers.get(route);
  return last?.url === address(route, query) ? last.answer : undefined;
}

async function ask(route, query) {
  const [url, token] = [address(route, query), sessionStorage.getItem('token')];
  const headers = token ? { Authorization: `Bearer ${token.replace(/[^!-~]/g, '?')}` } : {};
  const began = Date.now();
  let answer;
  try {
    const response = await fetch(url, { headers, signal: AbortSignal.timeout(PATIENCE_MS) });
    if (response.status === 401 && token === sessionStorage.getItem('token')) {
      element('refusal').hidden = !token;
      element('login').showModal();
    }
    const body = await response.json();
    answer = response.ok ? body : { problem: body.detail };
  } catch {
    answer = { problem: 'The console’s server does not answer. If its port is forwarded, forward it again.' };
  }
  answers.set(route, { url, answer, due: Date.now() + REST * (Date.now() - began) });
  return answer;
}

const isDue = (route, query) => !known(route, query) || Date.now() >= answers.get(route).due;

const sessionsQuery = (at) => ({ agent: at.agent, id: search() || (!at.scope && at.id) });

/** The session that the address names, else the first in the list. */
function chosenSession(at) {
  if (at.scope) return { agent: at.of, scope: at.scope, id: at.id };
  const [found] = known('sessions', sessionsQuery(at))?.sessions ?? [];
  return found && { agent: found.agent, scope: found.scope, id: found.session_id };
}

async function refresh() {
  const [at, asked] = [place(), location.hash];
  const late = setTimeout(() => {
    lost = 'The console’s server is slow to answer, or one of its stores is. This is what it last knew.';
    draw();
  }, LATE_MS);
  const answer = await ask('mesh', { window: windowOf(at) });
  clearTimeout(late);
  lost = answer.problem;
  if (!lost) mesh = judge(answer);
  if (at.view === 'sessions') {
    if (isDue('sessions', sessionsQuery(at))) await ask('sessions', sessionsQuery(at));
    const chosen = chosenSession(at);
    if (chosen) await ask('replay', chosen);
    // The newest session is only the first choice: one that opens later must not replace it.
    if (chosen && !at.scope && location.hash === asked) {
      history.replaceState(null, '', link({ ...at, of: chosen.agent, scope: chosen.scope, id: chosen.id }));
    }
  } else if (at.view === 'request') {
    if (search() && isDue('request', { id: search() })) await ask('request', { id: search() });
  } else if (at.agent) {
    await ask('profile', { agent: at.agent });
  }
  draw();
}

function draw() {
  const at = place();
  const tab = (view, label, number) =>
    html('a', { href: link({ view }), 'aria-current': (at.view ?? null) === view }, label, number > 0 && html('span.badge.warn', count(number)));
  show(element('tabs'), tab(null, 'Topology'), tab('agents', 'Agents'), tab('suspicious', 'Suspicious', mesh?.total.suspicious), tab('request', 'Request'), tab('sessions', 'Sessions'));
  element('search').placeholder = Object.hasOwn(SEARCHES, at.view) ? SEARCHES[at.view] : 'Agent, capability, context or trace id';
  if (element('search').value !== (at.q ?? '')) element('search').value = at.q ?? '';
  const problems = lost ? [lost] : mesh?.problems ?? [];
  show(element('clock'),
    choices(WINDOWS.map(([label, window]) => [label, link({ ...at, window }), window === windowOf(at)])),
    mesh && html('span.dot', { class: lost ? 'bad' : problems.length > 0 ? 'warn' : 'good' }, `${lost ? 'As of' : 'Live'} ${clock(mesh.now_ms)}`));
  show(element('problems'), element('login').open ? [] : problems.map((text) => html('p', text)));
  if (!mesh) return show(element('view'), !lost && empty('Reading the mesh…'));
  show(element('summary'), summary());
  show(element('store'), mesh.store && html('p', mesh.store));
  show(element('view'), view(at));
  // The graph is fitted to a space whose size is known only once it is there.
  if (measure()) show(element('view'), view(at));
}

let space = { width: 0, height: 0 };

function measure() {
  const { width, height } = document.querySelector('.canvas')?.getBoundingClientRect() ?? space;
  const changed = width !== space.width || height !== space.height;
  space = { width, height };
  return changed;
}

function view(at) {
  switch (at.view) {
    case 'agents':
      return agents(mesh, search());
    case 'suspicious':
      return suspicious(mesh, search());
    case 'request':
      return request(known('request', { id: search() }), search(), mesh);
    case 'sessions': {
      const chosen = chosenSession(at);
      return sessions(known('sessions', sessionsQuery(at)), chosen, chosen && known('replay', chosen), at, mesh.now_ms);
    }
    default:
      return [graph(mesh, at, search(), space), panel(lost ? { ...mesh, problems: [lost] } : mesh, at, known('profile', { agent: at.agent })?.profile)];
  }
}

function summary() {
  const { total } = mesh;
  const instances = mesh.agents.flatMap((agent) => agent.instances);
  const ready = instances.filter(({ state }) => state === 'ready').length;
  const failing = mesh.troubled.filter(({ level }) => level === 'bad').length;
  return [
    figure('agents', count(mesh.agents.length)),
    figure('failing', count(failing), failing > 0 && 'bad'),
    figure('instances ready', `${count(ready)} of ${count(instances.length)}`, ready < instances.length && 'warn'),
    figure('calls', rate(total.rate)),
    figure('failed', percent(total.failed, total.calls), isFailing(total) && 'bad'),
    figure('refused', percent(total.refused, total.calls), isRefusing(total) && 'warn'),
    figure('P50', duration(total.p50_ms)), figure('P95', duration(total.p95_ms)), figure('P99', duration(total.p99_ms)),
    trend(total.trend),
  ];
}

let wake = () => {};
let stale = false;

/** Draws what is known at once, and asks for the rest. */
function changed() {
  stale = true;
  draw();
  wake();
}

addEventListener('hashchange', changed);
addEventListener('resize', draw);
document.addEventListener('visibilitychange', changed);
element('search').addEventListener('input', () => {
  const [at, q] = [place(), element('search').value || null];
  // A search replaces what was chosen. A session's id may look like a context's.
  const view = at.view !== 'sessions' && REQUEST_ID.test(q?.trim()) ? 'request' : at.view;
  history.replaceState(null, '', link({ view, only: at.only, agent: view === 'sessions' ? at.agent : null, q }));
  if (Object.hasOwn(SEARCHES, view)) changed();
  else draw();
});
element('login').addEventListener('submit', (event) => {
  event.preventDefault();
  sessionStorage.setItem('token', element('token').value.trim());
  element('token').value = '';
  element('login').close();
  changed();
});
steer(element('view'));

// One request at a time, so that answers cannot cross; none while nobody is looking.
for (draw(); ;) {
  stale = false;
  if (!document.hidden && !element('login').open) await refresh().catch(reportError);
  if (!stale) await new Promise((resolve) => setTimeout((wake = resolve), REFRESH_MS));
}
