// The overview, and the way between it and a job.
// The profiles come first among the sections, in the order of `data.profiled`.
function furtherSections(cells) {
  const models = unique(cells.map((cell) => cell.model));
  const others = unique(data.cells.map((cell) => cell.model)).filter((model) => !models.includes(model));
  const isOf = (row, model) => row.some((text) => text === model || text.startsWith(`${model} on `));
  const isKept = (row) => !others.some((model) => isOf(row, model)) || models.some((model) => isOf(row, model));
  const drawn = data.sections.map((section, at) => {
    const profile = data.profiled[at];
    const cell = cells.find((each) => each.id === profile?.cell);
    const withEvidence = ([name, ...figures]) => [name, ...figures.map((text) =>
      el("button", { class: "number", onclick: () => showProfileRow(cell, profile, name, ...figures) }, text))];
    const tables = section.tables.map((each) => ({ ...each, rows: each.rows.filter(isKept) })).filter((each) => each.rows.length);
    return (at < data.profiled.length ? cell : tables.length > 0) && [
      el("h3", {}, section.title),
      section.notes.map((note) => quiet(note)),
      tables.map((each) => [tables.length > 1 && el("h4", {}, each.title), cell ? table(each.columns, each.rows.map(withEvidence)) : textTable(each)]),
    ];
  }).filter(Boolean);
  return drawn.length > 0 && drawn;
}

function matches(cell, query) {
  const names = [cell.model, cell.device, cell.setting, cell.label, `${cell.workload}:${cell.bucket ?? ""}`, cell.state, words(cell.state)];
  const text = names.join(" ").toLowerCase();
  return query.toLowerCase().split(/\s+/).every((term) => text.includes(term));
}

// Each part is drawn from the cells and the ranking's rows that pass the filter. One with nothing to show is left out.
const PARTS = {
  "By device": (_, rows) => varies("device") && data.answer.columns.length > 0 && deviceTable(rows),
  Ranking: (_, rows) => data.answer.columns.length > 0 && rankingTable(rows),
  "Trade-offs": (_, rows) => tradeOffs(rows),
  Results: (cells) => cells.some((cell) => cell.jobs.length) && resultTables(cells),
  "Worst rows": worstRows,
  Charts: (_, rows) => speedCharts(rows),
  History: historyOf,
  "Profiles and comparisons": furtherSections,
  "Left out or flagged": leftOut,
  "What ran": stateGrid,
  Jobs: jobList,
  "Devices and models": sheets,
};

function goTo(title) {
  const section = document.getElementById(title);
  section.querySelector("h2").focus({ preventScroll: true });
  section.scrollIntoView();
}

function overview() {
  const [nav, body] = [el("nav", { "aria-label": "Sections" }), el("div")];
  const draw = () => {
    const cells = data.cells.filter((cell) => matches(cell, reading.query));
    const kept = new Set(cells);
    const rows = data.answer.rows.filter((row) => row.cells.some((at) => kept.has(cellAt(at))));
    const parts = cells.length ? Object.entries(PARTS).map(([title, part]) => [title, part(cells, rows)]).filter(([, content]) => content) : [];
    nav.replaceChildren(...parts.map(([title]) => action(title, () => goTo(title))));
    body.replaceChildren(...parts.map(([title, content]) => el("section", { id: title }, el("h2", { tabindex: -1 }, title), content)));
    if (!cells.length) body.append(el("p", { role: "status" }, `Nothing matches "${reading.query}". Try a model, a device, a workload or a state.`));
  };
  const filter = (event) => {
    reading.query = event.target.value;
    draw();
  };
  draw();
  return [
    el("h1", {}, data.answer.title),
    quiet(`Measured by execubench, ${data.date}, in ${counted(Object.keys(data.jobs).length, "job")}. Choose any number for its evidence. `, el("code", {}, data.run)),
    notices(),
    el("div", { class: "bar" }, el("input", { type: "search", value: reading.query, placeholder: "Filter by model, device, workload or state", "aria-label": "Filter", oninput: filter }), nav),
    body,
  ];
}

let leftFrom = null;

function route() {
  const [home, jobs] = ["overview", "job"].map((id) => document.getElementById(id));
  const place = new URLSearchParams(location.hash.slice(1));
  const job = data.cells ? data.jobs[place.get("job")] : Object.values(data.jobs)[0];
  if (job?.view && !home.hidden) leftFrom = document.activeElement;
  [home.hidden, jobs.hidden] = [Boolean(job?.view), !job?.view];
  if (job?.view) {
    jobs.replaceChildren(el("div", {}, jobPage(job, place)));
    jobs.querySelector("h1").focus({ preventScroll: true });
    scrollTo(0, 0);
    return;
  }
  if (!home.hasChildNodes()) fill(home, {}, [overview()]);
  leftFrom?.focus({ preventScroll: true });
  scrollTo(0, reading.scroll);
}

addEventListener("hashchange", route);
route();
