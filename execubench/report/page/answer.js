// The ranking and its trade-offs. Each takes the ranking's rows that pass the filter.
const cellAt = (at) => data.cells[at];
const metricIn = ({ figures }, { name }) => figures[name] && { ...cellAt(figures[name].cell).metrics[figures[name].metric], ...figures[name].ranked };
const varies = (key) => unique(data.answer.rows.map((row) => row[key])).length > 1;
const rowName = (row, withDevice = varies("device")) => [row.model, withDevice && row.device, row.setting].filter(Boolean).join(", ");
const styleOf = (row) => ({ name: rowName(row), colour: colourOf(row.model), shape: data.answer.rows.indexOf(row) });
const modelName = (model) => el("span", { class: "model" }, el("span", { class: "swatch", style: `background: ${colourOf(model)}` }), el("span", {}, model));
const fileMib = (row) => data.models.filter((model) => model.name === row.model).map((model) => (model.bytes + model.data_bytes) / 2 ** 20)[0];
const fileColumn = () => plainColumn("file, MiB", fileMib, (row) => (fileMib(row) ? short(fileMib(row)) : "-"));

// A reason's first sentence, or its start.
const opening = (text) => text.match(/^.{1,400}?\.(?=\s|$)/s)?.[0] ?? (text.length > 400 ? `${text.slice(0, 400)}…` : text);

function notices() {
  const notice = ({ what, why, cells }) => {
    const job = Object.values(data.jobs).find((each) => each.failure && cells.some((at) => isJobOf(each, cellAt(at))));
    const isFailure = ["failed", "partial"].includes(cellAt(cells[0]).state);
    const summary = el("summary", {}, el("b", {}, what), ` ${opening(why)}`, job && [" ", jobLink(job.job_id, "Its log")]);
    return el("details", { class: `banner ${isFailure ? "bad" : ""}` }, summary, el("p", {}, why));
  };
  return [data.answer.warnings.map((text) => el("p", { class: "banner" }, text)), capped(data.answer.problems, 4, (some) => some.map(notice))];
}

function rankingTable(rows) {
  const { columns, has_limits, remarks } = data.answer;
  const figureColumn = (column) => ({
    title: column.label,
    key: (row) => metricIn(row, column)?.value,
    draw: ({ figures: { [column.name]: found } }) => (found ? number(cellAt(found.cell), found.metric, found) : "-"),
  });
  const limits = (row) => el("span", { class: { true: "right", false: "wrong" }[row.meets_limits] }, row.limits);
  const all = [
    plainColumn("model", (row) => row.model, (row) => [modelName(row.model), el("small", {}, row.setting), el("small", { class: "failed" }, row.state)]),
    varies("device") && plainColumn("device", (row) => row.device),
    rows.some((row) => row.inputs) && { ...plainColumn("inputs", (row) => row.inputs), isWide: true },
    ...columns.map(figureColumn),
    fileColumn(),
    plainColumn("threads", (row) => row.threads),
    has_limits && { ...plainColumn("limits", (row) => row.limits, limits), isWide: true },
  ].filter(Boolean);
  return [sortable("ranking", all, rows), quiet([data.answer.limits, ...remarks, data.legend].join(" ")), terms([...columns.map((each) => each.label.split(": ").at(-1)), "threads"])];
}

// A row for each model, and a column for each device.
function deviceTable(rows) {
  const { columns } = data.answer;
  const holder = el("div");
  const lines = [...grouped(rows, (row) => `${row.model} ${row.setting}`).values()];
  const draw = (column) => {
    const deviceColumn = (device) => {
      const rowOf = (line) => line.find((row) => row.device === device);
      const figureOf = (line) => rowOf(line)?.figures[column.name];
      return plainColumn(device, (line) => rowOf(line) && metricIn(rowOf(line), column)?.value, (line) =>
        (figureOf(line) ? number(cellAt(figureOf(line).cell), figureOf(line).metric, figureOf(line)) : el("span", { class: rowOf(line)?.state && "failed" }, rowOf(line)?.state ?? "-")));
    };
    const model = plainColumn("model", ([row]) => row.model, ([row]) => [modelName(row.model), el("small", {}, row.setting)]);
    const size = plainColumn("file, MiB", ([row]) => fileMib(row), ([row]) => fileColumn().draw(row));
    holder.replaceChildren(sortable("devices", [model, size, ...unique(rows.map((row) => row.device)).map(deviceColumn)], lines));
  };
  const first = columns.find((column) => column.name === reading.metric) ?? columns.find((column) => ["decode_tps", "latency_ms"].includes(column.name)) ?? columns[0];
  const choose = (event) => {
    reading.metric = columns[event.target.selectedIndex].name;
    draw(columns[event.target.selectedIndex]);
  };
  draw(first);
  return [el("p", {}, el("label", {}, "Show: ", el("select", { onchange: choose }, columns.map((each) => el("option", { selected: each === first ? "" : null }, each.label))))), holder];
}

