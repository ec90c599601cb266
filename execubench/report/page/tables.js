// The overview's tables. Each takes the cells that pass the filter.
const MARKS = { measured: "✓", derived: "≈", partial: "◐", failed: "✗", not_applicable: "–", not_run: "?", planned: "…" };
// On a phone each row is a card, a quarter of the screen high.
const ROWS_AT_FIRST = matchMedia("(max-width: 44rem)").matches ? 15 : 40;
const plainColumn = (title, key, draw = key) => ({ title, key, draw });
const metricColumn = (title, pick) => plainColumn(title, (cell) => cell.metrics[pick(cell)]?.value, (cell) => number(cell, pick(cell)));
const namedColumn = (name) => metricColumn(labelOf(name), () => name);
const optionalColumn = (name) => ({ ...namedColumn(name), onlyWith: name });
const countColumn = (title) => plainColumn(title, (cell) => cell.metrics[cell.headline]?.n ?? 0);
const PLACE = [
  plainColumn("model", (cell) => cell.model, (cell) => [modelName(cell.model), el("small", {}, `on ${cell.device}, ${cell.short_setting}`)]),
  {
    ...plainColumn("work", (cell) => cell.label, (cell) =>
      [action(cell.label, () => showCell(cell)), el("small", {}, cell.cap ?? cell.inputs), cell.state !== "measured" && el("small", { class: cell.state }, words(cell.state))]),
    isWide: true,
  },
];
const PEAK = metricColumn(labelOf("peak_memory_mib"), (cell) => cell.peak);
const BASIS = [PEAK, namedColumn("model_memory_mib"), optionalColumn("gpu_memory_mib"), countColumn("requests"), plainColumn("jobs", (cell) => cell.jobs.length)];
const SCORE = [plainColumn("metric", (cell) => labelOf(cell.headline ?? "")), metricColumn("score", (cell) => cell.headline)];
const SUSTAINED = ["sustained_tps", "sustained_latency_ms", "sustained_share", "seconds_to_throttle", "missed_frames", "power_mw", "energy_mj_per_token", "energy_mj", "battery_share"];
const OVER_TIME = plainColumn("over time", (cell) => cell.jobs.length, (cell) => cell.jobs.map((id, at) => [jobLink(id, `job ${at + 1}`), " "]));
const KINDS = {
  speed: ["Speed", [namedColumn("ttft_ms"), ...["encoder_ms", "prefill_ms"].map(optionalColumn), ...["prefill_tps", "decode_tps"].map(namedColumn), ...BASIS]],
  tensor: ["Latency", [...["latency_ms", "load_ms", "cold_load_ms", "first_run_ms"].map(namedColumn), ...BASIS]],
  sustained: ["Sustained", [...SUSTAINED.map(optionalColumn), OVER_TIME]],
  quality: ["Scores", [...SCORE, metricColumn("cut off", (cell) => (cell.cap ? "truncated" : null)), countColumn("rows"), PEAK]],
  check: ["Checks", SCORE],
  fingerprint: ["Fingerprints", [plainColumn("fingerprint", (cell) => cell.fingerprint?.slice(0, 16) ?? "varies")]],
};

// A table keeps its order by its name, through filtering and leaving the page.
function sortable(name, columns, items) {
  const holder = el("div", { "data-table": name });
  const collator = new Intl.Collator("en", { numeric: true });
  const sortBy = (at) => {
    const [current, direction] = reading.sorts[name] ?? [];
    reading.sorts[name] = [at, at === current ? -direction : 1];
    draw();
    holder.querySelectorAll("th button")[at].focus();
    keepPlace();
  };
  const draw = () => {
    const [by, direction] = reading.sorts[name] ?? [];
    const compare = (a, b) => {
      const [x, y] = [columns[by].key(a), columns[by].key(b)];
      return x == null || y == null ? (x == null) - (y == null) : direction * (typeof x === "string" ? collator.compare(x, y) : x - y);
    };
    const head = (column, at) => el("th", { scope: "col", "aria-sort": at === by ? (direction > 0 ? "ascending" : "descending") : null },
      action(column.title, () => sortBy(at), "sort"));
    const field = (column, content) =>
      el("td", { "data-label": column.title, class: ["", "-"].includes(content ?? "") ? "empty" : column.isWide ? "wide" : null }, content);
    const row = (item) => el("tr", {}, columns.map((column) => field(column, column.draw(item))));
    holder.replaceChildren(capped(by == null ? items : items.toSorted(compare), ROWS_AT_FIRST, (some) =>
      el("div", { class: "scroll" }, el("table", { class: "results" }, el("tr", { class: items.length > 1 ? null : "single" }, columns.map(head)), some.map(row)))));
  };
  draw();
  return holder;
}

