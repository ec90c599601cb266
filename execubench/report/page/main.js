// The overview, and the way between it and a job.
function plainSection(section) {
  return [el("h3", {}, section.title), section.notes.map((note) => quiet(note)), section.tables.map((each) => table(each.columns, each.rows))];
}

function matches(cell, query) {
  const names = [cell.model, cell.device, cell.setting, cell.label, `${cell.workload}:${cell.bucket ?? ""}`, cell.state, words(cell.state)];
  const text = names.join(" ").toLowerCase();
  return query.toLowerCase().split(/\s+/).every((term) => text.includes(term));
}

// Each part is drawn from the cells and the ranking's rows that pass the filter. One with nothing to show is left out.
const PARTS = {
  Ranking: (_, rows) => data.answer.columns.length > 0 && rankingTable(rows),
  "Trade-offs": (_, rows) => tradeOffs(rows),
  Results: (cells) => cells.some((cell) => cell.jobs.length) && resultTables(cells),
  Charts: (_, rows) => speedCharts(rows),
  History: historyOf,
  "Profiles and comparisons": () => data.sections.length > 0 && data.sections.map(plainSection),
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
