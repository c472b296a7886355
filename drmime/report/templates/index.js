const PAGE_SIZE = 96, MAX_CELL_LENGTH = 80;
const getElement = id => document.getElementById(id);
const form = document.forms[0], collator = new Intl.Collator(undefined, {numeric: true});
/** Worst verdict first. Sorting is stable, so this order also breaks ties. */
const pairs = data.pairs.map(values => Object.fromEntries(data.keys.map((key, index) => [key, values[index]])));
let sortedPairs, pageIndex = 0;

/** Converts the cells that are numbers, and empty ones to null. A comma is decimal unless it always groups thousands. */
function parseCells(cells) {
  const compactCells = cells.map(cell => cell.normalize("NFKC").replace("\u2212", "-").replace(/ (?=\d{3}\b|%)/g, ""));
  const withComma = compactCells.filter(cell => /^[+-]?[\d.]*,[\d.,]+%?$/.test(cell));
  const groupsThousands = withComma.every(cell => /^[+-]?[1-9]\d{0,2}(,\d{3})+(\.\d+)?%?$/.test(cell));
  return compactCells.map((cell, index) => {
    const text = groupsThousands ? cell.replaceAll(",", "") : cell.replace(/\.(?=.*,)/g, "").replace(",", ".");
    return /^[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?%?$/i.test(text) ? parseFloat(text) : cells[index] || null;
  });
}

function getSortValues(key) {
  const columnIndex = columnNames.findIndex(name => key === `column:${name}`);
  if (columnIndex >= 0) return parseCells(pairs.map(pair => pair.cells[columnIndex]));
  if (key.startsWith("landmark_error")) return pairs.map(pair => pair[key] === null ? null : -pair[key]);
  return pairs.map((pair, index) => key === "verdict" ? index : pair[key]);
}

/** In either direction, numbers precede text, and pairs without a value come last. */
function sortPairs() {
  const values = getSortValues(form.sort.value), sign = form.reverse.checked ? -1 : 1;
  const getRank = value => value === null ? 2 : typeof value === "string" ? 1 : 0;
  const compareValues = (a, b) => getRank(a) - getRank(b) || sign * (getRank(a) === 1 ? collator.compare(a, b) : a - b);
  sortedPairs = [...pairs.keys()].sort((a, b) => compareValues(values[a], values[b])).map(index => pairs[index]);
}

/** Omits the `children` that are empty, null or false. */
function createElement(name, properties, ...children) {
  const element = Object.assign(document.createElement(name), properties);
  element.append(...children.filter(Boolean));
  return element;
}

function createCard(pair) {
  const micrometres = pair.landmark_error_um === null ? "" : ` (${pair.landmark_error_um.toFixed(2)} µm)`;
  const cells = pair.cells.map((cell, index) => cell && createElement(
    "span", {title: cell, className: form.sort.value === `column:${columnNames[index]}` ? "sorted" : ""},
    `${columnNames[index]}: ${cell.length > MAX_CELL_LENGTH ? `${cell.slice(0, MAX_CELL_LENGTH)}…` : cell}`,
  ));
  return createElement(
    "li", {className: `card ${pair.verdict}`},
    pair.thumbnail && createElement(
      "a", {href: pair.report ?? pair.thumbnail, tabIndex: -1},
      createElement("img", {loading: "lazy", src: pair.thumbnail, alt: "Overlay"}),
    ),
    createElement(
      "div", {},
      createElement("h2", {}, pair.report ? createElement("a", {href: pair.report}, pair.name) : pair.name),
      createElement(
        "p", {}, createElement("b", {}, pair.verdict),
        pair.confidence !== null && ` · confidence ${pair.confidence.toFixed(2)}`, pair.mirrored && " · mirrored",
      ),
      pair.landmark_error !== null && createElement("p", {}, `Landmark error ${pair.landmark_error.toFixed(2)} px`, micrometres),
      createElement("p", {}, pair.reason),
      pair.fixed && createElement("p", {className: "soft"}, `${pair.moving} → ${pair.fixed}`),
      createElement("div", {className: "cells"}, ...cells),
    ),
  );
}

function render() {
  const verdict = form.verdict.value, words = form.words.value.trim().toLowerCase();
  const listTexts = pair => [pair.name, pair.verdict, pair.reason, pair.fixed, pair.moving, pair.mirrored ? "mirrored" : "", ...pair.cells];
  const matches = sortedPairs.filter(
    pair => (!verdict || pair.verdict === verdict) && (!words || listTexts(pair).join("\n").toLowerCase().includes(words))
  );
  pageIndex = Math.max(0, Math.min(pageIndex, Math.ceil(matches.length / PAGE_SIZE) - 1));
  const start = pageIndex * PAGE_SIZE, end = Math.min(start + PAGE_SIZE, matches.length);
  getElement("cards").replaceChildren(...matches.slice(start, end).map(createCard));
  getElement("none").hidden = matches.length > 0;
  document.querySelector("nav").hidden = matches.length <= PAGE_SIZE;
  getElement("range").textContent = `${start + 1} to ${end} of ${matches.length}`;
  getElement("previous").disabled = start === 0;
  getElement("next").disabled = end === matches.length;
}

/** The address keeps the view across a reload, and on the way back from a report. */
function showPage(index) {
  pageIndex = index;
  render();
  scrollTo(0, 0);
  history.replaceState(null, "", `#${new URLSearchParams([...new FormData(form), ["page", pageIndex]])}`);
}

function restoreView() {
  const view = new URLSearchParams(location.hash.slice(1));
  for (const name of ["verdict", "words", "sort"]) form[name].value = view.get(name) ?? "";
  form.sort.selectedIndex = Math.max(0, form.sort.selectedIndex);
  form.reverse.checked = view.has("reverse");
  pageIndex = parseInt(view.get("page")) || 0;
}

form.onsubmit = event => event.preventDefault();
form.words.oninput = () => showPage(0);
form.onchange = event => {
  if (event.target === form.words) return;  // It fires on blur, and would replace the card that is being clicked.
  sortPairs();
  showPage(0);
};
getElement("previous").onclick = () => showPage(pageIndex - 1);
getElement("next").onclick = () => showPage(pageIndex + 1);
restoreView();
sortPairs();
render();