// The rows that no other beats on both axes.
function frontierOf(points, across, along) {
  const merits = (point) => [across.better === "lower" ? -point.x : point.x, along.better === "lower" ? -point.y : point.y];
  const beats = ([a, b], [c, d]) => a >= c && b >= d && (a > c || b > d);
  return points.filter((point) => !points.some((other) => beats(merits(other), merits(point)))).sort((a, b) => a.x - b.x);
}

// A row has the shape of its place among the names, in every chart.
function tradeOff(rows, across, along, names) {
  const series = rows.filter((row) => metricIn(row, across) && metricIn(row, along)).map((row) => {
    const [x, { cell, metric }] = [metricIn(row, across), row.figures[along.name]];
    const name = rowName(row, false); // The title names the device.
    return { ...styleOf(row), name, shape: names.indexOf(name), points: pointOf(cellAt(cell), metric, x.value, metricIn(row, along)).map((point) => ({ ...point, across: spreadOf(x), name, isOut: row.meets_limits === false })) };
  });
  const frontier = frontierOf(series.flatMap((each) => each.points).filter((point) => !point.isOut), across, along);
  const limits = { x: data.answer.limit_lines[across.name], y: data.answer.limit_lines[along.name] };
  const among = data.answer.has_limits ? " among those that meet the limits" : "";
  const note = [
    `On the frontier (dashed), where nothing else${among} is better at both: ${frontier.map((point) => point.name).join("; ") || "none"}.`,
    (limits.x || limits.y) && "A red line is a limit.",
    "Bars show the spread.",
  ].filter(Boolean).join(" ");
  const title = `${along.label}${scaleOf(along) === 100 ? ", %" : ""}${varies("device") ? `, on ${rows[0].device}` : ""}`;
  return series.length > 1 && chart(title, across.label, series, { frontier, note, limits });
}

function tradeOffs(rows) {
  const { columns } = data.answer;
  const scores = columns.filter((column) => column.is_score);
  const costs = columns.filter((column) => ["decode_tps", "latency_ms", "peak_memory_mib"].includes(column.name));
  const holder = el("div");
  const devices = [...grouped(rows, (row) => row.device).values()];
  const names = unique(data.answer.rows.map((row) => rowName(row, false)));
  const draw = (along) => {
    const charts = devices.flatMap((own) => costs.filter((each) => each !== along).map((across) => tradeOff(own, across, along, names))).filter(Boolean);
    holder.replaceChildren(...(charts.length ? [capped(charts, 12, (some) => el("div", { class: "charts" }, some))] : []));
  };
  draw(scores[0] ?? costs[0]);
  const picker = el("select", { onchange: (event) => draw(scores[event.target.selectedIndex]) }, scores.map((each) => el("option", {}, each.label)));
  return holder.hasChildNodes() && [scores.length > 1 && el("p", {}, el("label", {}, "Score: ", picker)), holder];
}

function speedCharts(rows) {
  // Of each prompt length, the cell with the fewest steps, at the row's thread count.
  const speeds = (row) => {
    const shown = row.figures.decode_tps && cellAt(row.figures.decode_tps.cell);
    const own = row.cells.map(cellAt).filter((cell) => cell.shape && !cell.shape.media && cell.setting === (shown ?? cell).setting);
    const byLength = grouped(own.sort((a, b) => a.shape.steps - b.shape.steps), (cell) => cell.shape.prompt_tokens);
    return [...byLength].sort(([a], [b]) => a - b);
  };
  const byLength = (name) => chart(labelOf(name), "prompt tokens",
    rows.map((row) => ({ ...styleOf(row), line: true, points: speeds(row).flatMap(([length, [cell]]) => pointOf(cell, name, length)) })), { dodge: true });
  const memory = rows.map((row) => ({
    ...styleOf(row),
    points: row.cells.slice(0, 1).map(cellAt).flatMap((cell) => pointOf(cell, "model_memory_mib", cell.metrics.predicted_memory_mib?.value)),
  }));
  const charts = [...["decode_tps", "prefill_tps", "ttft_ms"].map(byLength), chart(labelOf("model_memory_mib"), "predicted, MiB", memory, { diagonal: true })].filter(Boolean);
  return charts.length > 0 && [
    el("div", { class: "charts" }, charts),
    quiet("A bar is a 95% interval. With under five jobs it spans all requests instead, and ticks mark each job's median. Points at one prompt length are moved apart a little."),
  ];
}
