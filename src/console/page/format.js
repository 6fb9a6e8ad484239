// How figures are written and drawn.

import { html, svg } from './dom.js';

/** The status of a call whose caller left before the answer. */
export const CALLER_LEFT = 499;

const NONE = '–';
const compact = new Intl.NumberFormat('en', { notation: 'compact', maximumSignificantDigits: 3 });
const rough = (value) => (value >= 10 ? compact.format(Math.round(value)) : String(+value.toPrecision(2)));

export const count = (value) => value.toLocaleString('en');
export const plural = (value, noun) => `${count(value)} ${noun}${value === 1 ? '' : 's'}`;
/** Keeps both ends, since long names mostly differ at one of them. */
export const clip = (text, length) => (text.length > length ? `${text.slice(0, length >> 1)}…${text.slice(1 + (length >> 1) - length)}` : text);
export const clock = (time) => new Date(time).toLocaleTimeString('en-GB');

/** Spells out the escapes of JSON and of sidecars' errors, but for what cannot be seen or would end a string. */
export const readable = (text) => text.replace(/\\\\|(?:\\u[0-9a-f]{4})+|\\u\{([0-9a-f]{1,5})\}/gi, (escape, point) => {
  const letters = point ? String.fromCodePoint(parseInt(point, 16)) : JSON.parse(`"${escape}"`);
  return /["\\\p{Cc}\p{Cs}\p{Bidi_Control}]/u.test(letters) ? escape : letters;
});

export function outcome({ status, code, deferred }) {
  const source = code ?? (status === CALLER_LEFT ? 'the caller gave up waiting' : 'from the agent');
  return html('code', `${status} ${source}${deferred ? ', after its 202' : ''}`);
}

export function rate(perSecond) {
  if (!perSecond) return NONE;
  return perSecond < 0.1 ? `${rough(perSecond * 60)}/min` : `${rough(perSecond)}/s`;
}

export function duration(ms) {
  if (ms === null || ms === undefined) return NONE;
  if (ms < 999.5) return `${rough(ms)} ms`;
  return ms < 120e3 ? `${rough(ms / 1e3)} s` : `${rough(ms / 60e3)} min`;
}

export function percent(part, whole) {
  if (!part || !whole) return NONE;
  const share = Math.min(100, (100 * part) / whole);
  return share < 0.1 ? '<0.1%' : `${rough(share)}%`;
}

export function ago(time, now) {
  const seconds = Math.max(0, Math.round((now - new Date(time)) / 1000));
  if (seconds < 60) return `${seconds} s ago`;
  return seconds < 3600 ? `${Math.floor(seconds / 60)} min ago` : `${Math.floor(seconds / 3600)} h ago`;
}

/** Calls in each ten seconds, with the failed and the refused at the foot of each bar. */
export function trend(periods) {
  const most = Math.max(1, ...periods.map(([calls]) => calls));
  const bar = (kind, at, value) => {
    const height = Math.max(1.5, (24 * value) / most);
    return value > 0 && svg(`rect.${kind}`, { x: at + 0.1, width: 0.8, y: 24 - height, height });
  };
  const shape = { viewBox: `0 0 ${periods.length} 24`, preserveAspectRatio: 'none', role: 'img', 'aria-label': 'Calls over time' };
  return svg('svg.trend', shape, periods.map(([calls, failed, refused], at) =>
    [bar('calls', at, calls), bar('warn', at, failed + refused), bar('bad', at, failed)]));
}

/** A bar on a timeline that is `length` long. */
export function span(start, took, length) {
  const share = (ms) => `${((99 * ms) / length).toFixed(2)}%`;
  return svg('svg.bar', svg('rect', { x: share(start), width: share(Math.max(took, length / 200)), y: 3, height: 12, rx: 2 }));
}

export const ticks = (length) => html('span.ticks', [0, 0.25, 0.5, 0.75, 1].map((part) => html('span', part ? duration(part * length) : '0')));

export const figure = (label, value, level) => html('div.figure', html('b', { class: level }, value), html('span', label));

export const badge = (text, level) => html('span.badge', { class: level }, text);
