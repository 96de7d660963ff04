// The first view: a run's scores, or the totals of cases that were not judged.

const LEGEND = [
  ["job", "One kernel on one call. The call is a recorded case, an edge case made from one, or a batch that the search generated."],
  ["not judged", "The kernel declined the call or handed it back to the stock operator, or the call cannot be judged here."],
  ["coverage", "The share of the recorded cases that a kernel passed, counting those that have no kernel."],
  ["baseline", "The stock implementation on the same device."],
  ["speedup", "The baseline's time over the kernel's, with its confidence interval. Above 1x the kernel is faster. For several cases it is the geometric mean over those that passed."],
  ["perf@1", "The share of the jobs on recorded cases that passed and were clearly faster than the baseline."],
  ["time saved", "How much of the baseline's time the kernels save, over every recorded call of the cases that passed."],
  ["over floor", "The kernel's time over the least that the hardware allows. At 1x there is nothing left to gain."],
  ["peak memory", "The most memory that a call held beyond its inputs. A percentage is of what the baseline held."],
  ["best kernel", "Of an operator's kernels, the one with the fewest failures, and of those the one that saves the most time."],
];

function tiles(...entries) {
  const shown = entries.filter(([value]) => value);
  return make("div", { className: "tiles" }, shown.map(([value, ...words]) => make("div", { className: "tile" }, make("b", {}, value), words)));
}

function scoreTiles({ overall, chosen: best }) {
  const { passed, failed, not_judged: notJudged } = overall;
  const speeds = best ?? overall;
  const isSlower = speeds.saved_share <= -0.005;
  return [
    tiles(
      // The pass rate leaves out the jobs that were not judged, so beside any of those it would mislead.
      [
        percent(passed / (passed + failed + notJudged)),
        `${notJudged ? "of the jobs passed" : "pass rate"}: ${whole(passed)} passed, ${whole(failed)} failed, ${whole(notJudged)} not judged`,
      ],
      [percent(overall.coverage), `coverage of ${counted(overall.cases, "case")}`],
      [ratio(speeds.speedup), `speedup over passes, ${interval(speeds)}`],
      [percent(speeds.perf_at_p), "perf@1: right, and clearly faster"],
      isSlower
        ? [ratio(1 - speeds.saved_share), "as long as the baseline, in the cases that passed"]
        : [saving(speeds.saved_share), "time saved in the cases that passed"],
      [ratio(speeds.over_floor), "over the hardware's floor"],
    ),
    best && note("Some operators have several kernels. The first tile counts them all, and the others count only the best kernel of each."),
  ];
}

// A sentence for each thing that needs attention, with a link to it.
function findings(data) {
  const failures = data.groups.filter((group) => FAILED.has(data.rows[group.members[0]].status));
  const count = (kind) => data.rows.filter(STATUS_KINDS.get(kind)).length;
  const bare = data.rows.filter((row) => row.status === "no kernel");
  const sentences = [
    [count("failed"), "failures", `${counted(count("failed"), "job")} failed`, `, for ${counted(failures.length, "cause")}.`],
    [count("not judged"), "failures", `${counted(count("not judged"), "job")} went unjudged`, "."],
    [count("with a warning"), "failures", `${counted(count("with a warning"), "job")} passed with a warning`, "."],
    [bare.length, "tuning", `No kernel was given for ${counted(distinct(bare.map((row) => row.op)).length, "operator")}`, `, with ${counted(bare.length, "case")}.`],
  ];
  const shown = sentences.filter(([number]) => number).map(([, view, words, rest]) => [link({ view }, words), `${rest} `]);
  return [
    shown.length > 0 && make("p", { id: "findings" }, shown),
    data.unfinishedJobs > 0 &&
      make(
        "p", { className: "notice", id: "unfinished" },
        `The run is unfinished, and these scores lack ${whole(data.unfinishedJobs)} of its jobs. The command that started it resumes it.`,
      ),
    data.references.length > 0 &&
      make(
        "p", { className: "notice" },
        "On a CPU, the library's kernels are plain PyTorch references. They are written to be read, so expect them to be slower than the baseline. ",
        "The library's fast kernels need a GPU.",
      ),
  ];
}

