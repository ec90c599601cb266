const BOX = { width: 400, height: 230, left: 46, right: 14, top: 8, bottom: 36 };
const MAX_KEYS = 12;

function axis(values, zero, from, to) {
  let [low, high] = [values.reduce((a, b) => Math.min(a, b)), values.reduce((a, b) => Math.max(a, b))];
  if (zero) low = Math.min(low, 0);
  const span = high - low || Math.abs(high) || 1;
  const power = 10 ** Math.floor(Math.log10(span / 4));
  const step = power * [1, 2, 5, 10].find((each) => span / (power * each) <= 5);
  [low, high] = [Math.floor(low / step) * step, Math.max(Math.ceil(high / step) * step, Math.floor(low / step) * step + step)];
  const ticks = Array.from({ length: Math.round((high - low) / step) + 1 }, (_, at) => low + at * step);
  return { ticks, at: (value) => from + ((value - low) / (high - low)) * (to - from) };
}

// A series is { name, line, dots, points: [{ x, y, low, high, label, onclick }] }.
function chart(title, xLabel, series, { zero = true, diagonal = false, until = 0, note } = {}) {
  series = series.filter((each) => each.points.length);
  if (!series.length) return null;
  const points = series.flatMap((each) => each.points);
  const xs = [until, ...points.map((point) => point.x)];
  const ys = points.flatMap((point) => [point.low ?? point.y, point.high ?? point.y]);
  const x = axis(diagonal ? [...xs, ...ys] : xs, true, BOX.left, BOX.width - BOX.right);
  const y = axis(diagonal ? [...xs, ...ys] : ys, zero, BOX.height - BOX.bottom, BOX.top);
  const rule = (x1, y1, x2, y2, more) => svg("line", { x1: x.at(x1), y1: y.at(y1), x2: x.at(x2), y2: y.at(y2), ...more });
  const colour = (at) => `var(--s${at % 6})`;
  const marks = series.map(({ points, line, dots = true, name }, at) => svg("g", { style: `color: ${colour(at)}` },
    line && svg("polyline", { points: points.map((p) => `${x.at(p.x)},${y.at(p.y)}`).join(" "), fill: "none", stroke: "currentColor", "stroke-width": 1.5 }),
    dots && points.map((p) => [
      p.low != null && rule(p.x, p.low, p.x, p.high, { stroke: "currentColor", opacity: 0.5 }),
      svg("circle", { cx: x.at(p.x), cy: y.at(p.y), r: points.length > 60 ? 2 : 4, fill: "currentColor", onclick: p.onclick },
        svg("title", {}, `${p.label ?? name}: ${short(p.y)} at ${short(p.x)}`)),
    ])));
  const [first, last] = [x.ticks[0], x.ticks.at(-1)];
  return el("figure", {},
    el("figcaption", {}, title, note && el("small", {}, ` ${note}`)),
    svg("svg", { viewBox: `0 0 ${BOX.width} ${BOX.height}`, role: "img", "aria-label": `${title}, by ${xLabel}` },
      y.ticks.map((tick) => [
        rule(first, tick, last, tick, { class: "grid" }),
        svg("text", { x: BOX.left - 6, y: y.at(tick) + 4, "text-anchor": "end" }, short(tick)),
      ]),
      x.ticks.map((tick) => svg("text", { x: x.at(tick), y: BOX.height - 20, "text-anchor": "middle" }, short(tick))),
      svg("text", { x: (BOX.left + BOX.width) / 2, y: BOX.height - 4, "text-anchor": "middle" }, xLabel),
      diagonal && rule(first, first, last, last, { stroke: "var(--quiet)", "stroke-dasharray": "4" }),
      marks),
    el("div", { class: "key" }, series.length > MAX_KEYS
      ? el("span", { class: "quiet" }, `${series.length} series: point at a dot, or narrow the filter`)
      : series.map((each, at) => el("span", { style: `color: ${colour(at)}` }, `● ${each.name}`))));
}
