// Building and updating elements. A string only ever becomes a text node or an attribute's value.

const builder = (create) => (spec, ...rest) => {
  const [tag, ...classes] = spec.split('.');
  const element = create(tag);
  const attributes = rest[0]?.constructor === Object ? rest.shift() : {};
  const names = [...classes, attributes.class].filter(Boolean).join(' ');
  for (const [name, value] of Object.entries({ ...attributes, class: names || null })) {
    if (isShown(value)) element.setAttribute(name, value);
  }
  element.append(...rest.flat(Infinity).filter(isShown));
  return element;
};

const isShown = (value) => value !== null && value !== undefined && value !== false;

/** html('a.tab', {href}, 'text', child, [more]); the attributes may be left out. */
export const html = builder((tag) => document.createElement(tag));
export const svg = builder((tag) => document.createElementNS('http://www.w3.org/2000/svg', tag));

/**
 * Gives `parent` these children, changing only what differs, so that focus, selected text and
 * scrolling survive a refresh. An element follows its `data-key`, or a link its address, to a new place.
 */
export function show(parent, ...children) {
  const keyOf = (node) => `${node.namespaceURI} ${node.nodeName} ${node.dataset?.key ?? node.getAttribute?.('href')}`;
  const spare = new Map([...parent.childNodes].map((node) => [keyOf(node), []]));
  parent.childNodes.forEach((node) => spare.get(keyOf(node)).push(node));
  const nodes = children.flat(Infinity).filter(isShown).map((next) => update(spare.get(keyOf(next))?.shift(), next));
  [...spare.values()].flat().forEach((node) => node.remove());
  let cursor = parent.firstChild;
  for (const node of nodes) {
    // Moving an element takes its focus away, so the others move around that one.
    if (node === cursor || node.contains(document.activeElement)) cursor = node.nextSibling;
    else parent.insertBefore(node, cursor);
  }
}

function update(old, next) {
  if (!old) return next;
  if (old.nodeType === Node.TEXT_NODE) {
    if (old.data !== next.data) old.data = next.data;
  } else {
    for (const name of old.getAttributeNames()) {
      // Whether a <details> is open is the reader's choice.
      if (!next.hasAttribute(name) && name !== 'open') old.removeAttribute(name);
    }
    for (const { name, value } of next.attributes) {
      if (old.getAttribute(name) !== value) old.setAttribute(name, value);
    }
    show(old, [...next.childNodes]);
  }
  return old;
}

/** What is being looked at lives in the address, so any view can be linked to. */
export const place = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));

/** The address of another view, over the same time window. */
export function link(to) {
  const entries = Object.entries({ window: place().window, ...to });
  return `#${new URLSearchParams(entries.filter(([, value]) => isShown(value)))}`;
}

export const agentLink = (name) => html('a.name', { href: link({ agent: name }) }, name);

export const requestLink = (id) => html('a.code', { href: link({ view: 'request', q: id }) }, id);

export const empty = (title, ...text) => html('div.empty', html('h2', title), html('p', text));

/** A row of links, one of which is the current choice: [label, href, isCurrent]. */
export const choices = (options) =>
  html('div.choices', options.map(([label, href, current]) => html('a', { href, 'aria-current': current }, label)));

/** A heading that begins with `>` is that of a column of numbers. Each item is a row, of `cellsOf` it. */
export function table(headings, items, keyOf, cellsOf) {
  const align = (at) => ({ class: headings[at].startsWith('>') && 'number' });
  return html('table',
    html('thead', html('tr', headings.map((heading, at) => html('th', align(at), heading.replace(/^>/, ''))))),
    html('tbody', items.map((item) => html('tr', { 'data-key': keyOf(item) }, cellsOf(item).map((cell, at) => html('td', align(at), cell))))));
}
