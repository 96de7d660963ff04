// The report's sections.

const FAILED = new Set(["wrong", "error", "crashed", "timeout"]);

async function unpack() {
  const packed = Uint8Array.from(atob(document.getElementById("data").textContent), (letter) => letter.charCodeAt(0));
  return new Response(new Blob([packed]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

function section(id, title, note, ...content) {
  return make("section", { id }, make("h2", {}, title), note ? make("p", {}, note) : null, ...content);
}

function tiles(...entries) {
  const shown = entries.filter(([value]) => value);
  return make("div", { className: "tiles" }, ...shown.map(([value, words]) => make("div", { className: "tile" }, make("b", {}, value), words)));
}

// One for each result, and one for each case that has none.
function rowsOf(data) {
  const cases = data.cases.map(([id, op, args, count, nbytes, models]) => {
    const names = models.map((at) => data.models[at]);
    const model = names.length > 1 ? `${names[0]} +${names.length - 1}` : names[0];
    return { id, op, args, count, nbytes, names, model };
  });
  const judged = new Set(data.results.map((result) => result.case));
  const status = data.results.length ? "no result" : undefined;
  const left = cases.filter((_, at) => !judged.has(at)).map((each) => ({ ...each, status }));
  return [...data.results.map((result) => ({ ...cases[result.case], ...result })), ...left];
}

// For one kind of hardware. Rows name theirs only where there are several.
function runSections(data, everyRow) {
  const all = data.overall;
  const rows = everyRow.filter((row) => (row.hardware ?? all.hardware) === all.hardware);
  const counts = [figure("passed", "passed", whole), figure("failed", "failed", whole)];
  const saved = figure("time saved", "saved_share", percent);
  const operators = [
    text("operator", "name"),
    ...(new Set(data.byOperator.map((row) => row.name)).size < data.byOperator.length ? [text("kernel", "kernel")] : []),
    figure("left to save", "left_s", duration),
    figure("over floor", "over_floor", ratio),
    ...speedupColumns,
    saved,
    ...counts,
    figure("coverage", "coverage", percent),
  ];
  const models = [text("model", "name"), saved, figure("calls covered", "call_coverage", percent), ...speedupColumns, ...counts];
  const failures = rows.filter((row) => FAILED.has(row.status));
  const failureColumns = [
    ...["op", "kernel", "edge", "status", "check"].map((key) => text(key, key)),
    { ...text("what went wrong", "args", "long"), show: (row) => `${row.args}\n\n${row.message ?? ""}` },
    text("reproduce", "reproduce", "long"),
  ];
  const points = rows.filter((row) => row.intensity && row.tflop_per_s);
  const ceilings = `${bytes(data.bandwidth)}/s` + (data.matrixRate ? ` and ${+(data.matrixRate / 1e12).toPrecision(3)} TFLOP/s` : "");
  return [
    make("p", {}, data.environments.join("; ")),
    tiles(
      // The pass rate leaves out the jobs that were not judged, so beside any of those it would mislead.
      [
        percent(all.passed / (all.passed + all.failed + all.not_judged)),
        `${all.not_judged ? "of the jobs passed" : "pass rate"}: ${whole(all.passed)} passed, ${whole(all.failed)} failed, ${whole(all.not_judged)} not judged`,
      ],
      [percent(all.coverage), `coverage of ${whole(all.cases)} cases`],
      [ratio(all.speedup), `speedup over passes, ${interval(all)}`],
      [percent(all.perf_at_p), "perf@1: right, and clearly faster"],
      [percent(all.saved_share), "time saved in the cases that passed"],
      [ratio(all.over_floor), "over the hardware's floor"],
    ),
    failures.length ? section("failures", "Failures", "", new Table(failureColumns, failures, 5).element) : null,
    section(
      "operators", "Operators",
      "Left to save is from the quicker of the kernel and the baseline down to the floor, over every recorded call.",
      new Table(operators, data.byOperator, 12, "left_s").element,
    ),
    points.length && data.bandwidth
      ? section("roofline", "Roofline", `Each timed case that does arithmetic, under the measured ${ceilings}.`, roofline(points, data.bandwidth, data.matrixRate))
      : null,
    data.byModel.length ? section("models", "Models", "", new Table(models, data.byModel, 10, "saved_share").element) : null,
  ];
}

function sourceSections(data) {
  const sizes = [figure("cases", "cases", whole), figure("calls", "calls", whole), figure("bytes in all calls", "bytes", bytes), figure("largest case", "largest", bytes)];
  const table = (name, other, rows) => new Table([text(name, name), figure(other, other, whole), ...sizes], rows, 10, "bytes").element;
  return [
    tiles([whole(data.cases.length), "cases"], [whole(data.byOperator.length), "operators"], [whole(data.models.length), "models"]),
    section("operators", "Operators", "", table("operator", "models", data.byOperator)),
    data.byModel.length ? section("models", "Models", "", table("model", "operators", data.byModel)) : null,
  ];
}

function caseSection(data, rows) {
  const status = (row) => make("span", { className: FAILED.has(row.status) ? "bad" : "", title: row.message ?? "" }, row.status ?? "");
  const columns = [
    text("id", "id"), text("operator", "op"), text("arguments", "args", "long"), { ...text("status", "status"), show: status },
    figure("time", "kernel_s", duration), ...speedupColumns, text("verdict", "verdict"), figure("over floor", "over_floor", ratio),
    ...[figure("rank", "rank", whole), figure("peak memory", "peak", bytes), figure("baseline's", "baseline_peak", bytes)].filter(
      (column) => rows.some((row) => row[column.key] != null),
    ),
    text("bound", "bound"), figure("host", "kernel_host_s", duration), figure("calls", "count", whole), figure("size", "nbytes", bytes),
    text("models", "model"), text("kernel", "kernel"), text("edge", "edge"), text("hardware", "hardware"),
  ];
  const table = new Table(columns, rows, 50);
  const choice = (name, values) => {
    const options = [...new Set(values)].filter((value) => value != null).sort();
    const select = make("select", { id: name, ariaLabel: name, onchange: refresh, hidden: !options.length }, new Option(`Every ${name}`, ""));
    options.forEach((value) => select.add(new Option(value, value)));
    return select;
  };
  const search = make("input", { id: "search", type: "search", placeholder: "Search", ariaLabel: "search", oninput: refresh });
  const [operator, model] = [choice("operator", rows.map((row) => row.op)), choice("model", data.models)];
  const state = choice("status", rows.map((row) => row.status));

  function refresh() {
    const words = search.value.toLowerCase().split(/\s+/).filter(Boolean);
    const textOf = (row) => (row.searched ??= [row.id, row.op, row.args, row.kernel, row.edge, row.check, row.verdict, row.message, row.hardware, ...row.names].join(" ").toLowerCase());
    const isChosen = (row) =>
      (!operator.value || row.op === operator.value) && (!model.value || row.names.includes(model.value)) && (!state.value || row.status === state.value);
    table.show(rows.filter((row) => isChosen(row) && words.every((word) => textOf(row).includes(word))));
  }

  return section("cases", "Cases", "", make("div", { className: "controls" }, search, operator, model, state), table.element);
}

unpack().then((data) => {
  const rows = rowsOf(data);
  document.title = `opgauge: ${data.title}`;
  const sections = data.results.length ? data.scores.flatMap((scores) => runSections(scores, rows)) : sourceSections(data);
  document.querySelector("main").append(make("h1", {}, data.title), ...sections.filter(Boolean), caseSection(data, rows));
});
