// One job: the lines behind a number, its timeline, and its conversations.
const REQUESTS = "requests.jsonl";
const SAMPLES = "samples.jsonl";

const workOf = (job) => (job.workload === "file" ? "own questions" : job.workload);

// Every field of a record by its own name, the outermost first.
function fieldsOf(record) {
  const levels = [record];
  const fields = new Map();
  for (const level of levels) {
    for (const [name, value] of Object.entries(level)) {
      if (value?.constructor === Object) levels.push(value);
      else if (!fields.has(name)) fields.set(name, value);
    }
  }
  return fields;
}

// The fields that a formula names, and under them the line as it stands in the file.
function rawLine(line, text, formula = "") {
  const fields = fieldsOf(JSON.parse(text));
  const used = unique(formula.match(/[a-z_]+/g) ?? []).filter((name) => fields.has(name));
  const whole = el("pre", { class: "raw" }, text);
  if (!used.length) return whole;
  return [
    el("dl", { class: "fields" }, used.map((name) => [el("dt", {}, name), el("dd", {}, JSON.stringify(fields.get(name)))])),
    el("details", { class: "whole" }, el("summary", {}, line ? `All of line ${line}` : "The whole record"), whole),
  ];
}

const span = (first, last) => Array.from({ length: last - first + 1 }, (_, at) => first + at);

function linesOf(view, file, first, last, formula) {
  if (file === REQUESTS) return capped(span(first, last), 30, (some) => some.map((line) => rawLine(line, view[REQUESTS][line - 1], formula)));
  if (file === "energy.jsonl") return [rawLine(null, JSON.stringify(view.facts.meter, null, 1)), quiet(`The readings are in ${file}, and not in this page.`)];
  if (file !== SAMPLES) return rawLine(null, JSON.stringify({ load: view.facts.load, memory: view.memory }, null, 1), formula);
  const kept = Object.entries(view[SAMPLES]).filter(([line]) => first <= line && line <= last);
  return [kept.map(([line, text]) => rawLine(line, text, formula)),
    kept.length <= last - first && quiet(`Only samples with a highest value are in this page. The rest: sed -n ${first},${last}p ${SAMPLES}`)];
}

function behindNumber(job, place) {
  const [file, cell, metric] = ["file", "cell", "metric"].map((key) => place.get(key));
  const found = job.view.observations[cell]?.[metric];
  if (!found || !(file in job.sha256)) return null;
  const formula = job.view.formulas[metric];
  const top = found.reduce((a, b) => (b[0] > a[0] ? b : a));
  const entry = (each) => {
    const [value, , row, first, last] = each;
    const where = first ? (first === last ? `line ${first}` : `lines ${first}-${last}`) : null;
    const title = [short(value), row && `row ${row}`, where].filter(Boolean).join(", ");
    return fill(folded(title, () => linesOf(job.view, file, first, last, formula)), { open: each === (file === SAMPLES ? top : found[0]) ? "" : null }, []);
  };
  const talks = job.view.conversations.filter((talk) => talk.cell === cell && metric in talk.scores);
  return {
    isScore: talks.length > 0,
    content: [el("h2", {}, `The values behind "${labelOf(metric)}"`), el("pre", {}, formula), rawFile(job.job_id, file),
      talks.length ? conversations(job.view, talks, metric) : capped(found, 30, (some) => some.map(entry))],
  };
}

function timeline({ view, job_id }) {
  const curve = (name, label) => ({ name: label, line: true, dots: false, points: view.curves[name].map(([x, y]) => ({ x, y })) });
  const showLine = (line) => show(`Request on line ${line}`, rawFile(job_id, REQUESTS), linesOf(view, REQUESTS, line, line));
  const speeds = (name) => [{ name: "each request", points: view.speeds[name].map(([x, y, line]) => ({ x, y, onclick: () => showLine(line) })) }];
  const until = Math.max(0, ...[...Object.values(view.curves), ...Object.values(view.speeds)].map((points) => points.at(-1)?.[0] ?? 0));
  const over = (title, series, zero = true) => chart(title, "seconds into the job", series, { zero, until, leastLeft: 64 });
  // A sustained job's charts stand one under the other, so that a moment is at one place in all of them.
  return [
    view.is_sustained && view.speeds.decode_tps.length > 0 && quiet("A turn is slower the fuller its cache is, so the points lie in bands. Follow one band."),
    el("div", { class: view.is_sustained ? "charts stacked" : "charts" },
      over("Decode, tokens/s", speeds("decode_tps")), over("Latency, ms", speeds("latency_ms")),
      over("Temperature, °C", [curve("soc_c", "SoC"), curve("skin_c", "skin"), curve("battery_c", "battery")], false),
      over("Fastest clock domain, MHz", [curve("clock_mhz", "current"), curve("ceiling_mhz", "ceiling")]),
      over("Prefill, tokens/s", speeds("prefill_tps")), over("Memory, MiB", [curve("rss_kib", "resident")])),
    [...grouped(Object.entries(view.facts.missing_sensors), ([, why]) => why)].map(([why, names]) =>
      quiet(`Not read: ${names.map(([name]) => name).join(", ")}, since ${why}.`)),
  ];
}

