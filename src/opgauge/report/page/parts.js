"use strict";
// Formats, and a table that sorts and pages. Strings only ever become text nodes.

function make(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children.filter((child) => child != null));
  return element;
}

const orBlank = (format) => (value) => (value == null ? "" : format(value));
const whole = orBlank((value) => value.toLocaleString("en"));
const ratio = orBlank((value) => `${value >= 0.1 ? value.toFixed(2) : value.toPrecision(2)}x`);
const percent = orBlank((share) => {
  if (share > 0.999 && share < 1) return ">99.9%";
  return share > 0 && share < 0.001 ? "<0.1%" : `${+(share * 100).toFixed(1)}%`;
});
const scaled = (units) =>
  orBlank((value) => {
    const [size, unit] = units.find(([size]) => Math.abs(value) >= size) ?? units.at(-1);
    return `${+(value / size).toPrecision(3)} ${unit}`;
  });
const duration = scaled([[1, "s"], [1e-3, "ms"], [1e-6, "us"]]);
const bytes = scaled([[1e12, "TB"], [1e9, "GB"], [1e6, "MB"], [1e3, "kB"], [1, "B"]]);
const interval = (row) => (row.speedup_low == null ? "" : `${ratio(row.speedup_low)} to ${ratio(row.speedup_high)}`);

// On a logarithmic scale from 1/8 to 8, with a line at 1.
function whisker(row) {
  if (row.speedup == null) return "";
  const [low, high] = [row.speedup_low ?? row.speedup, row.speedup_high ?? row.speedup];
  const place = (value) => 50 + (50 * Math.max(-3, Math.min(3, Math.log2(value)))) / 3;
  const bar = make("i", { className: low > 1 ? "good" : high < 1 ? "bad" : "" });
  Object.assign(bar.style, { left: `${place(low)}%`, width: `${place(high) - place(low)}%` });
  return make("div", { className: "whisker" }, bar);
}

const text = (title, key, className = "") => ({ title, key, className, show: (row) => row[key] ?? "" });
const figure = (title, key, format) => ({ title, key, className: "number", show: (row) => format(row[key]) });
const speedupColumns = [
  figure("speedup", "speedup", ratio),
  { title: "interval", key: "speedup_low", className: "number", show: interval },
  { title: "1/8x to 8x", key: "speedup_high", className: "", show: whisker },
];

class Table {
  // Columns that no row has are left out.
  constructor(columns, rows, pageSize, sortKey) {
    this.columns = columns.filter((column) => rows.some((row) => row[column.key] != null));
    this.pageSize = pageSize;
    this.order = { key: sortKey, descending: true };
    this.headers = this.columns.map((column) =>
      make("th", { className: column.className }, make("button", { onclick: () => this.sortBy(column) }, column.title)),
    );
    this.body = make("tbody");
    this.position = make("span", { role: "status" });
    this.previous = make("button", { onclick: () => this.turnTo(this.first - pageSize) }, "Previous");
    this.next = make("button", { onclick: () => this.turnTo(this.first + pageSize) }, "Next");
    const table = make("table", {}, make("thead", {}, make("tr", {}, ...this.headers)), this.body);
    const pager = make("div", { className: "controls", hidden: true }, this.previous, this.next, this.position);
    this.element = make("div", {}, make("div", { className: "scroll" }, table), rows.length > pageSize ? pager : this.position);
    this.show(rows);
  }

  sortBy(column) {
    const descending = this.order.key === column.key ? !this.order.descending : column.className === "number";
    this.order = { key: column.key, descending };
    this.show(this.rows);
  }

  // Rows without the value come last either way.
  show(rows) {
    const { key, descending } = this.order;
    const sign = descending ? -1 : 1;
    this.rows = rows.toSorted((a, b) => (a[key] == null) - (b[key] == null) || sign * ((a[key] > b[key]) - (a[key] < b[key])));
    this.headers.forEach((header, at) => {
      header.ariaSort = this.columns[at].key !== key ? null : descending ? "descending" : "ascending";
    });
    this.turnTo(0);
  }

  turnTo(first) {
    this.first = first;
    const shown = this.rows.slice(first, first + this.pageSize);
    const cells = (row) => this.columns.map((column) => make("td", { className: column.className }, column.show(row)));
    this.body.replaceChildren(...shown.map((row) => make("tr", {}, ...cells(row))));
    this.previous.disabled = first === 0;
    this.next.disabled = first + this.pageSize >= this.rows.length;
    const span = `${whole(first + 1)} to ${whole(first + shown.length)} of ${whole(this.rows.length)}`;
    this.position.textContent = shown.length ? span : "Nothing matches.";
  }
}
