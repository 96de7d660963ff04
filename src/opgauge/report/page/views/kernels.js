// One operator's kernels side by side: which wins on which shapes.

// One row for each case, with the result of each kernel that is shown under "kernel0", "kernel1" and so on.
function duels(rows, kernels, measure) {
  return [...grouped(rows, (row) => row.id).values()].map((rivals) => {
    const { id, args, nbytes, count } = rivals[0];
    const winners = rivals.filter((row) => row.rank === 1).sort((a, b) => a.kernel_s - b.kernel_s);
    const duel = { id, args, nbytes, count, winners, winner: winners[0]?.kernel, baseline_s: rivals.find((row) => row.baseline_s)?.baseline_s };
    duel.results = kernels.map((kernel) => rivals.find((row) => row.kernel === kernel));
    duel.results.forEach((row, at) => (duel[`kernel${at}`] = row ? (row[measure] ?? 0) : null));
    return duel;
  });
}

// A package's variants and settings go by what follows their "#", and may break after an underscore.
const heading = (kernel) => shortened(kernelName(kernel).replace(/^.*(?=#)/, ""), 80).replace(/[,._=]/g, "$&\u200b");

function winnerCell({ winners }) {
  const names = joined(winners.slice(0, 3).map((row) => kernelLink(row.kernel, row.op)));
  const isBeaten = winners.length > 0 && winners.every((row) => row.verdict === "slower");
  return [names, winners.length > 1 && small(`${whole(winners.length)} are tied`), isBeaten && small("but the baseline is faster")];
}

function resultCell(row) {
  if (!row?.kernel_s) return row && statusLabel(row);
  const [first, second] = present([speedupLabel(row), duration(row.kernel_s)]);
  return [make(row.rank === 1 ? "b" : "span", {}, first), small(second), row.peak != null && small(`${bytes(row.peak)} at peak`)];
}

function standingsSection(data, op, standings) {
  const isContest = standings.length > 1 && standings.some((row) => row.wins || row.failed);
  const columns = [
    column("kernel", "kernel", "name", (row) => [kernelLink(row.kernel, op), referenceMark(data, row.kernel), gradientMark(scoresShown(data), op, row.kernel)]),
    isContest && column("first or tied on", "wins", "number", (row) => (row.failed ? "not ranked" : counted(row.wins, "case"))),
    ...countColumns((row) => ({ op, kernel: row.kernel, hardware: chosen("hardware") })),
    ...meanSpeedupColumns,
    figure("left to save", "left_s", duration),
    figure("peak memory", "peak_memory_share", percent),
  ];
  const words = [
    isContest && "Kernels tie where their intervals overlap. One that failed any job of the operator is not ranked, however fast it is. ",
    chosen("model") && "Only the wins are counted for the chosen model alone.",
  ];
  return section("standings", ["Kernels for ", operatorLink(op)], note(words), table("standings", columns, standings, MARKS.length));
}

function rivalSections(data, op) {
  const scores = scoresShown(data);
  const rows = narrowed(rowsOn(data, scores).filter((row) => row.op === op && row.kernel && !row.edge), "model");
  const byKernel = grouped(rows, (row) => row.kernel);
  const standings = scores.byOperator
    .filter((score) => score.name === op)
    .map((score) => ({ ...score, wins: (byKernel.get(score.kernel) ?? []).filter((row) => row.rank === 1).length }))
    .sort((a, b) => b.wins - a.wins || a.failed - b.failed || b.passed - a.passed);
  const kernels = standings.slice(0, MARKS.length).map((score) => score.kernel);
  const hasBaseline = rows.some((row) => row.speedup);
  const y = hasBaseline ? { title: "speedup", key: "speedup", format: (tick) => `${plainTick(tick)}x` } : { title: "time", key: "kernel_s", format: duration };
  const title = `${hasBaseline ? "Speedup" : "Time"} against size`;
  const plot = scatter({
    title,
    series: kernels.map((kernel) => ({ label: kernelLink(kernel, op), rows: byKernel.get(kernel) ?? [] })),
    x: { title: "size of the case", key: "nbytes", format: bytes },
    y,
    guide: hasBaseline && (() => 1),
    describe: (row) => `${duration(row.kernel_s)} for ${bytes(row.nbytes)}${row.speedup ? `, a speedup of ${ratio(row.speedup)}` : ""}`,
  });
  const columns = [
    column("arguments", "args", "long", (row) => callLink(row)),
    figure("size", "nbytes", bytes),
    figure("calls", "count", whole),
    column("winner", "winner", "", winnerCell),
    figure("baseline", "baseline_s", duration),
    kernels.map((kernel, at) => column(heading(kernel), `kernel${at}`, "number", (row) => resultCell(row.results[at]))),
  ];
  const leftOut = standings.length > kernels.length && note(`Only the first ${kernels.length} of the ${whole(standings.length)} kernels have a column. A case's own page has them all.`);
  return [
    standingsSection(data, op, standings),
    plot ? section("by-size", title, hasBaseline && note("Above the line, a kernel is faster than the baseline."), plot) : note("There are no times to plot."),
    section("duels", "Case by case", leftOut, table("duels", columns, duels(rows, kernels, y.key), 25, "nbytes")),
  ];
}

function kernelsView(data) {
  const byOperator = grouped(data.scores.flatMap((scores) => scores.byOperator), (score) => score.name);
  const interest = (scores) => [scores.length, sum(scores, (score) => score.left_s ?? 0)];
  const [[usual]] = [...byOperator].map(([op, scores]) => [op, ...interest(scores)]).sort((a, b) => b[1] - a[1] || b[2] - a[2]);
  return filtered([menu("op", "operator", byOperator.keys(), usual), modelMenu(data), hardwareMenu(data)], () => rivalSections(data, chosen("op") || usual));
}
