// A scatter plot on logarithmic axes, whose points can be pointed at, tapped, or walked through with the arrow keys.

const MARKS = ["\u25cf", "\u25a0", "\u25b2", "\u25c6", "\u25bc", "\u271a"];
const REACH = 24;

// The ends of an axis, as powers of ten, and the round values between them.
function logAxis(values, mostTicks) {
  const [least, most] = [Math.min, Math.max].map((pick) => Math.log10(values.reduce((a, b) => pick(a, b))));
  const margin = Math.max((most - least) * 0.04, (0.8 - (most - least)) / 2);
  const [low, high] = [least - margin, most + margin];
  const stride = Math.ceil((high - low) / mostTicks);
  const ticks = [];
  for (let power = Math.floor(low / stride) * stride; power <= high; power += stride) {
    ticks.push(...(3 * (high - low) <= Math.max(mostTicks, 4) ? [1, 2, 5] : [1]).map((digit) => +`${digit}e${power}`));
  }
  return { low, high, ticks: ticks.filter((tick) => tick >= 10 ** low && tick <= 10 ** high) };
}

const plainTick = (value) => (value < 1e-3 || value > 1e4 ? value.toExponential(0) : `${value}`);

function drawMark(pen, kind, x, y, size) {
  const corners = [null, [-1, -1, 1, -1, 1, 1, -1, 1], [0, -1.3, 1.2, 1, -1.2, 1], [0, -1.4, 1.2, 0, 0, 1.4, -1.2, 0], [0, 1.3, 1.2, -1, -1.2, -1]][kind];
  if (kind === 5) {
    pen.fillRect(x - size, y - size / 3, 2 * size, size / 1.5);
    return pen.fillRect(x - size / 3, y - size, size / 1.5, 2 * size);
  }
  pen.beginPath();
  if (!corners) pen.arc(x, y, size, 0, 2 * Math.PI);
  for (let at = 0; at < corners?.length; at += 2) pen.lineTo(x + size * corners[at], y + size * corners[at + 1]);
  pen.fill();
}

