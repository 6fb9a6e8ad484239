// The topology: a box for each agent, and an arrow for each pair that has calls.

import { choices, empty, html, link, svg } from './dom.js';
import { clip, duration, percent, plural, rate } from './format.js';
import { SHORT_NAMESPACE, layOut, linesOf } from './layout.js';
import { isFailing, isRefusing, isStuck, matches, readiness, worstFirst } from './model.js';

/** In a mesh with more agents than this, choosing one shows only its neighbours. */
const SMALL_MESH = 12;
const MARGIN = 28;
const MOST_ENLARGED = 1.15;
const ARROW = 8;

let drawn = { key: null };
let camera = { key: null };
/** The agent under the pointer. */
let pointed;

/** `space` is the size in pixels that the drawing has. */
export function graph(mesh, at, search, space) {
  const chosen = mesh.byName.has(at.agent) ? at.agent : null;
  const { agents, edges, caption } = select(mesh, at, chosen, search);
  const tools = html('div.tools',
    choices([
      ['Everything', link({}), !at.only && !caption],
      ['Only problems', link({ only: 'problems' }), at.only === 'problems' && !caption],
    ]),
    html('span.muted', caption ?? `${plural(agents.length, 'agent')}, ${plural(edges.length, 'edge')}`),
    legend());
  if (agents.length === 0) return html('div.graph', tools, html('div.canvas', nothing(mesh, search)));

  const aspect = Math.round((8 * space.width) / space.height) / 8 || 1;
  const names = agents.map((agent) => agent.name);
  const key = JSON.stringify([names, edges.map(({ from, to }) => [from, to]), aspect]);
  if (drawn.key !== key) drawn = { key, ...layOut(names, edges, aspect) };
  const subject = `${caption} ${at.only}`;
  if (camera.key !== subject) camera = { key: subject, x: 0, y: 0, zoom: 1 };

  const scale = Math.min(MOST_ENLARGED, space.width / (drawn.width + 2 * MARGIN), space.height / (drawn.height + 2 * MARGIN));
  const fit = `translate(${(space.width - drawn.width * scale) / 2} ${(space.height - drawn.height * scale) / 2}) scale(${scale})`;
  const isChosen = (edge) => edge.to === chosen && edge.from === at.from;
  const isAside = (edge) => chosen && (at.from ? !isChosen(edge) : edge.from !== chosen && edge.to !== chosen);
  const routed = edges.map((edge, index) => ({ ...edge, points: drawn.routes[index], aside: isAside(edge) })).sort(worstFirst);
  const mixed = agents.some(({ namespace }) => namespace !== agents[0].namespace);
  const taken = [];
  const labels = drawn.dense ? [] : routed.map((edge) => label(edge, taken, at));
  return html('div.graph', tools, html('div.canvas',
    svg('svg.topology', { class: drawn.dense && 'dense', 'aria-label': 'Who calls whom' },
      svg('g.camera', { transform: cameraTransform() }, svg('g', { transform: fit },
        // Bottom to top: what is well, then what is not.
        [true, false].map((well) => [
          routed.filter(({ level }) => (level === 'good') === well).reverse().map((edge) => arrow(edge, at)),
          agents.filter(({ level }) => (level === 'good') === well).map((agent) => node(agent, agent.name === chosen, mixed, at)),
        ]),
        svg('g', labels))))));
}

function select(mesh, at, chosen, search) {
  const around = (names, edges, caption) => {
    const shown = new Set([...names, ...edges.flatMap(({ from, to }) => [from, to])]);
    return { agents: mesh.agents.filter(({ name }) => shown.has(name)), edges, caption };
  };
  const touching = (names) => mesh.edges.filter(({ from, to }) => names.has(from) || names.has(to));
  if (chosen && mesh.agents.length > SMALL_MESH) {
    return around([chosen], touching(new Set([chosen])), `${chosen}, its callers and what it calls`);
  }
  if (search) {
    const found = new Set(mesh.agents.filter((agent) => matches(agent, search)).map(({ name }) => name));
    return around(found, touching(found), `${plural(found.size, 'agent')} found, with neighbours`);
  }
  if (at.only === 'problems') {
    return around(mesh.troubled.map(({ name }) => name), mesh.edges.filter(({ level }) => level !== 'good'));
  }
  return mesh;
}

