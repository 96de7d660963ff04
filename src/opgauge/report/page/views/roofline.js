// FLOPs a second against FLOPs a byte, under the bandwidth and the matrix rate that were measured.

const isOnRoofline = (row) => row.intensity && row.tflop_per_s;

function rooflineSection(data) {
  const scores = scoresShown(data);
  const { bandwidth, matrixRate } = scores;
  const rows = narrowed(rowsOn(data, scores).filter(isOnRoofline), "op", "kernel", "model");
  const ceilings = present([bandwidth > 0 && `${bytes(bandwidth)}/s`, matrixRate > 0 && `${+(matrixRate / 1e12).toPrecision(3)} TFLOP/s`]);
  const plot = scatter({
    title: "Roofline",
    series: ["memory", "compute", "launch"].map((bound) => ({ label: `bound by ${bound}`, rows: rows.filter((row) => (row.bound ?? "memory") === bound) })),
    x: { title: "FLOPs a byte", key: "intensity", format: plainTick },
    y: { title: "TFLOP/s", key: "tflop_per_s", format: plainTick },
    guide: bandwidth > 0 && ((intensity) => Math.min(bandwidth * intensity, matrixRate || Infinity) / 1e12),
    describe: (row) => `${duration(row.kernel_s)}, ${row.tflop_per_s} TFLOP/s, ${ratio(row.over_floor)} over the floor`,
  });
  const words = ["Each mark is a timed case that does arithmetic. ", ceilings.length > 0 && `The line is the measured ${ceilings.join(" and ")}.`];
  return section("roofline", "Roofline", note(words), plot ?? make("p", {}, "Nothing matches."));
}

function rooflineView(data) {
  const rows = data.rows.filter(isOnRoofline);
  return filtered([operatorMenu(rows), kernelMenu(rows), modelMenu(data), hardwareMenu(data)], () => rooflineSection(data));
}
