// Elements are only ever built from nodes and text, so nothing that a model or a user wrote can become markup.
const data = JSON.parse(document.getElementById("data").textContent);
const said = (index) => (index == null ? null : data.texts[index]);
const words = (name) => name.replaceAll("_", " ");

// The rule of `number` in figures.py. A test holds the two equal.
function short(value, unit) {
  if (unit === "cosine") return value.toFixed(6);
  if (unit === "share" || unit === "rate") return `${(100 * value).toFixed(1)}%`;
  if (unit === "difference") return `${value < 0 ? "" : "+"}${(100 * value).toFixed(1)} pt`;
  if (Math.abs(value) >= 100 || unit === "tokens" || unit === "level") return value.toLocaleString("en", { maximumFractionDigits: 0, roundingMode: "halfEven" });
  const rounded = +value.toPrecision(3);
  return rounded && Math.abs(rounded) < 1e-4 ? rounded.toExponential().replace(/e-(\d)$/, "e-0$1") : String(rounded);
}

const labelOf = (metric) => data.labels[metric] ?? metric;
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const unique = (items) => [...new Set(items)];

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (value != null) node.setAttribute(name, value);
  }
  node.append(...children.flat(Infinity).filter((child) => child != null && child !== false));
  return node;
}

const el = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const action = (text, onclick, kind = "plain") => el("button", { class: kind, onclick }, text);
const quiet = (...children) => el("p", { class: "quiet" }, children);

function grouped(items, keyOf) {
  const groups = new Map();
  for (const item of items) groups.get(keyOf(item))?.push(item) ?? groups.set(keyOf(item), [item]);
  return groups;
}

function table(columns, rows, long = -1) {
  const line = (row) => el("tr", {}, row.map((value, at) => el("td", { class: at === long ? "long" : null }, value ?? "-")));
  return el("div", { class: "scroll", tabindex: 0 }, el("table", {}, el("tr", {}, columns.map((name) => el("th", {}, name))), rows.map(line)));
}

// What the words of a table or a list mean.
function terms(names) {
  const known = unique(names).filter((name) => name in data.terms);
  return known.length > 0 && el("p", { class: "terms" }, known.map((name) => el("span", {}, el("b", {}, words(name.split(",")[0])), `: ${data.terms[name]} `)));
}

// Its content is made when it is first opened.
function folded(title, content) {
  const node = el("details", {}, el("summary", {}, title));
  node.addEventListener("toggle", () => fill(node, {}, [content()]), { once: true });
  return node;
}

// A campaign has too many of most things to draw them all at once.
function capped(items, most, draw) {
  const holder = el("div", {}, draw(items.slice(0, most)));
  const showAll = () => holder.replaceChildren(el("div", {}, draw(items)));
  return fill(holder, {}, [items.length > most && el("p", {}, action(`Show all ${items.length}`, showAll))]);
}
