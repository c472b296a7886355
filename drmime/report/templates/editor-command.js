const SHELLS = {
  posix: {
    quote: text => /^[\w./+-][\w./+=,:-]*$/.test(text) ? text : `'${text.replaceAll("'", "'\\''")}'`,
    prependHome: quoted => `~/${quoted}`,
    writeLines: (lines, path) => `printf '%s\\n' ${lines.join(" ")} > ${path}`,
    separator: " &&\n",
  },
  powershell: {
    // PowerShell also ends a string at a typographic quote.
    quote: text => /^(--)?[a-z][a-z-]*$/.test(text) ? text : `'${text.replace(/['\u2018-\u201b]/g, "$&$&")}'`,
    prependHome: quoted => `(Join-Path $HOME ${quoted})`,
    writeLines: (lines, path) => `Set-Content -ErrorAction Stop -LiteralPath ${path} -Value ${lines.join(",")}`,
    separator: "; ",
  },
};

/** The names depend on the points: a browser renames a repeated download, and the command would read the old file. */
function createPointFiles(pointLists) {
  let hash = 0x811c9dc5;  // FNV-1a
  for (const character of JSON.stringify(pointLists)) hash = Math.imul(hash ^ character.charCodeAt(0), 0x01000193);
  const digest = (hash >>> 0).toString(16).padStart(8, "0");
  return ["fixed", "moving"].map((role, side) => (
    {name: `start-${digest}-${role}.csv`, lines: ["x,y", ...pointLists[side].map(point => point.join(","))]}
  ));
}

/** Returns "." for a page that is not opened from disk. */
function getReportDirectory() {
  if (location.protocol !== "file:") return ".";
  try {
    const path = decodeURIComponent(location.pathname).replace(/\/[^/]*$/, "").replace(/^\/(?=[a-z]:)/i, "");
    return (location.host ? `//${location.host}` : "") + path || "/";
  } catch {
    return ".";  // The path is not UTF-8.
  }
}

/** Resolves to the paths that `RegisterCommand.write_paths` wrote, or to null if its file is missing. */
async function loadInputPaths(fileName) {
  const link = Object.assign(document.createElement("link"), {rel: "stylesheet", href: `${fileName}?${Date.now()}`});
  await new Promise(resolve => document.head.append(Object.assign(link, {onload: resolve, onerror: resolve})));
  const value = getComputedStyle(document.documentElement).getPropertyValue("--input-paths").trim();
  return value ? JSON.parse(decodeURIComponent(value.slice(1, -1))) : null;
}

/** `options` has the values of the form #command-options. Without `inputPaths`, the command has only file names. */
function formatCommand(command, inputPaths, pointFiles, options) {
  const shell = SHELLS[options.shell], outputDirectory = options.outputDirectory || ".";
  const joinPath = (directory, path) => /^(\/|[a-z]:\/)/i.test(path) ? path : `${directory}/${path}`;
  const quotePath = path => /^~[/\\]/.test(path) ? shell.prependHome(shell.quote(path.slice(2))) : shell.quote(path);
  const quoteInput = index => quotePath(
    inputPaths ? joinPath(outputDirectory, inputPaths[index]) : `./${command.names[index]}`
  );
  const pointDirectory = options.useSavedFiles ? options.downloadDirectory || "." : outputDirectory;
  const pointPaths = pointFiles.map(file => quotePath(joinPath(pointDirectory, file.name)));
  const writes = pointFiles.map((file, side) => shell.writeLines(file.lines.map(shell.quote), pointPaths[side]));
  const words = [
    "drmime register",
    ...command.arguments.map(argument => typeof argument === "number" ? quoteInput(argument) : shell.quote(argument)),
    "--start-points", ...pointPaths, "-o", quotePath(outputDirectory), "--overwrite",
  ];
  return [...options.useSavedFiles ? [] : writes, words.join(" ")].join(shell.separator);
}
