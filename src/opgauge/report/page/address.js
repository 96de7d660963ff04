// All that the reader has chosen is in the address, after the "#", so that a view can be reloaded and shared.

const chosen = (key) => new URLSearchParams(location.hash.slice(1)).get(key) ?? "";
const addressOf = (choices) => `#${new URLSearchParams(Object.entries(choices).filter(([, value]) => value))}`;

// Changes the address without drawing the page again.
function choose(choices) {
  history.replaceState(null, "", addressOf({ ...Object.fromEntries(new URLSearchParams(location.hash.slice(1))), ...choices }));
}

const link = (choices, ...words) => make("a", { href: addressOf(choices) }, words);
const casesLink = (choices, ...words) => link({ view: "cases", ...choices }, words);
const operatorLink = (op) => casesLink({ op, model: chosen("model") }, breakable(op));
const modelLink = (model) => casesLink({ model }, breakable(model));
// Beside its operator, "relu_implementation_v1" is just "v1".
const kernelName = (kernel) => kernel.replace(/^.*?_implementation_(?=.)/, "");
const kernelLink = (kernel, op) => Object.assign(casesLink({ op, kernel }, breakable(kernelName(kernel))), { title: kernel });
const caseChoices = (row) => ({ view: "case", id: row.id, edge: row.edge });
const callLink = (row, kept = 150) => link(caseChoices(row), make("code", {}, shortened(row.args, kept)));

// Controls that each set one key of the address, above content that is drawn again whenever one of them changes.
function filtered(controls, draw) {
  const content = make("div", {}, draw());
  const oninput = ({ target }) => {
    const pages = [...new URLSearchParams(location.hash.slice(1)).keys()].filter((key) => key.endsWith(".page"));
    choose({ ...Object.fromEntries(pages.map((key) => [key, ""])), [target.name]: target.value });
    content.replaceChildren(...present([draw()]));
  };
  return [make("div", { className: "controls", oninput }, controls), content];
}

// A menu for one key. With a `usual` value it has no entry for "every".
function menu(key, noun, values, usual) {
  const options = distinct([...values, chosen(key) || null]);
  if (options.length < 2 && !chosen(key) && !usual) return null;
  const select = make("select", { id: key, name: key, ariaLabel: noun }, !usual && new Option(`Every ${noun}`, ""));
  select.append(...options.map((value) => new Option(value, value)));
  select.value = chosen(key) || usual || "";
  return select;
}
