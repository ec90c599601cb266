// From a number to its formula, files, hashes and lines.
const STATISTICS = {
  median: "The median of the values, each:",
  max: "The highest of the values, each:",
  mean: "The mean over the rows. A row that several jobs answered counts once:",
  share: "Hits over tries. A row that several jobs answered counts once:",
};

function jobLink(id, text, place = {}) {
  const page = data.jobs[id].view ? "" : `jobs/${encodeURIComponent(id)}.html`;
  return el("a", { href: `${page}#${new URLSearchParams({ job: id, ...place })}`, onclick: followFromDialog }, text);
}

function rawFile(id, file) {
  return el("p", {},
    el("a", { href: `${data.raw}/${encodeURIComponent(id)}/${file}` }, el("code", {}, `raw/${id}/${file}`)),
    el("br"), el("code", { class: "quiet" }, `sha256 ${data.jobs[id].sha256[file]}`));
}

function number(cell, name, { text, mark } = {}) {
  const metric = cell.metrics[name];
  if (!metric) return "";
  const [, value, spread] = (text ?? metric.text).match(/^(\S*[^\s,]),?(.*)$/);
  return el("button", { class: "number", "data-metric": name, onclick: () => showNumber(cell, name) }, mark && `${mark} `, value, el("span", {}, spread));
}

function showNumber(cell, name) {
  const metric = cell.metrics[name];
  const sources = metric.from.map(([at, value, file, lines]) => {
    const id = cell.jobs[at];
    const where = said(lines) ? `${/\D/.test(said(lines)) ? "lines" : "line"} ${said(lines)}` : "its record";
    return el("div", {}, rawFile(id, said(file)),
      el("p", {}, `This job gives ${value == null ? "a part of it" : short(value, metric.unit)}, from `, jobLink(id, where, { cell: cell.id, metric: name, file: said(file) })));
  });
  const hasUnit = name in data.labels || ["share", "difference"].includes(metric.unit);
  show(`${labelOf(name)}: ${metric.text}${hasUnit ? "" : ` ${metric.unit}`}`,
    terms([labelOf(name)]),
    quiet(action(cell.label, () => showCell(cell)), ` of ${cell.model} on ${cell.device}${cell.inputs ? `, with ${cell.inputs}` : ""}. It is ${metric.provenance}, from ${counted(metric.n, "value")}.`,
      metric.interval && ` The 95% interval is by ${words(said(metric.interval[2]))}.`),
    metric.reason != null && el("p", {}, `There is no pooled value: ${words(said(metric.reason))}.`),
    metric.unflagged && el("p", {}, `Without flagged requests: ${metric.unflagged}`),
    el("p", {}, STATISTICS[metric.statistic === "mean" && metric.unit === "share" ? "share" : metric.statistic]), el("pre", {}, said(metric.formula)),
    sources,
    quiet("To compute it again, in this page's folder:"), el("pre", { class: "command" }, `execubench trace . ${cell.id} ${name}`));
}

function showProfileRow(cell, { stage, repetitions }, name, calls, ms, share) {
  const traced = cell.jobs.filter((id) => stage in data.jobs[id].traces);
  show(`${name}: ${ms} ms, ${share}`,
    quiet(`In ${stage} of ${cell.model} on ${cell.device}, with ${counted(Number(calls), "call")}.`),
    el("p", {}, `The sum of its events' times, as a mean over ${counted(repetitions, "repetition")}. Of five or more, the fastest and the slowest are left out. The share is of the whole ${stage}.`),
    traced.map((id) => [rawFile(id, data.jobs[id].traces[stage]), el("p", {}, jobLink(id, "Its job"))]),
    quiet("To list every row of a job, in this page's folder:"),
    el("pre", { class: "command" }, `execubench host profile ${data.raw}/${traced[0]}`));
}

function showCell(cell) {
  const rows = Object.entries(cell.metrics).map(([name, each]) =>
    [labelOf(name), each.n ? number(cell, name) : "-", each.unit, each.n, each.provenance, each.n ? "" : said(each.reason)]);
  show(`${cell.label}: ${words(cell.state)}`,
    quiet(`${cell.model} on ${cell.device}, ${cell.setting}`),
    [cell.reason, ...cell.notes, ...cell.caveats].filter(Boolean).map((text) => el("p", {}, text)),
    cell.inputs && quiet(`Inputs: ${cell.inputs}`),
    cell.dataset && quiet(`Data: ${cell.dataset.origin} (${cell.dataset.licence}), sha256 `, el("code", {}, cell.dataset.sha256)),
    rows.length > 0 && [
      el("p", {}, `${cell.rows_finished} of ${cell.rows_planned} rows. ${counted(cell.jobs.length, "job")} on ${counted(cell.units, "physical device")}, over ${counted(cell.days, "day")}.`),
      table(["metric", "value", "unit", "n", "provenance", "why there is none"], rows, 5),
      cell.jobs.map((id) => el("p", {}, jobLink(id, id))),
    ]);
}