function nothing(mesh, search) {
  if (search) return empty('No agent matches', 'The search looks at names, instances and capabilities.');
  if (mesh.agents.length > 0) return empty('No problems', 'Every instance is healthy, and no edge is failing.');
  return empty('No agents yet', 'An agent appears when its sidecar has registered it, or has made a call.');
}

const legend = () => html('div.legend', html('i.muted', 'edges: rate · P95'),
  html('span.good', 'healthy'), html('span.warn', 'degraded, refused or suspicious'), html('span.bad', 'failing'));

/** A small box names its namespace only in a graph that is `mixed` from several. */
function node(agent, chosen, mixed, at) {
  const { x, y, width, height } = drawn.boxes.get(agent.name);
  const absent = agent.instances.length === 0;
  const below = agent.namespace.length > SHORT_NAMESPACE ? [...linesOf(agent.namespace), readiness(agent)] : [`${agent.namespace} · ${readiness(agent)}`];
  const id = linesOf(agent.id);
  const text = drawn.dense
    ? [svg('text.id', { x: 15, y: 12.7 }, mixed && svg('tspan', `${clip(agent.namespace, Math.max(5, 17 - agent.id.length))}/`), clip(agent.id, mixed ? 12 : 18))]
    : [
      id.map((line, row) => svg('text.id', { x: 26, y: 23 + 16 * row }, line)),
      below.map((line, row) => svg('text.sub', { x: 12, y: 26 + 16 * (id.length + row) }, line)),
    ];
  const attributes = {
    href: link({ agent: chosen && !at.from ? null : agent.name, only: at.only, q: at.q }),
    class: [agent.level, absent && 'absent', chosen && 'chosen'].filter(Boolean).join(' '),
    transform: `translate(${x} ${y - height / 2})`,
    'data-agent': agent.name,
    'data-key': agent.name,
  };
  return svg('a.node', attributes,
    svg('title', [agent.name, readiness(agent), ...agent.findings].join('\n')),
    svg('rect', { width, height, rx: drawn.dense ? 4 : 8 }),
    svg('circle', drawn.dense ? { cx: 8, cy: 9, r: 3 } : { cx: 16, cy: 18.5, r: 4 }),
    text);
}

function trouble(edge) {
  if (isFailing(edge)) return `${percent(edge.failed, edge.calls)} failed`;
  if (isRefusing(edge)) return `${percent(edge.refused, edge.calls)} refused`;
  if (isStuck(edge)) return `${edge.open.calls} unanswered`;
  return edge.suspicious > 0 ? `${edge.suspicious} suspicious` : null;
}

const pace = (edge) => `${rate(edge.rate)} · ${duration(edge.p95_ms)}`;

const edgeAttributes = (edge, at) => ({
  href: link({ agent: edge.to, from: edge.from, only: at.only, q: at.q }),
  class: [edge.level, edge.aside && 'aside', [edge.from, edge.to].includes(pointed) && 'lit'].filter(Boolean).join(' '),
  'data-from': edge.from,
  'data-to': edge.to,
  // The panel lists the same edges for the keyboard.
  tabindex: -1,
});

/** The cubic curves through an edge's points, ending where its arrowhead begins. */
function curves({ points }) {
  const tip = points.at(-1);
  const stops = [...points.slice(0, -1), { ...tip, x: tip.x - tip.dx * ARROW }];
  return stops.slice(1).map((to, at) => {
    const from = stops[at];
    const pull = Math.max(Math.abs(to.x - from.x) / 2, from.dx === to.dx ? 0 : 40);
    return [[from.x, from.y], [from.x + from.dx * pull, from.y], [to.x - to.dx * pull, to.y], [to.x, to.y]];
  });
}

