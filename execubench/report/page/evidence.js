// From a number to its formula, files, hashes and lines.
const dialog = document.getElementById("evidence");
dialog.addEventListener("click", (event) => event.target === dialog && dialog.close());
const STATISTICS = {
  median: "The median of the values, each:",
  max: "The highest of the values, each:",
  mean: "Hits over tries. A row that several jobs answered counts once:",
};

function show(title, ...content) {
  dialog.replaceChildren(el("div", {}, action("Close", () => dialog.close(), "plain close"), el("h2", {}, title), content));
  if (!dialog.open) dialog.showModal();
  dialog.scrollTop = 0;
}

function jobLink(id, text, place = {}) {
  const page = data.jobs[id].view ? "" : `jobs/${encodeURIComponent(id)}.html`;
  return el("a", { href: `${page}#${new URLSearchParams({ job: id, ...place })}`, onclick: () => dialog.close() }, text);
}

function rawFile(id, file) {
  return el("p", {},
    el("a", { href: `${data.raw}/${encodeURIComponent(id)}/${file}` }, el("code", {}, `raw/${id}/${file}`)),
    el("br"), el("code", { class: "quiet" }, `sha256 ${data.jobs[id].sha256[file]}`));
}

function number(cell, name) {
  const metric = cell.metrics[name];
  if (!metric) return "";
  const [, value, spread] = metric.text.match(/^(\S+)(.*)$/);
  return el("button", { class: "number", "data-metric": name, onclick: () => showNumber(cell, name) }, value, el("span", {}, spread));
}

function showNumber(cell, name) {
  const metric = cell.metrics[name];
  const sources = metric.from.map(([at, value, file, lines]) => {
    const id = cell.jobs[at];
    const where = said(lines) ? `${/\D/.test(said(lines)) ? "lines" : "line"} ${said(lines)}` : "its record";
    return el("div", {}, rawFile(id, said(file)),
      el("p", {}, `This job gives ${short(value)}, from `, jobLink(id, where, { cell: cell.id, metric: name, file: said(file) })));
  });
  show(`${name}: ${metric.text}${["share", "difference"].includes(metric.unit) ? "" : ` ${metric.unit}`}`,
    quiet(action(cellName(cell), () => showCell(cell)), ` of ${cell.model} on ${cell.device}. Provenance: ${metric.provenance}; n = ${metric.n}.`,
      metric.interval && ` The 95% interval is by ${words(said(metric.interval[2]))}.`),
    metric.reason != null && el("p", {}, `There is no pooled value: ${words(said(metric.reason))}.`),
    metric.unflagged && el("p", {}, `Without flagged requests: ${metric.unflagged}`),
    el("p", {}, STATISTICS[metric.statistic]), el("pre", {}, said(metric.formula)),
    sources,
    quiet("To compute it again:"), el("pre", {}, `execubench trace ${data.run} ${cell.id} ${name}`));
}

function showCell(cell) {
  const rows = Object.entries(cell.metrics).map(([name, each]) =>
    [name, each.n ? number(cell, name) : "-", each.unit, each.n, each.provenance, each.n ? "" : said(each.reason)]);
  show(`${cellName(cell)}: ${words(cell.state)}`,
    quiet(`${cell.model} on ${cell.device}, ${cell.setting}`),
    [cell.reason, ...cell.notes, ...cell.caveats].filter(Boolean).map((text) => el("p", {}, text)),
    cell.dataset && quiet(`Data: ${cell.dataset.origin} (${cell.dataset.licence}), sha256 `, el("code", {}, cell.dataset.sha256)),
    rows.length > 0 && [
      el("p", {}, `${cell.rows_finished} of ${cell.rows_planned} rows. Jobs: ${cell.jobs.length}. Units: ${cell.units}. Days: ${cell.days}. Protocol: ${cell.protocol.slice(0, 8)}.`),
      table(["metric", "value", "unit", "n", "provenance", "why there is none"], rows, 5),
      cell.jobs.map((id) => el("p", {}, jobLink(id, id))),
    ]);
}
