// The regressions and gains since an earlier run.

function changesView(data) {
  const rows = data.changes.rows.map((change) => ({ ...change, id: change.case_id }));
  const side = (title, when) =>
    column(title, `status_${when}`, "number", (row) => (row.by === "status" ? row[`status_${when}`] : duration(row[`kernel_s_${when}`])));
  const kernels = (row) => [
    row.kernel_before !== row.kernel_after && [breakable(kernelName(row.kernel_before)), row.kernel_after && " \u2192 "],
    row.kernel_after && kernelLink(row.kernel_after, row.op),
  ];
  const amount = (row) => row.ratio && [row.ratio > 1 ? `${ratio(row.ratio)} slower` : `${ratio(1 / row.ratio)} faster`, small(`by its ${row.by}`)];
  const columns = [
    column("change", "change", "", (row) => tinted(row.change === "gain" ? "good" : "bad", row.change)),
    operatorColumn(),
    column("kernel", "kernel_after", "", kernels),
    column("arguments", "args", "long", (row) => [callLink(row), small(originOf(row))]),
    side("before", "before"),
    side("now", "after"),
    column("by how much", "ratio", "number", amount),
  ];
  const listed = () => (rows.length ? table("changes", columns, narrowed(rows, "change", "op"), 50) : make("p", {}, "Nothing changed by more than the noise of timing."));
  return section(
    "changes", `Changes since ${data.changes.before}`,
    data.changes.notes.map((words) => note(words)),
    filtered([menu("change", "change", rows.map((row) => row.change)), operatorMenu(rows)], listed),
  );
}
