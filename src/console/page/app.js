// Asks the server, and draws whichever view the address names.

import { choices, empty, html, link, place, show } from './dom.js';
import { clock, count, duration, figure, percent, rate, trend } from './format.js';
import { graph, steer } from './graph.js';
import { isFailing, isRefusing, judge } from './model.js';
import { panel } from './panel.js';
import { sessions } from './sessions.js';
import { agents, suspicious } from './tables.js';

const REFRESH_MS = 2000;
/** Longer than the server waits for both of its stores. */
const PATIENCE_MS = 30_000;
const WINDOWS = [['1 min', '60'], ['5 min', '300']];

const element = (id) => document.getElementById(id);
const search = () => element('search').value.trim();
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
  answers.set(route, { url, answer });
  return answer;
}

const sessionsQuery = (at) => ({ agent: at.agent, id: search() || (!at.scope && at.id) });

/** The session that the address names, else the first in the list. */
function chosenSession(at) {
  if (at.scope && !search()) return { agent: at.of, scope: at.scope, id: at.id };
  const listed = known('sessions', sessionsQuery(at))?.sessions ?? [];
  const found = listed.find(({ agent, scope }) => agent === at.of && scope === at.scope) ?? listed[0];
  return found && { agent: found.agent, scope: found.scope, id: found.session_id };
}

async function refresh() {
  const at = place();
  const answer = await ask('mesh', { window: windowOf(at) });
  lost = answer.problem;
  if (!lost) mesh = judge(answer);
  if (at.view === 'sessions') {
    const query = sessionsQuery(at);
    // Finding a session by its id reads every index, so it is not repeated.
    if (!query.id || !known('sessions', query)?.sessions) await ask('sessions', query);
    const chosen = chosenSession(at);
    if (chosen) await ask('replay', chosen);
    // The newest session is only the first choice: one that opens later must not replace it.
    if (chosen && !at.id && !search() && place().view === 'sessions' && !place().id) {
      history.replaceState(null, '', link({ ...place(), of: chosen.agent, scope: chosen.scope, id: chosen.id }));
    }
  } else if (at.agent) {
    await ask('profile', { agent: at.agent });
  }
  draw();
}

function draw() {
  const at = place();
  const tab = (view, label, number) =>
    html('a', { href: link({ view }), 'aria-current': (at.view ?? null) === view }, label, number > 0 && html('span.badge.warn', count(number)));
  show(element('tabs'), tab(null, 'Topology'), tab('agents', 'Agents'), tab('suspicious', 'Suspicious', mesh?.total.suspicious), tab('sessions', 'Sessions'));
  element('search').placeholder = at.view === 'sessions' ? 'Session id' : 'Agent, instance or capability';
  show(element('clock'),
    choices(WINDOWS.map(([label, window]) => [label, link({ ...at, window }), window === windowOf(at)])),
    mesh && html('span.dot', { class: lost ? 'bad' : 'good' }, `${lost ? 'As of' : 'Live'} ${clock(mesh.now_ms)}`));
  show(element('problems'), element('login').open ? [] : (lost ? [lost] : mesh?.problems ?? []).map((text) => html('p', text)));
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
    case 'sessions': {
      const chosen = chosenSession(at);
      return sessions(known('sessions', sessionsQuery(at)), chosen, chosen && known('replay', chosen), at, mesh.now_ms);
    }
    default:
      return [graph(mesh, at, search(), space), panel(mesh, at, known('profile', { agent: at.agent })?.profile)];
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

let viewed = place().view;
addEventListener('hashchange', () => {
  if (viewed !== place().view) element('search').value = '';
  viewed = place().view;
  changed();
});
addEventListener('resize', draw);
document.addEventListener('visibilitychange', changed);
element('search').addEventListener('input', () => {
  const at = place();
  if (!at.view && at.agent) history.replaceState(null, '', link({}));
  if (at.view === 'sessions') changed();
  else draw();
});
element('view').addEventListener('click', (event) => {
  if (!event.target.closest('.tools a')) return;
  element('search').value = '';
  draw();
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
