const MIN_PAIR_COUNT = 2, ADVISED_PAIR_COUNT = 3;
const getElement = id => document.getElementById(id);
const optionsForm = getElement("command-options");

/** The fixed and the moving points, paired by index. The lists are replaced, never modified, so that undo can keep them. */
let pointLists = data.points;
const undoStack = [];
let inputPaths = data.command?.paths, inputPathsRequest, savedFileName;

const panes = ["fixed", "moving"].map((role, side) => new Pane(getElement(`${role}-pane`), data.previews[side], {
  onAdd: point => setPoints(pointLists.with(side, [...pointLists[side], point])),
  onMove: (index, point, isNewDrag) => setPoints(pointLists.with(side, pointLists[side].with(index, point)), isNewDrag),
  onDelete: deletePair,
}));

function setPoints(lists, isUndoStep = true) {
  if (isUndoStep) undoStack.push(pointLists);
  pointLists = lists;
  render();
}

function deletePair(index) {
  setPoints(pointLists.map(points => points.toSpliced(index, 1)));
}

function undoEdit() {
  if (undoStack.length) setPoints(undoStack.pop(), false);
}

function render() {
  const counts = pointLists.map(points => points.length), pairCount = Math.min(...counts);
  const nextSide = counts[0] === counts[1] ? null : counts.indexOf(pairCount);
  panes.forEach((pane, side) => {
    Object.assign(pane, {points: pointLists[side], pairCount}).draw();
    pane.element.classList.toggle("next", side === nextSide);
  });
  getElement("prompt").textContent =
    nextSide !== null ? `Click the match of point ${pairCount + 1} in the ${["fixed", "moving"][nextSide]} image.`
    : pairCount < ADVISED_PAIR_COUNT ? `Click feature ${pairCount + 1} of at least ${ADVISED_PAIR_COUNT} in either image.`
    : `${pairCount} pairs. Add more, or copy the result below.`;
  getElement("undo").disabled = !undoStack.length;
  getElement("clear").disabled = getElement("point-table").hidden = !Math.max(...counts);
  getElement("point-table").tBodies[0].replaceChildren(...Array.from({length: Math.max(...counts)}, createTableRow));
  getElement("handoff").hidden = nextSide !== null || pairCount < MIN_PAIR_COUNT;
  getElement("feedback").textContent = "";
  if (createPointFiles(pointLists)[0].name !== savedFileName) optionsForm.useSavedFiles.checked = false;
  if (!getElement("handoff").hidden) renderCommand();
}

function createTableRow(_, index) {
  const row = document.createElement("tr");
  for (const text of [index + 1, ...pointLists.map(points => points[index]?.join(", ") ?? "")]) {
    row.insertCell().append(text);
  }
  const button = {textContent: "Delete", ariaLabel: `Delete pair ${index + 1}`, onclick: () => deletePair(index)};
  row.insertCell().append(Object.assign(document.createElement("button"), button));
  return row;
}

function renderCommand() {
  const options = Object.fromEntries(new FormData(optionsForm));
  getElement("command").textContent = data.command
    ? formatCommand(data.command, inputPaths, createPointFiles(pointLists), options)
    : `start=(${pointLists.map(points => JSON.stringify(points)).join(", ")})`;
}

/** Deferred until the editor is opened. */
function requestInputPaths() {
  if (!data.command || inputPaths || !getElement("correction").open) return;
  inputPathsRequest ??= loadInputPaths(data.pathsFile).then(paths => {
    // A report that was copied elsewhere may lie beside another pair's file.
    const isOwnFile = String(paths?.map(path => path.split("/").at(-1))) === String(data.command.names);
    inputPaths = isOwnFile ? paths : null;
    getElement("missing-paths").hidden = isOwnFile;
    renderCommand();
  });
}

getElement("undo").onclick = undoEdit;
getElement("clear").onclick = () => setPoints([[], []]);
addEventListener("keydown", event => {
  const isUndoKey = (event.ctrlKey || event.metaKey) && !event.shiftKey && event.key === "z";
  if (isUndoKey && !optionsForm.contains(event.target)) undoEdit();
});
getElement("copy").onclick = async () => {
  getSelection().selectAllChildren(getElement("command"));
  try {
    await navigator.clipboard.writeText(getElement("command").textContent);
    getElement("feedback").textContent = "Copied.";
  } catch {
    getElement("feedback").textContent = "The browser blocked the clipboard. The text is selected: press Ctrl+C.";
  }
};
getElement("save").onclick = () => {
  const files = createPointFiles(pointLists);
  for (const {name, lines} of files) {
    const href = URL.createObjectURL(new Blob([lines.join("\n"), "\n"], {type: "text/csv"}));
    Object.assign(document.createElement("a"), {href, download: name}).click();
  }
  savedFileName = files[0].name;
  optionsForm.useSavedFiles.checked = true;
  renderCommand();
  getElement("feedback").textContent = `Downloading ${files.map(file => file.name).join(" and ")}.`;
};
optionsForm.oninput = optionsForm.onchange = renderCommand;
optionsForm.onsubmit = event => event.preventDefault();
optionsForm.shell.value = navigator.userAgent.includes("Windows") ? "powershell" : "posix";
optionsForm.outputDirectory.value = getReportDirectory();
getElement("correction").addEventListener("toggle", requestInputPaths);
for (const link of document.querySelectorAll("a[href='#correction']")) {
  link.onclick = () => {getElement("correction").open = true};
}
getElement("editor").hidden = false;
requestInputPaths();
render();
