const BOX = { width: 400, plot: 190, top: 12 };
// The largest font of the style sheet, so that labels fit at any width.
const FONT_SIZE = 13;
const GAP = 8;
const MAX_NAME = 24;
const TAP_RADIUS = 24;
const MAX_KEYS = 12;
const COLOURS = 8;
// Hollow shapes, so that points which coincide can all be seen.
const SHAPES = [
  ["○", "M-5 0a5 5 0 1 0 10 0a5 5 0 1 0-10 0"],
  ["□", "M-5-5h10v10h-10z"],
  ["△", "M0-7 6.5 4.5h-13z"],
  ["◇", "M0-7 7 0 0 7-7 0z"],
  ["▽", "M0 7 6.5-4.5h-13z"],
  ["×", "M-5-5 5 5M5-5-5 5"],
  ["+", "M0-7v14M-7 0h14"],
];

// A model has one colour throughout, and each of its devices and settings one shape.
const modelOrder = unique((data.answer?.rows ?? []).map((row) => row.model));
const colourOf = (model) => `var(--s${Math.max(modelOrder.indexOf(model), 0) % COLOURS})`;

const ruler = Object.assign(document.createElement("canvas").getContext("2d"), { font: `${FONT_SIZE}px system-ui, sans-serif` });
const widthOf = (text) => 1.05 * ruler.measureText(text).width;
const widest = (texts) => Math.max(0, ...texts.map(widthOf));

// An axis has ticks, a name for each, and the share of its length at which a value lies.
function axis(values, zero) {
  let [low, high] = [values.reduce((a, b) => Math.min(a, b)), values.reduce((a, b) => Math.max(a, b))];
  if (zero) low = Math.min(low, 0);
  const span = high - low || Math.abs(high) || 1;
  const power = 10 ** Math.floor(Math.log10(span / 4));
  const step = power * [1, 2, 5, 10].find((each) => span / (power * each) <= 5);
  [low, high] = [Math.floor(low / step) * step, Math.max(Math.ceil(high / step) * step, Math.floor(low / step) * step + step)];
  const ticks = Array.from({ length: Math.round((high - low) / step) + 1 }, (_, at) => +(low + at * step).toPrecision(12));
  const inFull = (value) => value.toLocaleString("en", { maximumSignificantDigits: 12 });
  const isExact = ticks.every((tick) => +short(tick).replaceAll(",", "") === tick);
  return { ticks, name: isExact ? short : inFull, share: (value) => (value - low) / (high - low) };
}

// Long names lose the start that they all share, and else their middle.
function namedAxis(names) {
  let shared = 0;
  while (names.length > 1 && names.every((name) => shared < name.length - 8 && name[shared] === names[0][shared])) shared += 1;
  const cut = (name) => (name.length <= MAX_NAME ? name : `${name.slice(0, MAX_NAME / 2 - 1)}…${name.slice(-MAX_NAME / 2)}`);
  const isLong = names.some((name) => name.length > MAX_NAME);
  const shown = names.map((name) => cut(isLong && shared ? `…${name.slice(shared)}` : name));
  return { ticks: [...names.keys()], name: (at) => shown[at], share: (value) => (value + 0.5) / names.length, mayTurn: true };
}

// The margins follow from the labels. Names that don't fit side by side are turned, and then any that still collide are left out.
function layOut(x, y, leastLeft) {
  const xWidth = widest(x.ticks.map(x.name));
  const yWidth = widest(y.ticks.map(y.name)) + GAP + 2;
  const isTurned = Boolean(x.mayTurn) && xWidth + GAP > (BOX.width - yWidth - GAP) / x.ticks.length;
  const overhang = x.mayTurn ? GAP : xWidth / 2 + 2;
  const [left, right, bottom] = [Math.max(yWidth, overhang, leastLeft), BOX.width - overhang, BOX.top + BOX.plot];
  const apart = x.ticks.length > 1 ? (x.share(x.ticks[1]) - x.share(x.ticks[0])) * (right - left) : Infinity;
  const every = Math.max(Math.ceil(((isTurned ? FONT_SIZE : xWidth) + GAP) / apart), 1);
  return {
    left, right, bottom, isTurned,
    height: bottom + GAP + (isTurned ? xWidth : FONT_SIZE) + GAP,
    xTicks: x.ticks.filter((_, at) => (x.mayTurn ? x.ticks.length - 1 - at : at) % every === 0),
    atX: (value) => left + x.share(value) * (right - left),
    atY: (value) => bottom - y.share(value) * BOX.plot,
  };
}

// A tap opens the nearest point. Where several lie on one spot, the reader chooses.
function openNearest(event, targets) {
  const at = new DOMPoint(event.clientX, event.clientY).matrixTransform(event.currentTarget.getScreenCTM().inverse());
  const apart = (one, other) => Math.hypot(one.x - other.x, one.y - other.y);
  const nearest = targets.reduce((a, b) => (apart(b, at) < apart(a, at) ? b : a), targets[0]);
  if (!nearest || apart(nearest, at) > TAP_RADIUS) return;
  const together = targets.filter((each) => apart(each, nearest) < 1.5 && each.series !== nearest.series);
  if (!together.length) return nearest.open();
  show("Several points lie here", [nearest, ...together].map((each) => el("p", {}, action(each.series.name, each.open))));
}

