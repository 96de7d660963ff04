"use strict";
// Elements and formats that every view uses. Strings only ever become text nodes.

// Leaves out what a condition made false or empty. Numbers are formatted before they come here.
const present = (children) => children.flat(Infinity).filter((child) => child);

function make(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...present(children));
  return element;
}

const orBlank = (format) => (value) => (value == null ? "" : format(value));
const whole = orBlank((value) => value.toLocaleString("en"));
const counted = (number, noun) => `${whole(number)} ${noun}${number === 1 ? "" : "s"}`;
const ratio = orBlank((value) => `${value >= 0.1 ? value.toFixed(2) : value.toPrecision(2)}x`);
const percent = orBlank((share) => {
  if (share > 0.999 && share < 1) return ">99.9%";
  return share > 0 && share < 0.001 ? "<0.1%" : `${+(share * 100).toFixed(1)}%`;
});
const scaled = (units) =>
  orBlank((value) => {
    const rounded = +value.toPrecision(3);
    const [size, unit] = units.find(([size]) => rounded >= size) ?? units.at(-1);
    return `${+(rounded / size).toPrecision(3)}\u00a0${unit}`;
  });
const duration = scaled([[1, "s"], [1e-3, "ms"], [1e-6, "us"]]);
const bytes = scaled([[1e15, "PB"], [1e12, "TB"], [1e9, "GB"], [1e6, "MB"], [1e3, "kB"], [1, "B"]]);
const saving = orBlank((share) => (share > -0.005 ? percent(Math.max(share, 0)) : `${ratio(1 - share)} as long`));
const interval = (row) => (row.speedup_low == null ? "" : `${ratio(row.speedup_low)} to ${ratio(row.speedup_high)}`);
const shortened = (words, kept) => (words.length > kept ? `${words.slice(0, kept)}\u2026` : words);
const sum = (items, valueOf) => items.reduce((total, item) => total + valueOf(item), 0);
const distinct = (values) => [...new Set(values)].filter((value) => value != null).sort();
const joined = (items) => items.flatMap((item, at) => (at ? [", ", item] : [item]));

function grouped(items, keyOf) {
  const groups = new Map();
  for (const item of items) {
    const key = keyOf(item);
    if (!groups.has(key)) groups.set(key, []);
    groups.get(key).push(item);
  }
  return groups;
}

const note = (...words) => make("p", { className: "faint" }, words);
const small = (...words) => present(words).length > 0 && make("small", {}, words);
const tinted = (className, ...words) => make("span", { className }, words);
const section = (id, title, ...content) => make("section", { id }, make("h2", {}, title), content);
// A long name may break after a dot or an underscore.
const breakable = (name) => name.split(/(?<=[._,#/])(?=[^._])/).flatMap((part, at) => (at ? [make("wbr"), part] : [part]));

// A list of terms, without those that have nothing to say.
function facts(...pairs) {
  const known = pairs.filter(([, ...words]) => present(words).length);
  return make("dl", {}, known.map(([term, ...words]) => [make("dt", {}, term), make("dd", {}, words)]));
}

function copyButton(command) {
  const button = make("button", { ariaLive: "polite" }, "Copy command");
  button.onclick = async () => {
    try {
      await navigator.clipboard.writeText(command);
      button.textContent = "Copied";
    } catch {
      // A page that is served over plain HTTP has no clipboard.
      getSelection().selectAllChildren(button.previousSibling);
      button.textContent = document.execCommand("copy") ? "Copied" : "Press Ctrl-C";
    }
  };
  button.onblur = () => (button.textContent = "Copy command");
  return button;
}

const commandBox = (command) => command && make("div", { className: "command" }, make("code", {}, command), copyButton(command));
