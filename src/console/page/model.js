// Judging the mesh: what is wrong, how badly, and what to look at first.

import { CALLER_LEFT, duration, percent, plural } from './format.js';

/** The success objective is 99%. A few refusals are ordinary: callers make mistakes. */
const FAILING = 0.01;
const REFUSING = 0.05;

/** An open call is stuck once it has taken this many times as long as the slowest lately did. */
const STUCK = 3;

const RANK = { bad: 0, warn: 1, good: 2 };
export const STATE_LEVEL = { ready: 'good', degraded: 'warn', unhealthy: 'bad', draining: 'warn', drained: 'warn' };

export const isFailing = ({ calls, failed }) => failed > 0 && failed >= calls * FAILING;
export const isRefusing = ({ calls, refused }) => refused > 0 && refused >= calls * REFUSING;

export const isStuck = ({ open, p99_ms: p99 }) => open.calls > 0 && open.oldest_ms > STUCK * (p99 ?? 0);
const goesWrong = (edge) => isFailing(edge) || isRefusing(edge) || isStuck(edge);

export const worstFirst = (a, b) =>
  RANK[a.level] - RANK[b.level] || b.failed - a.failed || b.refused - a.refused || b.calls - a.calls;

/** Links agents with their edges, and gives each a `level`: bad, warn or good. */
export function judge(mesh) {
  const byName = new Map(mesh.agents.map((agent) => [agent.name, agent]));
  for (const agent of mesh.agents) {
    [agent.namespace, agent.id] = agent.name.split('/');
    agent.instances.filter(({ drained }) => drained).forEach((instance) => (instance.state = 'drained'));
    Object.assign(agent, { callers: [], callees: [] });
  }
  for (const edge of mesh.edges) {
    edge.level = isFailing(edge) ? 'bad' : goesWrong(edge) || edge.suspicious ? 'warn' : 'good';
    byName.get(edge.from).callees.push(edge);
    byName.get(edge.to).callers.push(edge);
  }
  mesh.agents.forEach(judgeAgent);
  const troubled = mesh.agents.filter((agent) => agent.level !== 'good');
  for (const agent of troubled) {
    agent.origins = originsOf(agent, byName);
    agent.origins.forEach((origin) => (origin.urgency = Math.min(origin.urgency, agent.urgency)));
  }
  // An agent whose own calls go wrong is likely passing that on, so its callees come first.
  const follows = (agent) => Number(agent.suspects.length > 0);
  troubled.sort((a, b) => a.urgency - b.urgency || follows(a) - follows(b) || worstFirst(a, b));
  return { ...mesh, byName, troubled };
}

function judgeAgent(agent) {
  const { instances, callers, callees, unrouted, open } = agent;
  const inState = (state) => instances.filter((instance) => instance.state === state).length;
  agent.ready = inState('ready');
  agent.gone = instances.length === 0 && agent.registered_ms !== null;
  agent.missing = instances.length === 0 && agent.calls > 0;
  const down = agent.gone || (instances.length > 0 && agent.ready + inState('degraded') === 0);
  const of = (state) => inState(state) > 0 && `${inState(state)} of ${plural(instances.length, 'instance')} ${state}`;
  const failing = callers.some(isFailing);
  const abandoned = callers.filter(isFailing).some(({ causes }) => causes.some(({ status }) => status === CALLER_LEFT));
  agent.findings = [
    agent.gone ? 'no instance is left' : agent.missing && failing && 'not registered',
    failing && `${percent(agent.failed, agent.calls)} of calls fail`,
    abandoned && 'callers give up waiting',
    callers.some(isStuck) && `${plural(open.calls, 'call')} unanswered for up to ${duration(open.oldest_ms)}`,
    of('unhealthy'),
    of('degraded'),
    of('draining'),
    of('drained'),
    callers.some(isRefusing) && `${percent(agent.refused, agent.calls)} of calls refused`,
    unrouted.length > 0 && `${plural(unrouted.reduce((sum, { calls }) => sum + calls, 0), 'call')} to a capability found no agent`,
    agent.suspicious > 0 && plural(agent.suspicious, 'suspicious result'),
  ].filter(Boolean);
  agent.level = down || failing ? 'bad' : agent.findings.length > 0 ? 'warn' : 'good';
  agent.urgency = RANK[agent.level];
  agent.suspects = callers.some(goesWrong) ? callees.filter((edge) => goesWrong(edge) && edge.to !== agent.name).map((edge) => edge.to) : [];
}

/** The agents at which this one's suspects, and theirs, end. */
function originsOf(agent, byName) {
  const reached = new Set(agent.suspects);
  reached.forEach((name) => byName.get(name).suspects.forEach((next) => reached.add(next)));
  return [...reached].map((name) => byName.get(name)).filter(({ suspects }) => suspects.length === 0);
}

/** The causes of these edges together, failures and the commonest first, each with its callers. */
export function causesOf(edges) {
  const causes = new Map();
  for (const edge of [...edges].sort(worstFirst)) {
    for (const cause of edge.causes) {
      // As sidecars do, it takes words with a digit for ids.
      const key = `${cause.status} ${cause.code} ${cause.deferred} ${(cause.detail ?? cause.path).split(/[ /]/).filter((word) => !/\d/.test(word))}`;
      const known = causes.get(key) ?? { ...cause, calls: 0, callers: [] };
      const latest = cause.last_seen_ms > known.last_seen_ms ? cause : known;
      causes.set(key, { ...latest, key, calls: known.calls + cause.calls, callers: [...known.callers, edge.from] });
    }
  }
  return [...causes.values()].sort((a, b) => b.failed - a.failed || b.calls - a.calls);
}

export function matches(agent, search) {
  const texts = [agent.name, agent.display_name ?? '', ...agent.capabilities, ...agent.instances.map(({ id }) => id)];
  return texts.some((text) => text.toLowerCase().includes(search.toLowerCase()));
}

export function readiness(agent) {
  if (agent.instances.length > 0) return `${agent.ready}/${agent.instances.length} ready`;
  if (agent.gone) return 'no instances';
  return agent.missing ? 'not registered' : 'only calls';
}
