// What to tune next: the operators with the most time left to save, and those that nothing has timed.

// The quickest way to run a case that can be trusted. A kernel that failed any job of the operator is not one.
function quickest(rivals, unsound) {
  const timed = rivals.filter((row) => row.kernel_s);
  const ways = [
    ...timed.filter((row) => !unsound.has(row.kernel)).map((row) => ({ row, time_s: row.kernel_s })),
    ...timed.filter((row) => row.baseline_s).map((row) => ({ row, time_s: row.baseline_s })),
  ];
  return ways.sort((a, b) => a.time_s - b.time_s)[0];
}

function operatorNeeds(op, rows, scores) {
  const unsound = new Set(scores.filter((score) => score.failed).map((score) => score.kernel));
  const cases = [...grouped(rows, (row) => row.id).values()].map((rivals) => ({ ...rivals[0], way: quickest(rivals, unsound) }));
  const [timed, untimed] = [cases.filter((each) => each.way), cases.filter((each) => !each.way)];
  // Where no byte has to move, the hardware sets no floor.
  for (const each of timed) each.left_s = each.way.row.over_floor ? each.count * Math.max(each.way.time_s - (each.way.row.floor_s ?? 0), 0) : 0;
  const why = untimed.length && (unsound.size && unsound.size === scores.length ? "its kernel fails" : distinct(untimed.map((each) => each.status.replace("passed", "not timed"))).join(", "));
  return {
    timed: timed.length > 0 && {
      op,
      kernel: scores.find((score) => score.is_chosen && !score.failed)?.kernel ?? "",
      left_s: sum(timed, (each) => each.left_s),
      time_s: sum(timed, (each) => each.count * each.way.time_s),
      cases: timed.length,
      start: timed.reduce((a, b) => (b.left_s > a.left_s ? b : a)),
    },
    untimed: untimed.length > 0 && {
      op,
      why,
      cases: untimed.length,
      calls: sum(untimed, (each) => each.count),
      bytes: sum(untimed, (each) => each.count * each.nbytes),
    },
    bytes: sum(cases, (each) => each.count * each.nbytes),
  };
}

function tuningSections(data) {
  const scores = scoresShown(data);
  const scoresOf = grouped(scores.byOperator, (score) => score.name);
  const byOperator = grouped(narrowed(rowsOn(data, scores).filter((row) => !row.edge), "model"), (row) => row.op);
  const needs = [...byOperator].map(([op, rows]) => operatorNeeds(op, rows, scoresOf.get(op) ?? []));
  const [timed, untimed] = [present(needs.map((each) => each.timed)), present(needs.map((each) => each.untimed))];
  const [allLeft, allBytes] = [sum(timed, (row) => row.left_s), sum(needs, (each) => each.bytes)];
  const withShare = (title, key, format, all) => column(title, key, "number", (row) => [format(row[key]), all > 0 && small(percent(row[key] / all))]);
  const timedColumns = [
    operatorColumn(),
    withShare("left to save", "left_s", duration, allLeft),
    figure("time now", "time_s", duration),
    column("best kernel", "kernel", "", (row) => (row.kernel ? kernelLink(row.kernel, row.op) : tinted("bad", "none passes"))),
    figure("timed cases", "cases", whole),
    column("the case with the most to save", "op", "long", (row) => callLink(row.start)),
  ];
  const untimedColumns = [
    operatorColumn(),
    column("why", "why", ""),
    withShare("bytes in all calls", "bytes", bytes, allBytes),
    figure("cases", "cases", whole),
    figure("calls", "calls", whole),
  ];
  const untimedShare = allBytes > 0 ? `They have ${percent(sum(untimed, (row) => row.bytes) / allBytes)} of the bytes in all calls. ` : "";
  const sections = [
    timed.length > 0 &&
      section(
        "timed", "Most time left to save",
        note("This is the gap between the floor and the quickest of the baseline and the kernels that never failed, over every recorded call."),
        table("timed", timedColumns, timed, 10, "-left_s"),
      ),
    untimed.length > 0 &&
      section(
        "untimed", "With no kernel, or no time",
        note(
          `Nothing is known of the time of ${counted(sum(untimed, (row) => row.cases), "case")}, so they are ranked by size. ${untimedShare}`,
          "To rank them by time, run them with ", make("code", {}, "--kernels aten"), ", or ", make("code", {}, "--kernels onnxruntime"), " for ONNX.",
        ),
        table("untimed", untimedColumns, untimed, 10, "-bytes"),
      ),
  ];
  // The larger part of the work comes first.
  return sum(untimed, (row) => row.bytes) > allBytes / 2 ? sections.reverse() : sections;
}

const tuningView = (data) => filtered([modelMenu(data), hardwareMenu(data)], () => tuningSections(data));