function conversation(view, talk, metric) {
  const heading = (text) => el("div", { class: "quiet" }, text);
  const requests = talk.lines.map((line) => [line, JSON.parse(view[REQUESTS][line - 1])]);
  const inWords = (content) => (Array.isArray(content) ? content.map((part) => part.text ?? `[${part.type === "image" ? "picture" : "clip"}] `).join("") : content);
  const askedIn = (request) => {
    const { role, content } = request.messages?.at(-1) ?? { role: "user", content: request.prompt };
    return { role, content: inWords(content) };
  };
  const turn = ([line, request], at) => {
    const [asked, nth] = [askedIn(request), requests.length > 1 ? ` ${at + 1}` : ""];
    return [asked.content != null && [heading(asked.role === "user" ? `Question${nth}` : `Result of its call (${asked.role})`), el("pre", {}, String(asked.content))],
      heading(`Reply${nth}, on line ${line}`), el("pre", { class: "reply" }, request.reply)];
  };
  const opening = talk.has_text && requests.length ? String(askedIn(requests[0][1]).content ?? "").slice(0, 70) : "";
  const counts = (name) => `${labelOf(name)}: ${talk.figures[name] ?? talk.scores[name].map((count) => short(count)).join(" of ")}`;
  const isBeside = metric && metric !== Object.keys(talk.scores)[0];
  return folded([el("span", { class: talk.verdict }, isBeside ? counts(metric) : talk.verdict), ` · ${talk.row} `, el("span", { class: "quiet" }, opening || talk.passage?.[1].slice(0, 70) || talk.work)], () => [
    talk.pictures && el("div", { class: "pictures" }, talk.pictures.map((src, at) => el("img", { src, alt: `Picture ${at + 1} of the question` }))),
    talk.passage && [talk.passage[0] && [heading("The end of the prompt"), el("pre", {}, talk.passage[0])], heading(`The passage, also ${talk.passage[2]}`), el("pre", {}, talk.passage[1])],
    talk.has_text && requests.map(turn),
    talk.expected.length > 0 && [heading("Expected"), el("pre", { class: "expected" }, talk.expected.join("\n"))],
    talk.why.length > 0 && el("p", { class: "why" }, talk.why.join(" ")),
    el("p", { class: "terms" }, [talk.work, ...Object.keys(talk.scores).map(counts)].filter(Boolean).join("; ")), terms(talk.flags),
  ]);
}

// The worst come first.
function conversations(view, talks, metric) {
  const ordered = talks.toSorted((a, b) => (a.verdict === "right") - (b.verdict === "right") || b.badness - a.badness);
  return capped(ordered, 100, (some) => some.map((talk) => conversation(view, talk, metric)));
}

function jobPage(job, place) {
  const { facts, log } = job.view;
  const behind = behindNumber(job, place);
  const charts = timeline(job);
  return [
    el("a", { href: data.home ?? "#" }, "← All results"),
    el("h1", { tabindex: -1 }, `${workOf(job)} of ${job.model} on ${job.device}`),
    quiet(`Replicate ${job.replicate}, ${facts.state}, started ${facts.started.slice(0, 16).replace("T", " ")} UTC. `, el("code", {}, job.job_id)),
    facts.failure && el("p", { class: "banner bad" }, facts.failure),
    log != null && [el("h2", {}, "The engine's log"), el("pre", { class: "log" }, log || "It is empty."), rawFile(job.job_id, "server.log")],
    behind?.content,
    !behind?.isScore && job.view.conversations.length > 0 && [el("h2", {}, "Conversations"), conversations(job.view, job.view.conversations)],
    charts[1].hasChildNodes() && [el("h2", {}, "Timeline"), charts],
  ];
}
