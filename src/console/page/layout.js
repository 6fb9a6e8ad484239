// Where agents and edges go: callers to the left of what they call. It depends only on the names,
// so nothing moves while the figures change.

/** Past either of these, a graph is drawn with small boxes and without labels on its edges. */
const MOST_ROOMY = { agents: 28, edges: 48 };

const ROOMY = { width: 164, height: 54, across: 128, down: 26 };
/** A roomy box grows to hold this many letters in a line, and then takes more lines. */
const LINE = { letters: 24, fit: 16, letter: 8.4, height: 16 };
const DENSE = { width: 128, height: 18, across: 22, down: 5 };
/** The room that an edge takes in a column which it only crosses. */
const LANE = 10;
/** A dense graph that would need more columns than this lets its layers share them. */
const MOST_COLUMNS = 7;
/** Spare height goes to the labels between the boxes, up to this factor. */
const MOST_STRETCHED = 1.9;
const SWEEPS = 8;

/** Gives `boxes` by name, a list of `points` for each edge, and the size of the whole. */
export function layOut(names, edges, aspect) {
  const dense = names.length > MOST_ROOMY.agents || edges.length > MOST_ROOMY.edges;
  const size = dense ? DENSE : roomFor(names);
  const boxes = new Map(names.map((name) => [name, { ...size, namespace: name.split('/')[0], before: [], after: [], sides: [[], []] }]));
  const chains = edges.map(({ from, to }) => [boxes.get(from), boxes.get(to)]);
  const forward = pointForward([...boxes.values()], chains);
  const columns = [];
  const put = (box) => (columns[box.layer] ??= []).push(box);
  const linked = new Set(forward.flat());
  [...boxes.values()].filter((box) => linked.has(box)).forEach(put);
  for (const chain of forward) {
    while (!dense && chain.at(-2).layer + 1 < chain.at(-1).layer) {
      chain.splice(-1, 0, { height: LANE, layer: chain.at(-2).layer + 1, before: [], after: [], lane: true });
      put(chain.at(-2));
    }
    chain.slice(1).forEach((box, at) => (box.before.push(chain[at]), chain[at].after.push(box)));
  }
  const layers = untangle(columns.filter(Boolean));
  const alone = [...boxes.values()].filter((box) => !linked.has(box));
  if (dense) pack([...layers, alone], aspect);
  else spread(layers, alone, aspect, size);

  const all = [...layers.flat(), ...alone];
  const top = Math.min(...all.map((box) => box.y - box.height / 2));
  all.forEach((box) => (box.y -= top));
  const width = Math.max(...all.map((box) => box.x)) + size.width;
  const height = Math.max(...all.map((box) => box.y + box.height / 2));
  return { dense, boxes, routes: route(chains, size), width, height };
}

/** Breaks a name into the lines of a roomy box, after a hyphen or a dot if there is one. */
export const linesOf = (text) => text.match(new RegExp(`.{1,${LINE.letters}}$|.{8,${LINE.letters - 1}}[-.]|.{${LINE.letters}}`, 'g'));

/** A namespace that is longer than this has lines of its own. */
export const SHORT_NAMESPACE = 10;

function roomFor(names) {
  const lines = names.map((name) => name.split('/')).map(([namespace, id]) => [...linesOf(id), ...(namespace.length > SHORT_NAMESPACE ? linesOf(namespace) : [])]);
  const [letters, rows] = [Math.max(LINE.fit, ...lines.flat().map((line) => line.length)), Math.max(...lines.map((own) => own.length))];
  return { ...ROOMY, width: ROOMY.width + (letters - LINE.fit) * LINE.letter, height: ROOMY.height + (rows - 1) * LINE.height };
}

/** Turns round the edges that close a cycle, and gives each box its `layer`. */
function pointForward(boxes, chains) {
  const proper = chains.filter(([from, to]) => from !== to);
  const out = new Map(boxes.map((box) => [box, []]));
  proper.forEach(([from, to]) => out.get(from).push(to));
  const called = new Set(proper.map(([, to]) => to));
  let finished = 0;
  const visit = (box) => {
    if (box.seen) return;
    box.seen = true;
    out.get(box).forEach(visit);
    box.finish = finished++;
  };
  [...boxes.filter((box) => !called.has(box)), ...boxes].forEach(visit);
  boxes.forEach((box) => (box.layer = 0));
  for (const chain of proper) {
    chain.reversed = chain[0].finish < chain[1].finish;
    if (chain.reversed) chain.reverse();
  }
  proper.sort((a, b) => b[0].finish - a[0].finish);
  proper.forEach(([from, to]) => (to.layer = Math.max(to.layer, from.layer + 1)));
  // What nobody calls stands next to what it calls.
  for (const box of boxes.filter((box) => !called.has(box) && out.get(box).length > 0)) {
    box.layer = Math.min(...out.get(box).map((to) => to.layer)) - 1;
  }
  return proper;
}

const mean = (values, otherwise) => (values.length ? values.reduce((a, b) => a + b) / values.length : otherwise);