// A table that comes as text. A column of figures sorts by their values.
function textTable({ title, columns, rows }) {
  const valueOf = (text) => (/^[+-]?\d[\d,.e+-]*(%|\*| |$)/.test(text) ? parseFloat(text.replaceAll(",", "")) : null);
  const column = (name, at) => {
    const hasFigures = rows.every((row) => ["", "-"].includes(row[at]) || valueOf(row[at]) != null);
    const draw = (row) => (hasFigures ? row[at].split(/ (?=[[(])/).map((part, nth) => (nth ? el("small", {}, part) : part)) : row[at]);
    return { ...plainColumn(name, (row) => (hasFigures ? valueOf(row[at]) : row[at]), draw), isWide: rows.some((row) => !hasFigures && row[at].length > 20) };
  };
  return sortable(title, columns.map(column), rows);
}

// Of a score's cell: its other scores that the workload shows, and its categories.
function furtherScores(cells) {
  const rows = cells.flatMap((cell) => cell.further.map((name) => [cell.model, [cell.label, el("small", {}, cell.inputs)], labelOf(name), number(cell, name)]));
  return rows.length > 0 && folded("Further scores, and scores by category", () => table(["model", "work", "metric", "score"], rows));
}

function worstRows(cells) {
  const entry = (cell) => [
    el("h3", {}, `${cell.label} of ${cell.model} on ${cell.device}`),
    quiet(cell.headline === "kl_nats" && `Against the passages as ${cell.dataset.origin}. `, jobLink(cell.jobs[0], "All rows, the worst first")),
    el("ol", {}, cell.worst_rows.map((text) => el("li", {}, text))),
  ];
  const scored = cells.filter((cell) => cell.worst_rows.length);
  return scored.length > 0 && capped(scored, 6, (some) => some.map(entry));
}

function resultTables(cells) {
  return Object.entries(KINDS).map(([kind, [title, all]]) => {
    const ran = cells.filter((cell) => cell.kind === kind && cell.jobs.length);
    const own = all.filter(({ onlyWith }) => !onlyWith || ran.some((cell) => cell.metrics[onlyWith]?.value != null));
    return ran.length > 0 && [el("h3", {}, title), sortable(kind, [...PLACE, ...own], ran), terms(own.map((column) => column.title)), furtherScores(ran)];
  });
}

function stateGrid(cells) {
  const devices = unique(cells.map((cell) => cell.device));
  const chip = (cell) => el("button", { class: `chip ${cell.state}`, title: `${cell.label}: ${words(cell.state)}`, onclick: () => showCell(cell) },
    MARKS[cell.state], devices.length < 4 && ` ${cell.label}`);
  const rows = [...grouped(cells, (cell) => cell.model)].map(([model, own]) =>
    [model, ...devices.map((device) => el("div", { class: "chips" }, own.filter((cell) => cell.device === device).map(chip)))]);
  return [quiet(unique(cells.map((cell) => `${MARKS[cell.state]} ${words(cell.state)}`)).join("   ")), table(["model", ...devices], rows)];
}

function leftOut(cells) {
  const items = [
    ...cells.filter((cell) => cell.state === "derived").map((cell) => `${cell.label} of ${cell.model} on ${cell.device}: ${cell.reason}`),
    ...cells.filter((cell) => cell.notes.length).map((cell) => `${cell.label} of ${cell.model} on ${cell.device}: ${cell.notes.join("; ")}.`),
    ...unique(cells.flatMap((cell) => cell.caveats)),
  ];
  return items.length > 0 && [capped(items, 30, (some) => el("ul", {}, some.map((text) => el("li", {}, text)))), terms(cells.flatMap((cell) => Object.keys(cell.flags)))];
}

function sheets() {
  const facts = (device) => Object.entries(device.facts).map(([name, fact]) => [name, String(fact.value ?? "-").slice(0, 90), fact.provenance, fact.source]);
  return [
    data.devices.map((device) => folded(`${device.model}, ${device.os} ${device.os_version} (${device.kind})`, () =>
      [el("p", {}, el("code", {}, device.id)), table(["fact", "value", "provenance", "source"], facts(device), 3)])),
    data.models.map((model) => folded(model.name, () =>
      table(["fact", "value"], Object.entries(model).filter(([, value]) => value).map(([name, value]) => [name, el("code", {}, String(value))]), 1))),
  ];
}

// A job that failed before its first request is among no cell's jobs.
const isJobOf = (job, cell) => cell.jobs.includes(job.job_id)
  || (Boolean(job.failure) && job.model === cell.model && job.device === cell.device && job.workload === cell.recorded_workload);

function jobList(cells) {
  const ids = new Set(cells.flatMap((cell) => cell.jobs));
  const isAll = cells.length === data.cells.length;
  const jobs = Object.values(data.jobs).filter((job) => isAll || ids.has(job.job_id) || (job.failure && cells.some((cell) => isJobOf(job, cell))));
  const item = (job) => el("li", {},
    el("span", { class: job.failure ? "failed" : "measured" }, job.state), " ",
    jobLink(job.job_id, `${workOf(job)}, replicate ${job.replicate}`), el("span", { class: "quiet" }, ` of ${job.model} on ${job.device}`));
  return jobs.length > 0 && [capped(jobs.toSorted((a, b) => !a.failure - !b.failure), 30, (some) => el("ul", { class: "jobs" }, some.map(item))), terms(["jobs"])];
}
