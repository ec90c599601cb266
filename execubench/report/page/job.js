// One job: the lines behind a number, its timeline, and its conversations.
const REQUESTS = "requests.jsonl";
const SAMPLES = "samples.jsonl";

const rawLine = (line, text) => [el("div", { class: "quiet" }, `line ${line}`), el("pre", { class: "raw" }, text)];
const span = (first, last) => Array.from({ length: last - first + 1 }, (_, at) => first + at);

function linesOf(view, file, first, last) {
  if (file === REQUESTS) return span(first, last).map((line) => rawLine(line, view[REQUESTS][line - 1]));
  if (file !== SAMPLES) return el("pre", { class: "raw" }, JSON.stringify({ load: view.facts.load, memory: view.memory }, null, 1));
  const kept = Object.entries(view[SAMPLES]).filter(([line]) => first <= line && line <= last);
  return [kept.map(([line, text]) => rawLine(line, text)),
    kept.length <= last - first && quiet(`Only samples with a highest value are in this page. The rest: sed -n ${first},${last}p ${SAMPLES}`)];
}

function behindNumber(job, place) {
  const [file, found] = [place.get("file"), job.view.observations[place.get("cell")]?.[place.get("metric")]];
  if (!found || !(file in job.sha256)) return null;
  const top = found.reduce((a, b) => (b[0] > a[0] ? b : a));
  const entry = (each) => {
    const [value, of, row, first, last] = each;
    const where = first ? (first === last ? `line ${first}` : `lines ${first}-${last}`) : null;
    const title = [short(value) + (of === 1 ? "" : ` of ${of}`), row && `row ${row}`, where].filter(Boolean).join(", ");
    return fill(folded(title, () => linesOf(job.view, file, first, last)), { open: each === (file === SAMPLES ? top : found[0]) ? "" : null }, []);
  };
  return [el("h2", {}, `The values behind ${place.get("metric")}`), rawFile(job.job_id, file), capped(found, 30, (some) => some.map(entry))];
}

function timeline({ view, job_id }) {
  const curve = (name, label) => ({ name: label, line: true, dots: false, points: view.curves[name].map(([x, y]) => ({ x, y })) });
  const showLine = (line) => show(`Request on line ${line}`, rawFile(job_id, REQUESTS), linesOf(view, REQUESTS, line, line));
  const speeds = (name) => [{ name: "each request", points: view.speeds[name].map(([x, y, line]) => ({ x, y, onclick: () => showLine(line) })) }];
  const until = view.curves.rss_kib.at(-1)?.[0] ?? 0;
  const over = (title, series, zero = true) => chart(title, "seconds into the job", series, { zero, until });
  return [
    el("div", { class: "charts" },
      over("Decode, tokens/s", speeds("decode_tps")), over("Prefill, tokens/s", speeds("prefill_tps")), over("Latency, ms", speeds("latency_ms")),
      over("Memory, MiB", [curve("rss_kib", "resident")]),
      over("Temperature, °C", [curve("soc_c", "SoC"), curve("skin_c", "skin"), curve("battery_c", "battery")], false),
      over("Fastest clock domain, MHz", [curve("clock_mhz", "current"), curve("ceiling_mhz", "ceiling")])),
    [...grouped(Object.entries(view.facts.missing_sensors), ([, why]) => why)].map(([why, names]) =>
      quiet(`Not read: ${names.map(([name]) => name).join(", ")}, since ${why}.`)),
  ];
}

function conversation(view, talk) {
  const [hits, of] = Object.values(talk.scores)[0] ?? [];
  const isAmount = Object.keys(talk.scores)[0] === "kl_nats";
  const verdict = of == null ? "not scored" : isAmount ? `${short(hits / of)} nats` : hits === of ? "right" : hits === 0 ? "wrong" : `${short(hits)} of ${short(of)}`;
  const turn = (line) => {
    const request = JSON.parse(view[REQUESTS][line - 1]);
    const asked = request.messages?.at(-1) ?? { role: "prompt", content: request.prompt };
    return [el("div", { class: "quiet" }, asked.role), el("pre", {}, String(asked.content ?? "")),
      el("div", { class: "quiet" }, `reply (${request.error ?? request.finish_reason}), line ${line}`), el("pre", { class: "reply" }, request.reply)];
  };
  return folded([el("span", { class: verdict }, verdict), ` ${talk.row} `, el("span", { class: "quiet" }, [talk.cell.slice(0, -9), ...talk.flags].join(", "))], () => [
    !isAmount && talk.lines.map(turn),
    quiet([...Object.entries(talk.scores).map(([name, [hit, tries]]) => `${name} ${short(hit)}/${short(tries)}`), talk.detail].filter(Boolean).join("; ")),
  ]);
}

function jobPage(job, place) {
  const { facts, conversations } = job.view;
  return [
    el("a", { href: data.home ?? "#" }, "← All results"),
    el("h1", {}, `${job.workload} of ${job.model} on ${job.device}`),
    quiet(`Replicate ${job.replicate}, ${facts.state}, started ${facts.started.slice(0, 16).replace("T", " ")} UTC. `, el("code", {}, job.job_id)),
    facts.failure && el("p", { class: "banner" }, facts.failure),
    behindNumber(job, place),
    el("h2", {}, "Timeline"), timeline(job),
    conversations.length > 0 && [el("h2", {}, "Conversations"), capped(conversations, 100, (some) => some.map((talk) => conversation(job.view, talk)))],
  ];
}
