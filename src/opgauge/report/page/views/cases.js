// Every job and case, with a search and filters.

function modelsCell({ calls, id }) {
  const [first] = chosen("model") ? [chosen("model")] : (calls?.keys() ?? []);
  return first != null && [modelLink(first), calls.size > 1 && small(link({ view: "case", id }, `and ${whole(calls.size - 1)} more`))];
}

function caseColumns() {
  const reason = (row) => reasonOf(row) && make("div", { className: statusTint(row) }, shortened(reasonOf(row), 240));
  return [
    column("operator", "op", "name", (row) => [operatorLink(row.op), row.kernel && small(kernelLink(row.kernel, row.op)), small(row.hardware)]),
    column("arguments", "args", "long", (row) => [callLink(row), small(originOf(row) ?? row.name, row.condition && `, ${row.condition}`), reason(row)]),
    column("status", "status", "", statusLabel),
    figure("time", "kernel_s", duration),
    figure("baseline", "baseline_s", duration),
    column("speedup", "speedup", "number", (row) => [speedupLabel(row), row.speedup != null && small(row.verdict)]),
    figure("over floor", "over_floor", ratio),
    column("peak memory", "peak", "number", (row) => [bytes(row.peak), row.baseline_peak != null && small(`against ${bytes(row.baseline_peak)}`)]),
    figure(chosen("model") ? "its calls" : "calls", "count", whole),
    figure("size", "nbytes", bytes),
    column("models", "model", "name", modelsCell),
  ];
}

function casesView(data) {
  const group = data.groups?.[chosen("group") - 1];
  const rows = group ? group.members.map((at) => data.rows[at]) : data.rows;
  const search = make("input", { id: "search", name: "q", type: "search", value: chosen("q"), ariaLabel: "search", placeholder: "Search, such as 64x128 bf16" });
  const kinds = [...STATUS_KINDS].filter(([, test]) => rows.some(test)).map(([kind]) => kind);
  const menus = [
    operatorMenu(rows),
    kernelMenu(rows),
    modelMenu(data),
    menu("status", "status", [...kinds, ...rows.map((row) => row.status)]),
    menu("hardware", "hardware", rows.map((row) => row.hardware)),
  ];
  const listed = () => {
    const found = chosen("q").trim() ? rows.filter(matcher(chosen("q"), data.dtypes)) : rows;
    const shown = narrowed(found, "op", "kernel", "status", "hardware", "model");
    const isJudged = chosen("op") && shown.some((row) => row.kernel);
    return [
      isJudged && make("p", {}, link({ view: "kernels", op: chosen("op"), model: chosen("model") }, "Compare this operator's kernels, and plot them against size")),
      table("cases", caseColumns(), shown, 50),
    ];
  };
  return make(
    "section", { id: "cases" },
    group && make("p", {}, `These are the ${counted(rows.length, "job")} of one cause. `, casesLink({}, "Show every case")),
    filtered([search, menus], listed),
  );
}
