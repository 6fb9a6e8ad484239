// Beside the graph: what needs attention, or everything about one agent or one edge.

import { agentLink, empty, html, link, requestLink, table } from './dom.js';
import { ago, badge, count, duration, figure, outcome, percent, plural, rate, readable, trend } from './format.js';
import { STATE_LEVEL, causesOf, isFailing, isRefusing, isStuck, readiness, worstFirst } from './model.js';

/** The rest of a long list is in the table of agents. */
const MOST_CARDS = 30;
const MOST_CAUSES = 2;
const MOST_NAMES = 3;

const REASONS = { schema: 'breaks its schema', no_confidence: 'gives no confidence', apology: 'is an apology' };
export const reasonsOf = ({ reasons }) =>
  reasons.split(', ').map((reason) => (Object.hasOwn(REASONS, reason) ? REASONS[reason] : reason)).join(', ');

export function panel(mesh, at, profile) {
  const agent = mesh.byName.get(at.agent);
  const edge = agent?.callers.find(({ from }) => from === at.from);
  const back = html('a.back', { href: link({ only: at.only, q: at.q }) }, '← Overview');
  let content = attention(mesh, at);
  if (edge) content = [back, aboutEdge(mesh, edge)];
  else if (agent) content = [back, aboutAgent(mesh, agent, profile)];
  else if (at.agent) content = [back, empty('No such agent', at.agent, ' is not registered, and has no recent calls.')];
  return html('aside', { 'data-key': `${at.agent} ${at.from}` }, content);
}

function attention(mesh, at) {
  if (mesh.troubled.length > 0) {
    const more = mesh.troubled.length - MOST_CARDS;
    return [
      html('h2', 'Needs attention'),
      mesh.troubled.slice(0, MOST_CARDS).map((agent) => card(mesh, agent, at)),
      more > 0 && html('a', { href: link({ view: 'agents' }) }, `and ${plural(more, 'more agent')}`),
    ];
  }
  const top = (title, measure) => mesh.edges.length > 0 && [
    html('h3', title),
    edgeTable('Edge', [...mesh.edges].sort((a, b) => b[measure] - a[measure]).slice(0, 6), (edge) => `${edge.from.split('/')[1]} → ${edge.to.split('/')[1]}`),
  ];
  // With a store or the server away, silence proves nothing.
  const calm = mesh.problems.length > 0 ? 'See the warning above' : mesh.agents.length === 0 ? 'No agent is running' : 'Nothing needs attention';
  return [
    html('h2', calm),
    mesh.edges.length === 0 && html('p.muted', 'No calls in this window. One appears a few seconds after it ends.'),
    top('Busiest', 'calls'),
    top('Slowest', 'p95_ms'),
  ];
}

function card(mesh, agent, at) {
  const causes = [...causesOf(agent.callers.filter((edge) => isFailing(edge) || isRefusing(edge))), ...unroutedOf(agent)];
  const sick = agent.instances.find(({ state, reason }) => reason && !state.startsWith('drain'));
  const suspicion = mesh.suspicions.find((found) => found.agent === agent.name);
  return html('article.card', { class: agent.level, 'data-key': agent.name },
    html('a.name', { href: link({ agent: agent.name, only: at.only }) }, agent.name),
    html('p.finding', agent.findings.join(' · ')),
    agent.gone && html('p.detail', `Its last instance was seen ${ago(agent.registered_ms, mesh.now_ms)}.`),
    causes.slice(0, MOST_CAUSES).map((cause) => [
      html('p', outcome(cause), ' for ', names(cause.callers), html('span.muted', `, ${ago(cause.last_seen_ms, mesh.now_ms)}`)),
      html('p.detail', readable(cause.detail ?? cause.path)),
    ]),
    sick && html('p.detail', `${sick.id}: ${sick.reason}`),
    suspicion && html('p.detail', `An answer of ${suspicion.capability ?? 'the agent'} ${reasonsOf(suspicion)}.`),
    hint(agent));
}

function hint({ suspects, origins }) {
  if (suspects.length === 0) return null;
  const deeper = origins.map(({ name }) => name).filter((name) => !suspects.includes(name));
  return html('p.hint', 'Its calls to ', names(suspects), ' go wrong: look there first.', deeper.length > 0 && [' It begins at ', names(deeper), '.']);
}

const unroutedOf = (agent) => causesOf([{ from: agent.name, causes: agent.unrouted }]);

function names(list) {
  const shown = list.slice(0, MOST_NAMES).map((name, at) => [at > 0 && ', ', agentLink(name)]);
  return [shown, list.length > MOST_NAMES && ` and ${list.length - MOST_NAMES} more`];
}

function figures(of) {
  return of.calls > 0 && [
    html('div.figures',
      figure(plural(of.calls, 'call'), rate(of.rate)),
      figure('failed', percent(of.failed, of.calls), isFailing(of) && 'bad'),
      figure('refused', percent(of.refused, of.calls), isRefusing(of) && 'warn'),
      figure('P50', duration(of.p50_ms)), figure('P95', duration(of.p95_ms)), figure('P99', duration(of.p99_ms))),
    trend(of.trend),
  ];
}

