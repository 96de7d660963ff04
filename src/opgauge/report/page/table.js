// A table that sorts and pages. A column has a title, the key that it sorts by, and a function that shows a row.

const column = (title, key, className, show = (row) => row[key]) => ({ title, key, className, show });
const figure = (title, key, format) => column(title, key, "number", (row) => format(row[key]));

// Shows one page of `items` at a time by calling `show`. The page's number is in the address, under `name`.
function pager(name, items, size, show) {
  const last = Math.max(Math.ceil(items.length / size), 1);
  let page = Math.min(Math.max(parseInt(chosen(`${name}.page`)) || 1, 1), last);
  const position = make("span", { role: "status", className: "faint" });
  const [previous, next] = [["Previous", -1], ["Next", 1]].map(([words, step]) => make("button", { onclick: () => turnBy(step) }, words));
  const element = make("div", { className: last === 1 && items.length ? "controls one-page" : "controls" }, last > 1 && [previous, next], position);

  function draw() {
    const first = (page - 1) * size;
    const shown = items.slice(first, first + size);
    show(shown);
    // A button that is really disabled would lose the keyboard's focus.
    [previous.ariaDisabled, next.ariaDisabled] = [page === 1, page === last];
    position.textContent = shown.length ? `${whole(first + 1)} to ${whole(first + shown.length)} of ${whole(items.length)}` : "Nothing matches.";
  }

  function turnTo(number) {
    page = Math.min(Math.max(number, 1), last);
    choose({ [`${name}.page`]: page > 1 && page });
    draw();
  }

  function turnBy(step) {
    turnTo(page + step);
    if (element.parentNode.getBoundingClientRect().top < 0) element.parentNode.scrollIntoView();
  }

  draw();
  return { element, turnTo };
}

// `usualOrder` is a column's key, after a "-" if the largest come first. Columns that no row has are left out.
function table(name, everyColumn, everyRow, pageSize, usualOrder = "") {
  const columns = present(everyColumn).filter(({ key }) => everyRow.some((row) => row[key] != null));
  const rows = [...everyRow];
  const order = () => chosen(`${name}.sort`) || usualOrder;
  const headers = columns.map((each) => make("th", { className: each.className, scope: "col" }, make("button", { onclick: () => sortBy(each) }, each.title)));
  const body = make("tbody");
  const grid = make("table", {}, make("thead", {}, make("tr", {}, headers)), body);
  const frame = make("div", { className: "frame" }, grid);

  // Rows without the value come last either way.
  function sort() {
    const [key, sign] = order().startsWith("-") ? [order().slice(1), -1] : [order(), 1];
    everyRow.forEach((row, at) => (rows[at] = row));
    if (key) rows.sort((a, b) => (a[key] == null) - (b[key] == null) || sign * ((a[key] > b[key]) - (a[key] < b[key])));
    headers.forEach((header, at) => (header.ariaSort = columns[at].key !== key ? null : sign < 0 ? "descending" : "ascending"));
  }

  function sortBy({ key, className }) {
    const [first, second] = className === "number" ? [`-${key}`, key] : [key, `-${key}`];
    choose({ [`${name}.sort`]: order() === first ? second : first });
    sort();
    pages.turnTo(1);
  }

  function cell(row, { title, className, show }) {
    const element = make("td", { className }, show(row));
    element.dataset.title = title;
    return element;
  }

  sort();
  const pages = pager(name, rows, pageSize, (shown) => {
    body.replaceChildren(...shown.map((row) => make("tr", {}, columns.map((each) => cell(row, each)))));
    queueMicrotask(() => fit(frame));
  });
  frame.append(pages.element);
  return frame;
}

// Stacks the cells of a table that is wider than its frame.
function fit(frame) {
  const grid = frame.firstChild;
  grid.classList.remove("stacked");
  grid.classList.toggle("stacked", grid.offsetWidth > frame.clientWidth + 1);
}

addEventListener("resize", () => document.querySelectorAll(".frame").forEach(fit));
