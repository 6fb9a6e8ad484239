// The views that are tables: every agent, and the suspicious results.

import { agentLink, empty, html, link, requestLink, table } from './dom.js';
import { ago, badge, duration, percent, plural, rate, trend } from './format.js';
import { isFailing, isRefusing, matches, readiness } from './model.js';
import { reasonsOf } from './panel.js';

const MOST_BADGES = 4;

export function agents(mesh, search) {
  const healthy = mesh.agents.filter(({ level }) => level === 'good');
  const found = [...mesh.troubled, ...healthy].filter((agent) => matches(agent, search));
  if (found.length === 0) return empty('No agents', search ? 'None matches the search.' : 'None is registered.');
  const headings = ['Agent', 'Instances', 'Problems', '>Called', 'Trend', '>Failed', '>Refused', '>P50', '>P95', '>P99', 'Capabilities'];
  return html('div.sheet', { 'data-key': 'agents' }, table(headings, found, (agent) => agent.name, (agent) => [
    [html('a.name.dot', { href: link({ agent: agent.name }), class: agent.level }, agent.name), agent.display_name && html('p.muted', agent.display_name)],
    html('span.line', readiness(agent)),
    html('span', { class: agent.level }, agent.findings.join(' · ')),
    rate(agent.rate),
    trend(agent.trend),
    html('span', { class: isFailing(agent) && 'bad' }, percent(agent.failed, agent.calls)),
    html('span', { class: isRefusing(agent) && 'warn' }, percent(agent.refused, agent.calls)),
    duration(agent.p50_ms), duration(agent.p95_ms), duration(agent.p99_ms),
    [agent.capabilities.slice(0, MOST_BADGES).map((name) => badge(name)), agent.capabilities.length > MOST_BADGES && ` +${agent.capabilities.length - MOST_BADGES}`],
  ]));
}

export function suspicious(mesh, search) {
  const found = mesh.suspicions.filter((one) => Object.values(one).join(' ').toLowerCase().includes(search.toLowerCase()));
  if (found.length === 0) {
    return empty('No suspicious results', 'An answer is suspicious if it breaks its capability’s output_format, lacks a declared confidence, or is a stock apology.');
  }
  const session = ({ agent, caller, scope, session_id: id }) =>
    id && html('a.code', { href: link({ view: 'sessions', agent, of: agent, scope: scope ?? caller, id }) }, id);
  return html('div.sheet', { 'data-key': 'suspicious' },
    html('p.muted', `${plural(mesh.total.suspicious, 'suspicious result')} in this window. These are examples; the audit log has every one.`),
    table(['Reported', 'Agent', 'Capability', 'The answer', 'Caller', 'Instance', 'Message and trace', 'Session'], found, (one) => `${one.agent} ${one.message_id}`, (one) => [
      html('span.line', ago(one.at_ms, mesh.now_ms)), agentLink(one.agent), one.capability, html('span.warn', reasonsOf(one)), agentLink(one.caller), one.instance,
      [html('p.code', one.message_id), one.trace_id && requestLink(one.trace_id)], session(one),
    ]));
}