// `series` are {label, rows}. `x` and `y` are {title, key, format}. `guide` gives the height of a line at each x.
function scatter({ title, series, x, y, guide, describe }) {
  const points = series
    .flatMap(({ rows }, kind) => rows.map((row) => ({ row, kind, x: row[x.key], y: row[y.key] })))
    .filter((point) => point.x > 0 && point.y > 0)
    .sort((a, b) => a.x - b.x || a.y - b.y);
  if (!points.length) return null;
  const hint = "Point at a mark or tap it to see its case, and click it to open that. On a keyboard, use the arrow keys and Enter.";
  const canvas = make("canvas", { tabIndex: 0, role: "application", ariaLabel: `${title}. ${hint}` });
  const caption = make("div", { className: "pointed", ariaLive: "polite" }, tinted("faint", hint));
  const pen = canvas.getContext("2d", { willReadFrequently: true });
  const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);
  let [picture, current] = [null, -1];

  function draw() {
    const [width, height, left, bottom, edge] = [canvas.clientWidth, canvas.clientHeight, 62, 40, 12];
    if (!width) return;
    Object.assign(canvas, { width: width * devicePixelRatio, height: height * devicePixelRatio });
    pen.scale(devicePixelRatio, devicePixelRatio);
    const across = logAxis(points.map((point) => point.x), width / 90);
    const up = logAxis([...points.map((point) => point.y), ...(guide ? [guide(points.at(-1).x)] : [])], height / 36);
    const share = (axis, value) => (Math.log10(value) - axis.low) / (axis.high - axis.low);
    const toX = (value) => left + share(across, value) * (width - left - edge);
    const toY = (value) => height - bottom - share(up, value) * (height - bottom - edge);

    Object.assign(pen, { font: "12px system-ui, sans-serif", fillStyle: colour("line") });
    across.ticks.forEach((tick) => pen.fillRect(toX(tick), edge, 1, height - bottom - edge));
    up.ticks.forEach((tick) => pen.fillRect(left, toY(tick), width - left - edge, 1));
    Object.assign(pen, { fillStyle: colour("faint"), textAlign: "right" });
    up.ticks.forEach((tick) => pen.fillText(y.format(tick), left - 5, toY(tick) + 4));
    pen.textAlign = "center";
    across.ticks.forEach((tick) => pen.fillText(x.format(tick), Math.min(toX(tick), width - 22), height - bottom + 16));
    pen.fillText(x.title, (left + width) / 2, height - 5);
    pen.save();
    pen.rotate(-Math.PI / 2);
    pen.fillText(y.title, -(height - bottom) / 2, 11);
    pen.restore();

    const colours = series.map((_, kind) => colour(`series-${kind}`));
    const isCrowded = points.length > 1000;
    pen.globalAlpha = isCrowded ? 0.45 : 0.85;
    for (const point of points) {
      [point.left, point.top, pen.fillStyle] = [toX(point.x), toY(point.y), colours[point.kind]];
      drawMark(pen, point.kind, point.left, point.top, isCrowded ? 2 : 4);
    }
    Object.assign(pen, { globalAlpha: 1, lineWidth: 1.5, strokeStyle: colour("ink") });
    pen.beginPath();
    for (let pixel = left; guide && pixel <= width - edge; pixel++) {
      const top = toY(guide(10 ** (across.low + ((pixel - left) / (width - left - edge)) * (across.high - across.low))));
      if (top >= edge && top <= height - bottom) pen.lineTo(pixel, top);
    }
    pen.stroke();
    picture = pen.getImageData(0, 0, canvas.width, canvas.height);
    current = -1;
  }

  function pointAt(at) {
    if (at < 0 || at === current) return;
    current = at;
    pen.putImageData(picture, 0, 0);
    pen.beginPath();
    pen.arc(points[at].left, points[at].top, 8, 0, 2 * Math.PI);
    pen.stroke();
    const { row } = points[at];
    caption.replaceChildren(...present([kernelLink(row.kernel, row.op), " on ", operatorLink(row.op), `: ${describe(row)}`, make("div", {}, callLink(row, 200))]));
  }

  function nearest({ offsetX, offsetY }) {
    let [best, least] = [-1, REACH];
    points.forEach((point, at) => {
      const distance = Math.hypot(point.left - offsetX, point.top - offsetY);
      if (distance < least) [best, least] = [at, distance];
    });
    return best;
  }

  const open = () => (location.hash = addressOf(caseChoices(points[current].row)));
  canvas.onpointermove = (event) => {
    const at = nearest(event);
    canvas.style.cursor = at < 0 ? "" : "pointer";
    if (event.pointerType === "mouse") pointAt(at);
  };
  // A finger cannot hover, so its first tap only shows the case.
  canvas.onclick = (event) => {
    const at = nearest(event);
    if (at >= 0 && at === current) open();
    else pointAt(at);
  };
  canvas.onkeydown = (event) => {
    const leap = Math.ceil(points.length / 20);
    const step = { ArrowRight: 1, ArrowLeft: -1, ArrowUp: leap, ArrowDown: -leap, Home: -Infinity, End: Infinity }[event.key];
    if (event.key === "Enter" && current >= 0) open();
    if (!step || event.altKey || event.metaKey) return;
    event.preventDefault();
    pointAt(Math.min(Math.max(current + step, 0), points.length - 1));
  };
  canvas.redraw = draw;
  new ResizeObserver(draw).observe(canvas);

  const key = ({ label, rows }, kind) => {
    const mark = make("span", { ariaHidden: true }, `${MARKS[kind]} `);
    mark.style.color = `var(--series-${kind})`;
    return rows.length > 0 && make("span", {}, mark, label);
  };
  return make("figure", {}, make("div", { className: "legend" }, series.map(key)), canvas, caption);
}

matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => document.querySelectorAll("canvas").forEach((canvas) => canvas.redraw()));