function marker(point, series, left, top, isSmall) {
  const title = `${series.name}: ${short(point.y)} at ${point.xName ?? short(point.x)}`;
  const press = (event) => ["Enter", " "].includes(event.key) && (event.preventDefault(), point.onclick());
  const isButton = point.onclick && !isSmall;
  return svg("g", {
    class: "point", transform: `translate(${left} ${top})`,
    ...(isButton && { tabindex: 0, role: "button", "aria-label": title, onkeydown: press }),
  },
  svg("title", {}, title),
  svg("circle", { r: isSmall ? 3 : 11, class: point.isMarked ? "ring" : "target" }),
  isSmall ? svg("circle", { r: 2, fill: "currentColor" }) : svg("path", { d: SHAPES[series.shape % SHAPES.length][1] }));
}

// A series is { name, colour, shape, line, dots, points }. A point is { x, y, onclick }, perhaps with the ends of its
// spread as `across` and `along`, and with its jobs' own values as `each`.
function chart(title, xLabel, all, { zero = true, diagonal = false, until = 0, dodge = false, frontier, names, note, limits = {}, leastLeft = 0 } = {}) {
  const series = all.map((each, at) => ({ colour: `var(--s${at % COLOURS})`, shape: at, dots: true, ...each })).filter((each) => each.points.length);
  if (!series.length) return null;
  const points = series.flatMap((each) => each.points);
  const xs = [until, limits.x ?? 0, ...points.flatMap((point) => [point.x, ...(point.across ?? [])])];
  const ys = [limits.y ?? [], ...points.map((point) => [point.y, ...(point.along ?? []), ...(point.each ?? [])])].flat();
  const xAxis = names ? namedAxis(names) : axis(diagonal ? [...xs, ...ys] : xs, true);
  const yAxis = axis(diagonal ? [...xs, ...ys] : ys, zero);
  const { left, right, bottom, height, isTurned, xTicks, atX, atY } = layOut(xAxis, yAxis, leastLeft);
  const [x, y] = [{ ...xAxis, at: atX }, { ...yAxis, at: atY }];
  const targets = [];
  const line = (x1, y1, x2, y2, kind) => svg("line", { x1, y1, x2, y2, class: kind });
  const marks = series.map((own, at) => {
    const shift = dodge ? (at - (series.length - 1) / 2) * Math.min(7, 40 / series.length) : 0;
    const place = (point) => [x.at(point.x) + shift, y.at(point.y)];
    return svg("g", { class: "series", "data-name": own.name, style: `color: ${own.colour}` },
      own.line && svg("polyline", { points: own.points.map(place).join(" ") }),
      own.dots && own.points.map((point) => {
        const [px, py] = place(point);
        if (point.onclick) targets.push({ x: px, y: py, series: own, open: point.onclick });
        return [
          point.along && line(px, y.at(point.along[0]), px, y.at(point.along[1]), "spread"),
          point.across && line(x.at(point.across[0]), py, x.at(point.across[1]), py, "spread"),
          point.each?.map((value) => line(px - 4, y.at(value), px + 4, y.at(value), "job")),
          marker(point, own, px, py, own.points.length > 40),
        ];
      }));
  });
  const [first, last] = [x.ticks[0], x.ticks.at(-1)];
  return el("figure", {},
    el("figcaption", {}, title),
    svg("svg", { viewBox: `0 0 ${BOX.width} ${height}`, onclick: (event) => openNearest(event, targets), role: "group", "aria-label": `${title}, by ${xLabel}` },
      y.ticks.map((tick) => [
        line(left, y.at(tick), right, y.at(tick), "grid"),
        svg("text", { x: left - 8, y: y.at(tick) + 4, "text-anchor": "end" }, y.name(tick)),
      ]),
      xTicks.map((tick) => svg("text", isTurned
        ? { transform: `translate(${x.at(tick) + 4} ${bottom + GAP}) rotate(-90)`, "text-anchor": "end" }
        : { x: x.at(tick), y: bottom + GAP + FONT_SIZE, "text-anchor": "middle" }, x.name(tick))),
      limits.x && line(x.at(limits.x), BOX.top, x.at(limits.x), bottom, "limit"),
      limits.y && line(left, y.at(limits.y), right, y.at(limits.y), "limit"),
      diagonal && line(x.at(first), y.at(first), x.at(last), y.at(last), "guide"),
      frontier && svg("polyline", { class: "guide", points: frontier.map((point) => [x.at(point.x), y.at(point.y)]).join(" ") }),
      marks),
    el("div", { class: "axis-title" }, xLabel),
    el("div", { class: "key" }, series.length > MAX_KEYS
      ? el("span", { class: "quiet" }, `${series.length} series: point at one, or narrow the filter`)
      : series.map((each) => el("span", { style: `color: ${each.colour}` }, `${each.dots ? SHAPES[each.shape % SHAPES.length][0] : "—"} ${each.name}`))),
    note && el("p", { class: "terms" }, note));
}

const scaleOf = (metric) => (["share", "rate"].includes(metric.unit) ? 100 : 1);
// Its interval, or else the lowest and the highest of its requests.
const spreadOf = (metric) => (metric.interval ?? metric.range)?.slice(0, 2).map((value) => value * scaleOf(metric));

function pointOf(cell, name, x, metric = cell.metrics[name]) {
  if (metric?.value == null || x == null) return [];
  const each = metric.range && metric.from.length > 1 ? metric.from.map(([, value]) => value) : null;
  return [{ x, y: metric.value * scaleOf(metric), along: spreadOf(metric), each, onclick: () => showNumber(cell, name) }];
}
