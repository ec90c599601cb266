// The same work in the store's earlier runs.
function historyOf(cells) {
  const isShown = (series) => cells.some((cell) => cell.model.split(" · ")[0] === series.model && cell.device === series.device && cell.bucket === series.bucket);
  const isChange = (point) => ["better", "worse"].includes(point.change);
  const isListed = (point) => point.is_over_margin;
  const all = data.history.filter(isShown).sort((a, b) => b.points.some(isListed) - a.points.some(isListed));
  if (!all.length) return null;
  const stepOf = (point) => `${point.run} ${point.executorch}`;
  const points = all.flatMap((series) => series.points);
  const steps = [...new Map(points.map((point) => [stepOf(point), point]))].sort(([a], [b]) => a.localeCompare(b, "en"));
  const hasRuntimes = unique(points.map((point) => point.executorch)).length > 1;
  const names = steps.map(([, point]) => [point.label ?? point.created.slice(5, 16).replace("T", " "), hasRuntimes && point.executorch].filter(Boolean).join(" "));
  const nameOf = (series) => [series.model, ...["device", "engine", "threads"].filter((key) => unique(all.map((each) => each[key])).length > 1).map((key) => `${key} ${series[key]}`)].join(", ");
  const draw = ([subject, own]) => chart(subject + (scaleOf(own[0]) === 100 ? ", %" : ""), "run", own.map((series) => ({
    name: nameOf(series), colour: colourOf(series.model), line: true,
    points: series.points.map((point) => {
      const [x, scale] = [steps.findIndex(([step]) => step === stepOf(point)), scaleOf(series)];
      const onclick = () => show(`${subject}: ${short(point.value, series.unit)}`, point.label && el("p", {}, el("b", {}, point.label)), quiet(`${nameOf(series)}, ExecuTorch ${point.executorch}. `, el("code", {}, point.run)), el("p", {}, point.said));
      return { x, xName: names[x], y: point.value * scale, along: point.low == null ? null : [point.low * scale, point.high * scale], isMarked: isChange(point), onclick };
    }),
  })), { names, dodge: true });
  const item = (series, point) => el("li", {}, `${point.label ?? point.created.slice(0, 10)}, ${nameOf(series)}, ${series.subject}: `,
    el("span", { class: { better: "right", worse: "wrong" }[point.change] }, point.said));
  const listed = (title, isOfKind) => {
    const items = all.flatMap((series) => series.points.filter((point) => isListed(point) && isOfKind(point)).map((point) => item(series, point)));
    return items.length > 0 && [el("h3", {}, title), capped(items, 10, (some) => el("ul", {}, some))];
  };
  return [
    points.some(isListed)
      ? [listed("Beyond the noise", isChange), listed("Over the margin, but not known to be beyond the noise", (point) => !isChange(point))]
      : quiet("No change is over its margin."),
    capped([...grouped(all, (series) => series.subject)], 6, (some) => el("div", { class: "charts" }, some.map(draw))),
    quiet("The margins are 5% for a time, 10% for memory and 2 points for a score. A ring marks a change beyond the noise. Runs are not paired, so confirm one with ", el("code", {}, "execubench compare run"), "."),
  ];
}