function hardwareSections(data, scores, at) {
  const hardware = data.scores.length > 1 && scores.overall.hardware;
  const hasRivals = new Set(scores.byOperator.filter((row) => !row.is_chosen).map((row) => row.name));
  const saved = figure("time saved", "saved_share", saving);
  const kernel = (row) => [
    kernelLink(row.kernel, row.name),
    referenceMark(data, row.kernel),
    gradientMark(scores, row.name, row.kernel),
    row.is_chosen && hasRivals.has(row.name) && small(link({ view: "kernels", op: row.name, hardware }, "the best; compare")),
  ];
  const operators = [
    column("operator", "name", "name", (row) => [operatorLink(row.name), isGradient(data, row.name) && small("gradients")]),
    column("kernel", "kernel", "", kernel),
    ...countColumns((row) => ({ op: row.name, kernel: row.kernel, hardware })),
    figure("coverage", "coverage", percent),
    ...meanSpeedupColumns,
    saved,
    figure("over floor", "over_floor", ratio),
    figure("peak memory", "peak_memory_share", percent),
  ];
  const models = [
    column("model", "name", "name", (row) => modelLink(row.name)),
    figure("calls covered", "call_coverage", percent),
    saved,
    ...meanSpeedupColumns,
    figure("passed", "passed", whole),
    figure("failed", "failed", whole),
  ];
  const suffix = at ? `-${at}` : "";
  return [
    note(scores.environments.join("; ")),
    scoreTiles(scores),
    at === 0 && findings(data),
    section(`operators${suffix}`, "Operators", table(`operators${suffix}`, operators, scores.byOperator, 12, scores.overall.failed ? "-failed" : "")),
    scores.byModel.length > 0 &&
      section(`models${suffix}`, "Models", note("Each model runs the best kernel of each operator."), table(`models${suffix}`, models, scores.byModel, 10, "-saved_share")),
  ];
}

function definitionSection(data) {
  const byName = grouped(Object.keys(data.definitions), (op) => data.definitions[op].name);
  const rows = [...byName.values()].map((ops) => ({
    ...data.definitions[ops[0]],
    forward: ops.find((op) => !isGradient(data, op)),
    backward: ops.find((op) => isGradient(data, op)),
  }));
  const columns = [
    column("definition", "name", "name", (row) => casesLink({ op: row.forward ?? row.backward }, breakable(row.name))),
    column("gradients", "name", "", (row) => (row.backward ? operatorLink(row.backward) : "none asked for")),
    column("form", "form", ""),
    column("source", "source", "long"),
  ];
  const words = "These operators are defined by a PyTorch reference, which is also their baseline. A backward pass is an operator of its own.";
  return rows.length > 0 && section("definitions", "Definitions", note(words), table("definitions", columns, rows, 10));
}

function runOverview(data) {
  return [
    data.scores.map((scores, at) => hardwareSections(data, scores, at)),
    definitionSection(data),
    section("legend", "What the words mean", facts(...LEGEND)),
  ];
}

function sourceOverview(data) {
  const sizes = [figure("cases", "cases", whole), figure("calls", "calls", whole), figure("bytes in all calls", "bytes", bytes), figure("largest case", "largest", bytes)];
  const models = [column("model", "model", "name", (row) => modelLink(row.model)), figure("operators", "operators", whole), ...sizes];
  return [
    tiles([whole(data.cases.length), "cases"], [whole(data.byOperator.length), "operators"], [whole(data.models.length), "models"]),
    section("operators", "Operators", table("operators", [operatorColumn("operator"), figure("models", "models", whole), ...sizes], data.byOperator, 12, "-bytes")),
    data.byModel.length > 0 && section("models", "Models", table("models", models, data.byModel, 10, "-bytes")),
    definitionSection(data),
  ];
}
