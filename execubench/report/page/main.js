// The overview, its charts, and the way between it and a job.
const setup = (cell) => `${cell.model}\n${cell.device_id}\n${cell.setting}`;
const shapeOf = (cell) => cell.bucket.match(/^p(\d+)-d(\d+)$/).slice(1).map(Number);

function point(cell, name, x, scale = 1) {
  const [value, [low, high] = []] = [valueOf(cell, name), cell.metrics[name]?.interval ?? undefined];
  const ends = low == null ? {} : { low: low * scale, high: high * scale };
  return value == null || x == null ? [] : [{ x, y: value * scale, ...ends, onclick: () => showNumber(cell, name) }];
}

function chartsOf(cells) {
  const ran = cells.filter((cell) => cell.jobs.length);
  const setups = [...grouped(ran, setup).values()];
  const varies = (key) => unique(ran.map((cell) => cell[key])).length > 1;
  const nameOf = ([cell]) => [cell.model, varies("device") && cell.device, varies("setting") && cell.setting].filter(Boolean).join(", ");
  const series = (points, line) => setups.map((own) => ({ name: nameOf(own), line, points: points(own) }));
  // Of each prompt length, the cell with the fewest steps.
  const speeds = (own) => [...grouped(own.filter((cell) => cell.kind === "speed").sort((a, b) => shapeOf(a)[1] - shapeOf(b)[1]), (cell) => shapeOf(cell)[0]).values()]
    .map(([cell]) => cell).sort((a, b) => shapeOf(a)[0] - shapeOf(b)[0]);
  const byLength = (title, name) => chart(title, "prompt tokens", series((own) => speeds(own).flatMap((cell) => point(cell, name, shapeOf(cell)[0])), true));
  const tasks = unique(ran.filter((cell) => cell.kind === "quality").map(cellName));
  const scores = el("div", { class: "charts" });
  const drawScores = (task) => {
    const against = (what, label, x) => chart(`${task}, %, against ${what}`, label, series((own) =>
      own.filter((cell) => cellName(cell) === task).flatMap((cell) => point(cell, cell.headline, x(cell, own), 100))));
    const memory = series((own) => own.slice(0, 1).flatMap((cell) => point(cell, "model_memory_mib", valueOf(cell, "predicted_memory_mib"))));
    scores.replaceChildren(...[
      against("speed", "decode tokens/s at the shortest prompt", (_, own) => speeds(own).map((cell) => valueOf(cell, "decode_tps"))[0]),
      against("memory", "the model's memory, MiB", (cell) => valueOf(cell, "model_memory_mib")),
      chart("Measured memory, MiB", "predicted memory, MiB", memory, { diagonal: true }),
    ].filter(Boolean));
  };
  drawScores(tasks[0]);
  const picker = el("select", { onchange: (event) => drawScores(event.target.value) }, tasks.map((task) => el("option", {}, task)));
  return [
    el("div", { class: "charts" }, byLength("Decode, tokens/s", "decode_tps"), byLength("Prefill, tokens/s", "prefill_tps"), byLength("First token, ms", "ttft_ms")),
    tasks.length > 1 && el("p", {}, el("label", {}, "Accuracy of ", picker)),
    scores,
  ];
}

function plainSection(section) {
  return [el("h3", {}, section.title), section.notes.map((note) => quiet(note)), section.tables.map((each) => table(each.columns, each.rows))];
}

function overview() {
  const parts = {
    Results: (cells) => [resultTables(cells), quiet(data.legend), data.sections.map(plainSection)],
    Charts: chartsOf,
    Grid: stateGrid,
    "Left out or flagged": leftOut,
    Jobs: jobTable,
    "Devices and models": sheets,
  };
  const body = el("div");
  const draw = (query) => {
    const terms = query.toLowerCase().split(/\s+/);
    const cells = data.cells.filter((cell) => terms.every((term) => [cell.model, cell.device, cell.setting, cellName(cell), cell.state].join(" ").toLowerCase().includes(term)));
    body.replaceChildren(...Object.entries(parts).map(([title, part]) => el("section", { id: title }, el("h2", {}, title), part(cells))));
  };
  draw("");
  const standIns = data.devices.filter((device) => device.kind === "stand-in").map((device) => device.model);
  const count = (items, noun) => `${items.length.toLocaleString("en")} ${noun}${items.length === 1 ? "" : "s"}`;
  return [
    el("h1", {}, "execubench results"),
    quiet(`Run ${data.run}: ${count(data.models, "model")} on ${count(data.devices, "device")}, from ${count(Object.keys(data.jobs), "sealed job")}. Click any number for its evidence.`),
    standIns.length > 0 && el("p", { class: "banner" }, `These figures are no phone's: ${standIns.slice(0, 3).join(", ")}.`),
    el("nav", {}, Object.keys(parts).map((title) => action(title, () => document.getElementById(title).scrollIntoView()))),
    el("input", { type: "search", placeholder: "Filter by model, device, workload or state", "aria-label": "Filter", oninput: (event) => draw(event.target.value) }),
    body,
  ];
}

function route() {
  const [home, jobs] = ["overview", "job"].map((id) => document.getElementById(id));
  const place = new URLSearchParams(location.hash.slice(1));
  const job = data.cells ? data.jobs[place.get("job")] : Object.values(data.jobs)[0];
  [home.hidden, jobs.hidden] = [Boolean(job?.view), !job?.view];
  if (job?.view) {
    jobs.replaceChildren(el("div", {}, jobPage(job, place)));
    scrollTo(0, 0);
  } else if (!home.hasChildNodes()) {
    fill(home, {}, [overview()]);
  }
}

addEventListener("hashchange", route);
route();
