// The overview's tables. Each takes the cells that pass the filter.
const MARKS = { measured: "✓", derived: "≈", partial: "◐", failed: "✗", not_applicable: "–", not_run: "?", planned: "…" };
const metricColumn = (title, pick) => ({
  title,
  draw: (cell) => number(cell, pick(cell)),
  key: (cell) => valueOf(cell, pick(cell)),
});
const plainColumn = (title, key, draw = key) => ({ title, key, draw });
const headline = (cell) => cell.metrics[cell.headline];
const PLACE = [
  plainColumn("model", (cell) => cell.model),
  plainColumn("device", (cell) => cell.device + cell.setting, (cell) => [cell.device, el("small", {}, cell.setting)]),
  plainColumn("cell", cellName, (cell) => [action(cellName(cell), () => showCell(cell)), cell.state !== "measured" && el("small", { class: cell.state }, cell.state)]),
];
const BASIS = [
  metricColumn("model's MiB", (cell) => (cell.metrics.model_memory_mib?.n ? "model_memory_mib" : null)),
  metricColumn("peak MiB", (cell) => (cell.metrics.launch_peak_mib?.value > (cell.metrics.peak_rss_mib?.value ?? 0) ? "launch_peak_mib" : "peak_rss_mib")),
  plainColumn("n", (cell) => headline(cell)?.n ?? 0),
  plainColumn("jobs", (cell) => cell.jobs.length),
  plainColumn("units", (cell) => cell.units),
  plainColumn("provenance", (cell) => headline(cell)?.provenance ?? "unknown"),
];
const SCORE = [plainColumn("metric", (cell) => cell.headline ?? ""), metricColumn("score", (cell) => cell.headline)];
const KINDS = {
  speed: ["Speed", [metricColumn("first token, ms", () => "ttft_ms"), metricColumn("prefill tok/s", () => "prefill_tps"), metricColumn("decode tok/s", () => "decode_tps")]],
  tensor: ["Latency", [metricColumn("latency, ms", () => "latency_ms"), metricColumn("load, ms", () => "load_ms")]],
  quality: ["Quality", [...SCORE, metricColumn("cut off", () => "truncated")]],
  check: ["Checks", SCORE],
  fingerprint: ["Fingerprints", [plainColumn("fingerprint", (cell) => cell.fingerprint?.slice(0, 16) ?? "varies")]],
};

// With too few values for a pooled figure, the first job's own stands in for it in sorting and in charts.
const valueOf = (cell, name) => cell.metrics[name]?.value ?? cell.metrics[name]?.from[0]?.[1] ?? null;

function sortable(columns, cells) {
  const holder = el("div");
  const collator = new Intl.Collator("en", { numeric: true });
  const draw = (by, direction) => {
    const compare = (a, b) => {
      const [x, y] = [by.key(a), by.key(b)];
      return x == null || y == null ? (x == null) - (y == null) : direction * (typeof x === "string" ? collator.compare(x, y) : x - y);
    };
    const head = (column) => el("th", { "aria-sort": column === by ? (direction > 0 ? "ascending" : "descending") : null },
      action(column.title, () => draw(column, column === by ? -direction : 1), "sort"));
    const row = (cell) => el("tr", {}, columns.map((column) => el("td", { "data-label": column.title }, column.draw(cell))));
    holder.replaceChildren(capped(by ? cells.toSorted(compare) : cells, 40, (some) =>
      el("div", { class: "scroll" }, el("table", { class: "results" }, el("tr", {}, columns.map(head)), some.map(row)))));
  };
  draw(null, 1);
  return holder;
}

function resultTables(cells) {
  return Object.entries(KINDS).map(([kind, [title, own]]) => {
    const ran = cells.filter((cell) => cell.kind === kind && cell.jobs.length);
    return ran.length > 0 && [el("h3", {}, title), sortable([...PLACE, ...own, ...BASIS], ran)];
  });
}

function stateGrid(cells) {
  const devices = unique(cells.map((cell) => cell.device));
  const chip = (cell) => el("button", { class: `chip ${cell.state}`, title: `${cellName(cell)}: ${words(cell.state)}`, onclick: () => showCell(cell) },
    MARKS[cell.state], devices.length < 4 && ` ${cellName(cell)}`);
  const rows = [...grouped(cells, (cell) => cell.model)].map(([model, own]) =>
    [model, ...devices.map((device) => el("div", { class: "chips" }, own.filter((cell) => cell.device === device).map(chip)))]);
  return [quiet(unique(cells.map((cell) => `${MARKS[cell.state]} ${words(cell.state)}`)).join("   ")), table(["model", ...devices], rows)];
}

function leftOut(cells) {
  const reasons = grouped(cells.filter((cell) => cell.state !== "measured"), (cell) => `${words(cell.state)}. ${cell.reason}`);
  const items = [
    ...[...reasons].map(([why, own]) => `${unique(own.map((cell) => `${cellName(cell)} of ${cell.model}`)).slice(0, 8).join(", ")}${own.length > 8 ? " and more" : ""}: ${why}`),
    ...cells.filter((cell) => cell.notes.length).map((cell) => `${cellName(cell)} of ${cell.model} on ${cell.device}: ${cell.notes.join("; ")}.`),
    ...unique(cells.flatMap((cell) => cell.caveats)),
  ];
  return items.length ? capped(items, 30, (some) => el("ul", {}, some.map((text) => el("li", {}, text)))) : quiet("Nothing.");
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

function jobTable(cells) {
  const places = new Set(cells.map((cell) => cell.model + cell.device));
  const jobs = Object.values(data.jobs).filter((job) => places.has(job.model + job.device));
  return capped(jobs, 30, (some) => table(["job", "model", "device", "state"], some.map((job) =>
    [jobLink(job.job_id, `${job.workload}, replicate ${job.replicate}`), job.model, job.device, job.failure ?? job.state]), 3));
}