/** Orders each layer by where its neighbours are, so that fewer edges cross. */
function untangle(layers) {
  const number = (layer) => layer.forEach((box, at) => (box.order = (at + 0.5) / layer.length));
  layers.forEach(number);
  for (let sweep = 0; sweep < SWEEPS; sweep++) {
    const side = sweep % 2 ? 'before' : 'after';
    for (const layer of sweep % 2 ? layers : [...layers].reverse()) {
      layer.forEach((box) => (box.order = mean(box[side].map((other) => other.order), box.order)));
      number(layer.sort((a, b) => a.order - b.order));
    }
  }
  return layers;
}

/** A column for each layer, and each box as level with its neighbours as the others allow. */
function spread(layers, alone, aspect, size) {
  const pitch = size.width + size.across;
  layers.forEach((layer, at) => layer.forEach((box) => Object.assign(box, { x: at * pitch, y: 0 })));
  for (let sweep = 0; sweep < 3 * SWEEPS; sweep++) {
    for (const layer of layers) {
      // Boxes that would overlap move as one run, to the mean of what its members want.
      const runs = [];
      layer.forEach((box, at) => {
        const above = layer[at - 1];
        box.offset = above ? above.offset + (above.height + box.height) / 2 + size.down : 0;
        box.target = mean([...box.before, ...box.after].map((other) => other.y), box.y) - box.offset;
        runs.push([box]);
        while (runs.length > 1 && targetOf(runs.at(-2)) > targetOf(runs.at(-1))) runs.at(-2).push(...runs.pop());
      });
      runs.forEach((run) => run.forEach((box) => (box.y = targetOf(run) + box.offset)));
    }
  }
  const row = size.height + size.down;
  const ys = layers.flat().map((box) => box.y);
  const room = (0.8 * Math.max(3, layers.length) * pitch) / aspect - row * (1 + Math.ceil(alone.length / 4));
  const stretch = Math.max(1, Math.min(MOST_STRETCHED, room / (Math.max(...ys) - Math.min(...ys) + 1)));
  layers.flat().forEach((box) => (box.y *= stretch));
  const below = Math.max(0, ...layers.flat().map((box) => box.y)) + 1.5 * row;
  const step = size.width + size.down;
  const inRow = Math.max(4, Math.floor((layers.length * pitch - size.across + size.down) / step));
  alone.forEach((box, at) => Object.assign(box, { x: (at % inRow) * step, y: below + Math.floor(at / inRow) * row }));
}

const targetOf = (run) => mean(run.map((box) => box.target));

/** Cuts the layers into columns, with as many rows as best fill the space. */
function pack(layers, aspect) {
  const [pitch, row] = [DENSE.width + DENSE.across, DENSE.height + DENSE.down];
  const cut = (groups) => {
    const count = (rows) => groups.reduce((sum, group) => sum + Math.ceil(group.length / rows), 0);
    let rows = 1;
    while (count(rows) * pitch > (rows + 3) * row * aspect) rows++;
    return groups.flatMap((group) => {
      const length = Math.ceil(group.length / Math.ceil(group.length / rows));
      return Array.from({ length: Math.ceil(group.length / length) }, (_, at) => group.slice(at * length, (at + 1) * length));
    });
  };
  const apart = cut(layers.filter((layer) => layer.length > 0));
  const columns = apart.length > MOST_COLUMNS ? cut([layers.flat()]) : apart;
  const height = Math.max(...columns.map((column) => column.length * row), (columns.length * pitch) / aspect);
  const step = Math.max(pitch, (height * aspect) / columns.length);
  columns.forEach((column, across) => {
    // Most calls stay in their namespace, so this keeps most edges level.
    column.sort((a, b) => a.namespace.localeCompare(b.namespace));
    const gap = Math.min(3 * row, height / column.length);
    const top = (height - gap * column.length) / 2;
    column.forEach((box, down) => Object.assign(box, { x: across * step, y: top + (down + 0.5) * gap }));
  });
}

/** Each edge's points, from caller to callee, with the direction in which it passes each. */
function route(chains, { width, height }) {
  const ends = (chain) => {
    const [first, last] = [chain[0], chain.at(-1)];
    const start = { x: first.x + (last.x < first.x ? 0 : width), dx: last.x < first.x ? -1 : 1 };
    const end = { x: last.x + (last.x > first.x ? 0 : width), dx: last.x > first.x ? 1 : -1 };
    // A call to itself loops above the other edges.
    const toward = (box) => (first === last ? -1 : box.y);
    first.sides[Number(start.dx > 0)].push([start, toward(chain[1])]);
    last.sides[Number(end.dx < 0)].push([end, toward(chain.at(-2))]);
    const lanes = chain.slice(1, -1).flatMap(({ x, y }) => [{ x, y, dx: 1 }, { x: x + width, y, dx: 1 }]);
    const points = [start, ...lanes, end];
    if (chain.reversed) points.reverse().forEach((point) => (point.dx *= -1));
    return points;
  };
  const routes = chains.map(ends);
  // The edges on one side of a box fan out, in the order of their other ends.
  for (const box of new Set(chains.flat().filter((box) => !box.lane))) {
    for (const side of box.sides) {
      const gap = Math.min(12, (0.7 * height) / side.length);
      side.sort((a, b) => a[1] - b[1]).forEach(([point], at) => (point.y = box.y + (at - (side.length - 1) / 2) * gap));
    }
  }
  return routes;
}