function why(causes, now) {
  return causes.length > 0 && [
    html('h3', 'What goes wrong'),
    causes.map((cause) => html('article.card', { class: cause.failed ? 'bad' : 'warn', 'data-key': cause.key },
      html('p', outcome(cause), ` ${plural(cause.calls, 'time')}, last ${ago(cause.last_seen_ms, now)}, for `, names(cause.callers)),
      cause.detail && html('p.detail', readable(cause.detail)),
      html('p.example', 'Such as ', html('span', cause.path), cause.instance && [' on ', html('span', cause.instance)], cause.trace_id ? [', trace ', requestLink(cause.trace_id)] : null))),
  ];
}

function suspicions(list, total) {
  return total > 0 && [
    html('h3', `Suspicious results (${count(total)})`),
    list.slice(0, 3).map((found) => html('p.detail', `An answer of ${found.capability ?? 'the agent'} to ${found.caller} ${reasonsOf(found)}.`)),
    html('a', { href: link({ view: 'suspicious' }) }, 'All suspicious results'),
  ];
}

function edgeTable(heading, edges, name) {
  return table([heading, '>Rate', '>Failed', '>P95'], edges, (edge) => `${edge.from} ${edge.to}`, (edge) => [
    html('a.dot', { href: link({ agent: edge.to, from: edge.from }), class: edge.level }, name(edge)),
    rate(edge.rate),
    html('span', { class: isFailing(edge) && 'bad' }, percent(edge.failed, edge.calls)),
    duration(edge.p95_ms),
  ]);
}

function aboutEdge(mesh, edge) {
  return [
    html('h2', agentLink(edge.from), ' → ', agentLink(edge.to)),
    figures(edge),
    isStuck(edge) && html('p.warn', `${plural(edge.open.calls, 'call')} unanswered for up to ${duration(edge.open.oldest_ms)}`),
    edge.level !== 'good' && hint(mesh.byName.get(edge.to)),
    why(causesOf([edge]), mesh.now_ms),
    suspicions(mesh.suspicions.filter(({ agent, caller }) => agent === edge.to && caller === edge.from), edge.suspicious),
  ];
}

function aboutAgent(mesh, agent, profile) {
  const edges = (title, list, end) => list.length > 0 && [html('h3', title), edgeTable('Agent', [...list].sort(worstFirst), (edge) => edge[end])];
  const offered = [...(profile?.capabilities ?? []).map(capabilityCard), ...(profile?.skills ?? []).map(skill)];
  return [
    html('h2', agent.name),
    html('p.muted', [agent.display_name, readiness(agent), ...(profile?.groups ?? [])].filter(Boolean).join(' · ')),
    agent.findings.length > 0 && html('p.finding', { class: agent.level }, agent.findings.join(' · ')),
    figures(agent),
    hint(agent),
    why([...causesOf(agent.callers), ...unroutedOf(agent)], mesh.now_ms),
    suspicions(mesh.suspicions.filter((found) => found.agent === agent.name), agent.suspicious),
    agent.instances.length > 0 && [html('h3', 'Instances'), agent.instances.map(instance)],
    edges('Called by', agent.callers, 'from'),
    edges('Calls', agent.callees, 'to'),
    profile && [html('h3', 'Capabilities'), offered.length > 0 ? offered : html('p.muted', profile.capabilities ? 'None.' : 'None declared, so every path is open.')],
    agent.instances.length > 0 && html('p.more', html('a', { href: link({ view: 'sessions', agent: agent.name }) }, 'Its sessions')),
  ];
}

function instance({ id, state, reason, address, version, weight, backlog, last_pause_ms: pause }) {
  const facts = [address, version && `version ${version}`, `weight ${weight}`, `backlog ${backlog}`, pause && `last pause ${duration(pause)}`];
  return html('div.item.instance',
    html('p', html('b', id), badge(state, STATE_LEVEL[state])),
    reason && html('p', { class: STATE_LEVEL[state] }, reason) || null,
    html('p.muted', facts.filter(Boolean).join(' · ')));
}

function capabilityCard(capability) {
  const marks = [capability.effect, ...(capability.intents ?? []), capability.protocol, ...['long_running', 'exclusive', 'execute_once', 'sensitive'].filter((flag) => capability[flag])];
  const schema = (title, value) => value && html('details', html('summary', title), html('pre', JSON.stringify(value, null, 2)));
  return html('div.item.capability',
    html('p', html('b', capability.name), marks.filter(Boolean).map((mark) => badge(mark))),
    html('p.muted', [capability.path ?? `/${capability.name}`, capability.description, capability.required_claims && `needs ${capability.required_claims.join(', ')}`].filter(Boolean).join(' · ')),
    schema('Input schema', capability.input_schema),
    schema('Output format', capability.output_format));
}

const skill = ({ name, description }) => html('div.item', html('p', html('b', name), badge('skill')), html('p.muted', description));
