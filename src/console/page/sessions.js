// Sessions: the latest ones, and one of them turn by turn.

import { agentLink, empty, html, link } from './dom.js';
import { ago, badge, clock, duration, figure, plural, readable, span, ticks } from './format.js';

/** `list` and `replay` are answers from the server: undefined until they come, or with `problem`. */
export function sessions(list, chosen, replay, at, now) {
  if (!list) return empty('Looking for sessions…');
  if (list.problem) return empty('Sessions cannot be shown', list.problem);
  if (!chosen) {
    return empty('No sessions', 'A call with the header ', html('code', 'Agent-Reach-Session-ID: new'), ' opens one, and its turns are kept for 24 hours. The search takes a whole session id.');
  }
  const row = ({ agent, scope, session_id: id, last_turn_at: last }) =>
    html('a.session', { href: link({ view: 'sessions', agent: at.agent, q: at.q, of: agent, scope, id }), 'aria-current': id === chosen.id && agent === chosen.agent && scope === chosen.scope },
      html('b', `${callerOf(scope)} → ${agent}`), html('span.code', id), html('span.muted', last && ago(last, now)));
  return html('div.sessions',
    html('nav', { 'aria-label': 'Sessions' },
      html('h3', at.agent ? ['Of ', at.agent, ' · ', html('a', { href: link({ view: 'sessions' }) }, 'all')] : 'Latest sessions'),
      list.sessions.map(row)),
    html('section', { 'data-key': JSON.stringify(chosen) },
      !replay ? null : replay.problem ? empty('No replay', replay.problem) : timeline(chosen, replay.turns)));
}

/** A scope is the caller's name, or for a gateway's user the JSON list [gateway, issuer, subject]. */
const callerOf = (scope) => /[a-z0-9./-]+/.exec(scope)?.[0] ?? scope;

const header = (message, name) => message?.headers.find(([found]) => found === name)?.[1];

function levelOf(turn) {
  if (turn.state !== 'answered' || turn.status >= 500) return 'bad';
  return turn.status >= 400 || header(turn.response, 'agent-reach-suspicious') ? 'warn' : 'good';
}

function timeline({ agent, scope, id }, turns) {
  const begins = (turn) => Date.parse(turn.started_at);
  const start = begins(turns[0]);
  const length = Math.max(1, ...turns.map((turn) => begins(turn) + turn.duration_ms - start));
  const failed = turns.filter((turn) => levelOf(turn) === 'bad').length;
  const row = (turn, at) => html('details.turn', { class: levelOf(turn) },
    html('summary',
      html('span.muted', turn.turn),
      html('span', html('b', turn.capability ?? `${turn.method} ${turn.target}`), turn.intent && badge(turn.intent)),
      // A change of instance is worth seeing, since a session prefers to stay on one.
      html('span', { class: at > 0 && turns[at - 1].instance !== turn.instance ? 'moved' : 'muted' }, turn.instance),
      html('span', badge(turn.status ?? turn.state.replace('_', ' '), levelOf(turn)), header(turn.response, 'agent-reach-suspicious') && badge('suspicious', 'warn')),
      span(begins(turn) - start, turn.duration_ms, length),
      html('span.number', duration(turn.duration_ms))),
    html('p.example', `${clock(turn.started_at)} · message `, html('span', turn.message_id), ' · context ', html('span', turn.context_id)),
    html('div.exchange', message(`${turn.method} ${turn.target}`, turn.request), message(`Answer ${turn.status ?? ''}`, turn.response)));
  return [
    html('h2', agentLink(callerOf(scope)), ' → ', agentLink(agent)),
    html('p.code.muted', id, scope !== callerOf(scope) && ` · ${scope}`),
    html('div.figures.wide',
      figure(turns.length === 1 ? 'turn' : 'turns', turns.length), figure('failed', failed, failed > 0 && 'bad'),
      figure('began', clock(start)), figure('lasted', duration(length)),
      figure('served by', plural(new Set(turns.map((turn) => turn.instance)).size, 'instance'))),
    html('div.axis', html('span', '#'), html('span', 'Capability'), html('span', 'Instance'), html('span', 'Result'),
      ticks(length), html('span.number', 'Took')),
    turns.map(row),
  ];
}

function message(title, said) {
  if (!said) return html('div', html('h4', 'No answer'));
  return html('div',
    html('h4', title),
    said.payload ? html('pre.payload', readable(indented(said.payload)), said.truncated && '\n… cut short') : html('p.muted', 'No payload was kept.'),
    html('details', html('summary', plural(said.headers.length, 'header')), html('pre', said.headers.map(([name, value]) => `${name}: ${readable(value)}`).join('\n'))));
}

/** Indents JSON without parsing its values, which would round large numbers. */
function indented(text) {
  try {
    JSON.parse(text);
  } catch {
    return text;
  }
  let depth = 0;
  const line = () => `\n${'  '.repeat(Math.min(depth, 20))}`;
  return text.replace(/"(?:[^"\\]|\\.)*"|\{\s*\}|\[\s*\]|[{}[\],:]|\s+/g, (token) => {
    if (token === '{' || token === '[') return (depth++, token + line());
    if (token === '}' || token === ']') return (depth--, line() + token);
    return token === ',' ? `,${line()}` : token === ':' ? ': ' : token.trim();
  });
}
