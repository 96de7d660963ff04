// What failed, what was not judged and what passed with a warning, each grouped by cause.

const CONDITIONS_SHOWN = 4;

const groupLink = (group) => casesLink({ group: `${group.number}` }, counted(group.jobs, "job"));

function failureCard(data, group) {
  const row = group.smallest;
  const rows = group.members.map((at) => data.rows[at]);
  const recorded = rows.filter((each) => !each.edge).length;
  // A condition tells a call from the recorded cases, so it explains nothing if those fail too.
  const conditions = recorded ? [] : distinct(rows.map((each) => each.condition));
  const more = conditions.length > CONDITIONS_SHOWN && `; and ${whole(conditions.length - CONDITIONS_SHOWN)} more`;
  return make(
    "article", {},
    make("h3", {}, statusLabel(row), ": ", kernelLink(row.kernel, row.op), isGradient(data, row.op) ? " in the gradients, " : " on ", operatorLink(row.op)),
    make("pre", {}, row.message),
    facts(
      ["smallest call", callLink(row, 400), small(originOf(row))],
      ["seen in", groupLink(group), `, with ${recorded ? counted(recorded, "recorded case") : "no recorded case"}`],
      ["happens", conditions.slice(0, CONDITIONS_SHOWN).join("; "), more],
      ["hardware", row.hardware],
    ),
    commandBox(row.reproduce),
  );
}

function failureCards(data, groups) {
  if (!groups.length) return make("p", {}, chosen("op") || chosen("kernel") ? "None of these jobs failed." : "No job failed.");
  const cards = make("div");
  const pages = pager("failures", groups, 20, (shown) => cards.replaceChildren(...shown.map((group) => failureCard(data, group))));
  return make("div", {}, note(`${counted(sum(groups, (group) => group.jobs), "job")} failed, for ${counted(groups.length, "cause")}.`), cards, pages.element);
}

function failuresView(data) {
  const every = data.groups.map((group, at) => {
    const smallest = data.rows[group.members[0]];
    const { op, kernel, status } = smallest;
    const reason = (group.warning ? smallest.warnings[group.warning] : smallest.message) ?? "";
    return { ...group, number: at + 1, jobs: group.members.length, smallest, op, kernel, status, reason };
  });
  const whose = [operatorColumn(), column("kernel", "kernel", "", (row) => kernelLink(row.kernel, row.op))];
  const why = [
    column("reason, with the smallest call", "reason", "long", (group) => [shortened(group.reason, 400), make("div", {}, callLink(group.smallest))]),
    column("jobs", "jobs", "number", groupLink),
  ];
  const listed = (id, title, words, columns, rows) => rows.length > 0 && section(id, title, note(words), table(id, [...whose, ...columns], rows, 10));
  return filtered([operatorMenu(every), kernelMenu(every)], () => {
    const groups = narrowed(every, "op", "kernel");
    return [
      section("failures", "Failures", failureCards(data, groups.filter((group) => FAILED.has(group.status)))),
      listed("unsupported", "Not supported", "The search found that these kernels decline some calls, which is no failure.",
        [column("declines when", "when", "long")], narrowed(data.unsupported, "op", "kernel")),
      listed("unjudged", "Not judged", "These jobs neither passed nor failed.",
        [column("status", "status", ""), ...why], groups.filter((group) => NOT_JUDGED.has(group.status))),
      listed("warnings", "Warnings", "These jobs passed, with something to look at.",
        [column("warning", "warning", ""), ...why], groups.filter((group) => group.warning)),
    ];
  });
}
