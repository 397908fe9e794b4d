// Builds and updates the page's elements.
// Everything from the server is inserted as text, never as markup: ids and names come from clients and engines.

const SVG = "http://www.w3.org/2000/svg";
export const $ = (id) => document.getElementById(id);

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.filter((child) => child !== null && child !== undefined));
  return node;
}
export const html = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);
export const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS(SVG, tag), attributes, children);
export const styled = (kind, text) => html("span", { class: kind }, text);

const known = (format) => (value) => (value === null || value === undefined ? "–" : format(value));
export const count = known((value) => value.toLocaleString("en"));
export const percent = known((value) => `${Math.round(value * 100)}%`);
export const duration = known((seconds) =>
  seconds < 1 ? `${Math.round(seconds * 1000)} ms` : `${seconds.toFixed(1)} s`,
);
export const words = known((name) => name.replaceAll("_", " "));
export const clock = (time) => new Date(time * 1000).toLocaleTimeString("en-GB");
export const note = (text) => html("p", { class: "dim" }, text);
export const bar = (share, label) => html("span", {}, html("progress", { value: share }), label);

// Changes only what differs, so that focus and scroll positions survive a refresh. Rows are matched by their key.
export function patch(parent, wanted) {
  const old = [...parent.childNodes];
  const keyed = new Map(old.map((node) => [node.dataset?.key, node]));
  const kept = wanted.map((node, index) => {
    const key = node.dataset?.key;
    const twin = key ? keyed.get(key) : old[index];
    keyed.delete(key);
    if (twin?.nodeName !== node.nodeName || twin.dataset?.key !== key) return node;
    if (node.nodeType === Node.TEXT_NODE) {
      if (twin.data !== node.data) twin.data = node.data;
      return twin;
    }
    for (const name of twin.getAttributeNames()) if (!node.hasAttribute(name)) twin.removeAttribute(name);
    for (const { name, value } of node.attributes) twin.setAttribute(name, value);
    patch(twin, [...node.childNodes]);
    return twin;
  });
  const staying = new Set(kept);
  for (const node of old) if (!staying.has(node)) node.remove();
  kept.forEach((node, index) => {
    if (parent.childNodes[index] !== node) parent.insertBefore(node, parent.childNodes[index] ?? null);
  });
}

// A part is left as it is while text in it is selected, or if the row with the focus would go.
export function update(target, ...nodes) {
  const selection = getSelection();
  const selected = !selection.isCollapsed && selection.getRangeAt(0).intersectsNode(target);
  const row = target.contains(document.activeElement) && document.activeElement.closest("[data-key]");
  const rows = row ? nodes.flatMap((node) => [...node.querySelectorAll("[data-key]")]) : [];
  const held = selected || Boolean(row && !rows.some((each) => each.dataset.key === row.dataset.key));
  target.classList.toggle("held", held);
  if (!held) patch(target, nodes);
}

export function table(headings, rows, whenEmpty, keys = []) {
  if (!rows.length) return note(whenEmpty);
  const head = html("tr", {}, ...headings.map((each) => (each.nodeName ? each : html("th", {}, each))));
  const line = (cells, index) =>
    html("tr", keys[index] ? { "data-key": keys[index] } : {}, ...cells.map((cell) => html("td", {}, cell)));
  return html("table", {}, html("thead", {}, head), html("tbody", {}, ...rows.map(line)));
}

export function period(status) {
  const seconds = Math.round(status.recent_seconds);
  return seconds < 90 ? `last ${seconds} s` : `last ${Math.round(seconds / 60)} min`;
}

export const rankName = (instance, rank) => (rank === undefined ? instance : `${instance} rank ${rank}`);
export const teamName = (name) => name || "(no key)";

// A section that has no rows is hidden, so that a fleet sees only the features that it uses.
export function optionalTable(id, headings, rows, caption) {
  $(id).closest("section").hidden = !rows.length;
  update($(id), table(headings, rows.map(([first, ...rest]) => [html("span", {}, first), ...rest]), ""), note(caption));
}
