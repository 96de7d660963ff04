// Rows, each a result joined with its case, and the columns and filters that several views share.

const FAILED = new Set(["wrong", "error", "crashed", "timeout"]);
const NOT_JUDGED = new Set(["delegated", "declined", "skipped"]);
const VERDICT_TINTS = { faster: "good", slower: "bad" };
// The status menu has these besides the statuses themselves.
const STATUS_KINDS = new Map([
  ["failed", (row) => FAILED.has(row.status)],
  ["not judged", (row) => NOT_JUDGED.has(row.status)],
  ["with a warning", (row) => row.warnings],
]);

// One for each result, in order, and then one for each case that has none.
function rowsOf(data) {
  for (const each of data.cases) {
    each.model = data.models[each.calls[0]?.[0]];
    each.calls = new Map(each.calls.map(([at, calls]) => [data.models[at], calls]));
  }
  const rows = data.results.map((result) => {
    const own = data.cases[result.case];
    // An edge case is another call than its base, and no model makes it.
    const shared = result.edge ? { id: own.id, op: own.op, ...(!result.args && { args: own.args, tensors: own.tensors }) } : own;
    return Object.assign({}, shared, result);
  });
  const judged = new Set(data.results.filter((result) => !result.edge).map((result) => result.case));
  const withKernel = new Set(data.opsWithKernel);
  const statusOf = (op) => data.scores && (withKernel.has(op) ? "no result" : "no kernel");
  return rows.concat(data.cases.filter((_, at) => !judged.has(at)).map((each) => ({ ...each, status: statusOf(each.op) })));
}

// The rows that the address asks for, by these keys. Under a model, `count` is that model's calls.
function narrowed(rows, ...keys) {
  for (const key of keys.filter(chosen)) {
    const value = chosen(key);
    if (key === "model") rows = rows.filter((row) => row.calls?.has(value)).map((row) => ({ ...row, count: row.calls.get(value) }));
    else rows = rows.filter((key === "status" && STATUS_KINDS.get(value)) || ((row) => row[key] === value));
  }
  return rows;
}

// Times from two kinds of hardware do not mix. Rows name theirs only where there are several.
const scoresShown = (data) => data.scores.find((scores) => scores.overall.hardware === chosen("hardware")) ?? data.scores[0];
const rowsOn = (data, { overall }) => data.rows.filter((row) => (row.hardware ?? overall.hardware) === overall.hardware);
const hardwareMenu = (data) =>
  data.scores.length > 1 && menu("hardware", "hardware", data.scores.map((scores) => scores.overall.hardware), data.scores[0].overall.hardware);
const operatorMenu = (rows, usual) => menu("op", "operator", rows.map((row) => row.op), usual);
const kernelMenu = (rows) => menu("kernel", "kernel", rows.map((row) => row.kernel));
const modelMenu = (data) => menu("model", "model", data.models);

const isGradient = (data, op) => Object.hasOwn(data.definitions, op) && op.endsWith(".backward");
const reasonOf = (row) => row.message ?? Object.values(row.warnings ?? {}).join("; ");
const originOf = (row) => row.edge && (row.edge.startsWith("search-") || row.condition ? "found by the search" : `edge case ${shortened(row.edge, 40)}`);
const statusTint = (row) => (FAILED.has(row.status) ? "bad" : NOT_JUDGED.has(row.status) || row.warnings ? "warn" : "");
const statusLabel = (row) => tinted(statusTint(row), row.status, row.check && ` (${row.check})`);
const speedupLabel = (row) => row.speedup != null && tinted(VERDICT_TINTS[row.verdict] ?? "", ratio(row.speedup));
const referenceMark = (data, kernel) => data.references.includes(kernel) && small("a reference, not tuned");
const gradientMark = (scores, op, kernel) =>
  scores.byOperator.some((row) => row.failed && row.kernel === kernel && row.name === `${op}.backward`) && small(tinted("bad", "fails in the gradients"));

// On a logarithmic scale from 1/8 to 8, with a line at 1.
function whisker(row) {
  if (row.speedup == null) return "";
  const [low, high] = [row.speedup_low ?? row.speedup, row.speedup_high ?? row.speedup];
  const place = (value) => 50 + (50 * Math.max(-3, Math.min(3, Math.log2(value)))) / 3;
  const bar = make("i", { className: low > 1 ? "good" : high < 1 ? "bad" : "" });
  Object.assign(bar.style, { left: `${place(low)}%`, width: `${place(high) - place(low)}%` });
  return make("div", { className: "whisker" }, bar);
}

const operatorColumn = (key = "op") => column("operator", key, "name", (row) => operatorLink(row[key]));
const meanSpeedupColumns = [
  column("speedup", "speedup", "number", (row) => [ratio(row.speedup), small(interval(row))]),
  column("1/8x to 8x", "speedup_high", "picture", whisker),
];
// For a row of scores. `choicesOf` gives the filters that lead to its jobs.
const countColumns = (choicesOf) =>
  [["passed", "passed"], ["failed", "failed"], ["not judged", "not_judged"]].map(([status, key]) =>
    column(status, key, "number", (row) => (row[key] ? casesLink({ ...choicesOf(row), status }, tinted(key === "failed" ? "bad" : "", whole(row[key]))) : "0")),
  );
