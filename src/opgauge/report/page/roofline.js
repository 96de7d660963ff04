// FLOPs a second against FLOPs a byte, under the bandwidth and the matrix rate that were measured.

const BOUND_COLOURS = { memory: "#1f6fb5", compute: "#c96a00", launch: "#8a93a0" };

function roofline(points, bandwidth, matrixRate) {
  const [width, height, left, bottom, margin] = [960, 360, 72, 42, 14];
  const canvas = make("canvas", { width: 2 * width, height: 2 * height, role: "img", ariaLabel: "Roofline plot" });
  const pen = canvas.getContext("2d");
  pen.scale(2, 2);
  pen.font = "12px system-ui, sans-serif";
  const decades = (values) => [
    Math.floor(Math.log10(values.reduce((a, b) => Math.min(a, b)))),
    Math.floor(Math.log10(values.reduce((a, b) => Math.max(a, b)))) + 1,
  ];
  const roof = (intensity) => Math.min(bandwidth * intensity, matrixRate || Infinity) / 1e12;
  const [x0, x1] = decades(points.map((point) => point.intensity));
  const [y0, y1] = decades([...points.map((point) => point.tflop_per_s), roof(10 ** x1)]);
  const x = (value) => left + ((Math.log10(value) - x0) / (x1 - x0)) * (width - left - 2 * margin);
  const y = (value) => height - bottom - ((Math.log10(value) - y0) / (y1 - y0)) * (height - bottom - margin);
  const line = (colour, ...corners) => {
    pen.strokeStyle = colour;
    pen.beginPath();
    corners.forEach(([across, up]) => pen.lineTo(x(across), y(up)));
    pen.stroke();
  };
  const label = (words, across, down, align, colour = "#5d6877") => {
    Object.assign(pen, { textAlign: align, fillStyle: colour });
    pen.fillText(words, across, down);
  };
  const power = (exponent) => (Math.abs(exponent) > 3 ? `1e${exponent}` : `${+`1e${exponent}`}`);

  for (let exponent = x0; exponent <= x1; exponent++) {
    line("#e8ebef", [10 ** exponent, 10 ** y0], [10 ** exponent, 10 ** y1]);
    label(power(exponent), x(10 ** exponent), height - bottom + 16, "center");
  }
  for (let exponent = y0; exponent <= y1; exponent++) {
    line("#e8ebef", [10 ** x0, 10 ** exponent], [10 ** x1, 10 ** exponent]);
    label(power(exponent), left - 6, y(10 ** exponent) + 4, "right");
  }
  label("FLOPs a byte", (left + width) / 2, height - 6, "center");
  pen.save();
  pen.rotate(-Math.PI / 2);
  label("TFLOP/s", -(height - bottom) / 2, 16, "center");
  pen.restore();
  pen.globalAlpha = points.length > 2000 ? 0.35 : 0.8;
  for (const point of points) {
    pen.fillStyle = BOUND_COLOURS[point.bound] ?? BOUND_COLOURS.memory;
    pen.fillRect(x(point.intensity) - 2, y(point.tflop_per_s) - 2, 4, 4);
  }
  pen.globalAlpha = 1;
  pen.lineWidth = 1.5;
  const start = Math.max(10 ** x0, (10 ** y0 * 1e12) / bandwidth);
  const ridge = Math.max(start, Math.min(matrixRate ? matrixRate / bandwidth : Infinity, 10 ** x1));
  line("#1c2430", ...[start, ridge, 10 ** x1].map((intensity) => [intensity, roof(intensity)]));
  Object.entries(BOUND_COLOURS).forEach(([bound, colour], at) =>
    label(`\u25a0 bound by ${bound}`, width - 170, height - bottom - 44 + 16 * at, "left", colour),
  );
  return canvas;
}