function arrow(edge, at) {
  const parts = curves(edge);
  const d = `M${parts[0][0]}${parts.map((part) => `C${part.slice(1).join(' ')}`).join('')}`;
  const { x, y, dx } = edge.points.at(-1);
  const weight = Math.min(4, 1.2 + Math.log10(1 + edge.rate)) * (drawn.dense ? 0.6 : 1);
  const half = drawn.dense ? 2.5 : 4.5;
  return svg('a.edge', edgeAttributes(edge, at),
    svg('title', [`${edge.from} → ${edge.to}`, `${pace(edge)} at P95`, trouble(edge)].filter(Boolean).join('\n')),
    svg('path.target', { d }),
    svg('path.line', { d, 'stroke-width': weight.toFixed(1) }),
    svg('path.head', { d: `M${x},${y}l${-dx * ARROW},${-half}v${2 * half}z` }));
}

/** Takes the first place along the edge that no box and no other label has. */
function label(edge, taken, at) {
  const lines = [trouble(edge), pace(edge)].filter(Boolean);
  const [width, height] = [10 + Math.max(5.7 * pace(edge).length, 6.7 * (trouble(edge)?.length ?? 0)), 4 + 13 * lines.length];
  const along = (curve, t) => [0, 1].map((axis) =>
    [(1 - t) ** 3, 3 * t * (1 - t) ** 2, 3 * t * t * (1 - t), t ** 3].reduce((sum, share, n) => sum + share * curve[n][axis], 0));
  const clear = ([x, y]) => (other) =>
    Math.abs(other.x - x) > (other.width + width) / 2 || Math.abs(other.y - y) > (other.height + height) / 2;
  const boxes = [...drawn.boxes.values()].map((box) => ({ ...box, x: box.x + box.width / 2 }));
  const places = [0.5, 0.6, 0.4, 0.7, 0.3, 0.8, 0.2].flatMap((t) => curves(edge).map((curve) => along(curve, t)));
  const found = places.find((spot) => taken.every(clear(spot)) && boxes.every(clear(spot)));
  if (!found) return null;
  const [x, y] = found;
  taken.push({ x, y, width, height });
  return svg('a.label', { ...edgeAttributes(edge, at), transform: `translate(${x} ${y - height / 2})` },
    svg('rect', { x: -width / 2, width, height, rx: 4 }),
    lines.map((line, row) => svg('text', { y: 12.3 + 13 * row, class: row < lines.length - 1 && 'trouble' }, line)));
}

const cameraTransform = () => `translate(${camera.x} ${camera.y}) scale(${camera.zoom})`;

/** The wheel zooms, dragging pans, a double click resets, and pointing at an agent lights its edges. */
export function steer(root) {
  const on = (type, handle) => root.addEventListener(type, (event) => {
    const drawing = event.target.closest('.topology');
    if (!drawing) return;
    handle(event, drawing);
    drawing.firstChild.setAttribute('transform', cameraTransform());
  }, { passive: false });
  on('wheel', (event, drawing) => {
    event.preventDefault();
    const zoom = Math.min(12, Math.max(0.5, camera.zoom * Math.exp(-event.deltaY / 400)));
    const { left, top } = drawing.getBoundingClientRect();
    const [x, y, by] = [event.clientX - left, event.clientY - top, zoom / camera.zoom];
    Object.assign(camera, { zoom, x: x - (x - camera.x) * by, y: y - (y - camera.y) * by });
  });
  on('pointermove', (event, drawing) => {
    if (event.buttons === 1) Object.assign(camera, { x: camera.x + event.movementX, y: camera.y + event.movementY });
    pointed = event.target.closest('.node')?.dataset.agent;
    for (const edge of drawing.querySelectorAll('.edge')) {
      edge.classList.toggle('lit', [edge.dataset.from, edge.dataset.to].includes(pointed));
    }
  });
  on('dragstart', (event) => event.preventDefault());
  on('dblclick', () => Object.assign(camera, { x: 0, y: 0, zoom: 1 }));
}
