const BOX = { width: 400, height: 240, left: 46, right: 24, top: 12, bottom: 38 };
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

function axis(values, zero, from, to) {
  let [low, high] = [values.reduce((a, b) => Math.min(a, b)), values.reduce((a, b) => Math.max(a, b))];
  if (zero) low = Math.min(low, 0);
  const span = high - low || Math.abs(high) || 1;
  const power = 10 ** Math.floor(Math.log10(span / 4));
  const step = power * [1, 2, 5, 10].find((each) => span / (power * each) <= 5);
  [low, high] = [Math.floor(low / step) * step, Math.max(Math.ceil(high / step) * step, Math.floor(low / step) * step + step)];
  const ticks = Array.from({ length: Math.round((high - low) / step) + 1 }, (_, at) => low + at * step);
  return { ticks, name: short, at: (value) => from + ((value - low) / (high - low)) * (to - from) };
}

function namedAxis(names, from, to) {
  const every = Math.ceil(names.length / 4);
  const ticks = [...names.keys()].filter((at) => (names.length - 1 - at) % every === 0);
  return { ticks, name: (at) => names[at].slice(0, 14), at: (value) => from + ((value + 0.5) / names.length) * (to - from) };
}

function marker(point, series, left, top, isSmall) {
  const title = `${series.name}: ${short(point.y)} at ${point.xName ?? short(point.x)}`;
  const press = (event) => ["Enter", " "].includes(event.key) && (event.preventDefault(), point.onclick());
  const isButton = point.onclick && !isSmall;
  return svg("g", {
    class: "point", transform: `translate(${left} ${top})`, onclick: point.onclick,
    ...(isButton && { tabindex: 0, role: "button", "aria-label": title, onkeydown: press }),
  },
  svg("title", {}, title),
  svg("circle", { r: isSmall ? 3 : 11, class: point.isMarked ? "ring" : "target" }),
  isSmall ? svg("circle", { r: 2, fill: "currentColor" }) : svg("path", { d: SHAPES[series.shape % SHAPES.length][1] }));
}

// A series is { name, colour, shape, line, dots, points }. A point is { x, y, onclick }, perhaps with the ends of its
// spread as `across` and `along`, and with its jobs' own values as `each`.
function chart(title, xLabel, all, { zero = true, diagonal = false, until = 0, dodge = false, frontier, names, note } = {}) {
  const series = all.map((each, at) => ({ colour: `var(--s${at % COLOURS})`, shape: at, dots: true, ...each })).filter((each) => each.points.length);
  if (!series.length) return null;
  const points = series.flatMap((each) => each.points);
  const xs = [until, ...points.flatMap((point) => [point.x, ...(point.across ?? [])])];
  const ys = points.flatMap((point) => [point.y, ...(point.along ?? []), ...(point.each ?? [])]);
  const [left, right] = [BOX.left, BOX.width - BOX.right];
  const x = names ? namedAxis(names, left, right) : axis(diagonal ? [...xs, ...ys] : xs, true, left, right);
  const y = axis(diagonal ? [...xs, ...ys] : ys, zero, BOX.height - BOX.bottom, BOX.top);
  const line = (x1, y1, x2, y2, kind) => svg("line", { x1, y1, x2, y2, class: kind });
  const marks = series.map((own, at) => {
    const shift = dodge ? (at - (series.length - 1) / 2) * Math.min(7, 40 / series.length) : 0;
    const place = (point) => [x.at(point.x) + shift, y.at(point.y)];
    return svg("g", { class: "series", "data-name": own.name, style: `color: ${own.colour}` },
      own.line && svg("polyline", { points: own.points.map(place).join(" ") }),
      own.dots && own.points.map((point) => {
        const [px, py] = place(point);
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
    svg("svg", { viewBox: `0 0 ${BOX.width} ${BOX.height}`, role: "group", "aria-label": `${title}, by ${xLabel}` },
      y.ticks.map((tick) => [
        line(left, y.at(tick), right, y.at(tick), "grid"),
        svg("text", { x: left - 8, y: y.at(tick) + 4, "text-anchor": "end" }, y.name(tick)),
      ]),
      x.ticks.map((tick) => svg("text", { x: x.at(tick), y: BOX.height - 20, "text-anchor": "middle" }, x.name(tick))),
      svg("text", { x: (left + right) / 2, y: BOX.height - 4, "text-anchor": "middle" }, xLabel),
      diagonal && line(x.at(first), y.at(first), x.at(last), y.at(last), "guide"),
      frontier && svg("polyline", { class: "guide", points: frontier.map((point) => [x.at(point.x), y.at(point.y)]).join(" ") }),
      marks),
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
