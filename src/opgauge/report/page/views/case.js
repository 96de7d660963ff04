// All that is known of one case, or of one edge case that was made from it.

function resultCard(data, row) {
  const beside = (own, baseline, format) => own != null && [format(own), baseline != null && `, and the baseline ${format(baseline)}`];
  return make(
    "article", {},
    make("h3", {}, statusLabel(row), ": ", casesLink({ op: row.op, kernel: row.kernel }, breakable(row.kernel)), referenceMark(data, row.kernel)),
    row.message && make("pre", {}, row.message),
    facts(
      ...Object.entries(row.warnings ?? {}).map(([kind, words]) => [`${kind} warning`, tinted("warn", words)]),
      ["call", row.edge && make("code", {}, row.args)],
      ["condition", row.condition],
      ["time", beside(row.kernel_s, row.baseline_s, duration), row.idle && "; the operator launches nothing"],
      ["speedup", row.speedup && [speedupLabel(row), " (", joined(present([row.verdict, interval(row)])), ")"]],
      ["rank", whole(row.rank)],
      ["floor", row.over_floor && [duration(row.floor_s), row.bound && `, bound by ${row.bound}`, `; the kernel is ${ratio(row.over_floor)} over it`]],
      ["rate", joined(present([row.gb_per_s && `${row.gb_per_s} GB/s`, row.tflop_per_s && `${row.tflop_per_s} TFLOP/s`]))],
      ["host time", beside(row.kernel_host_s, row.baseline_host_s, duration)],
      ["peak memory", beside(row.peak, row.baseline_peak, bytes)],
      ["variant", row.variant],
      ["hardware", row.hardware],
    ),
    commandBox(row.reproduce),
  );
}

function caseView(data) {
  const [id, edge] = [chosen("id"), chosen("edge")];
  const own = data.cases.find((each) => each.id === id);
  if (!own) return make("p", {}, "This report has no such case. ", casesLink({}, "Show every case"));
  const rows = data.rows.filter((row) => row.id === id && (row.edge ?? "") === edge);
  const results = rows.filter((row) => row.kernel).sort((a, b) => (a.rank ?? rows.length) - (b.rank ?? rows.length));
  const definition = Object.hasOwn(data.definitions, own.op) && data.definitions[own.op];
  const about = edge
    ? [["origin", originOf(rows[0] ?? { edge })], ["made from", callLink(own)]]
    : [
        ["arguments", make("code", {}, own.args)],
        ["name", own.name],
        ["id", make("code", {}, id)],
        ["size", bytes(own.nbytes)],
        ["calls", whole(own.count)],
        ["models", joined([...own.calls].map(([model, calls]) => [modelLink(model), ` (${whole(calls)})`]))],
        ["status", !results.length && rows[0].status],
      ];
  return section(
    "case", [edge ? "An edge case of " : "A case of ", operatorLink(own.op)],
    facts(...about, ["definition", definition && [isGradient(data, own.op) && "the gradients of ", `${definition.name}, from ${definition.source}`]]),
    results.map((row) => resultCard(data, row)),
  );
}
