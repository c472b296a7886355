// Draws the slices of `data.views`. Each layer of a view is one sheet: an image in which its slices are tiled.
const CHECKER_COUNT = 8;
const QUALITY_OPACITY = 0.4;
const sliders = data.views.map((_, index) => document.getElementById(`slice${index}`));
const getFrames = index => document.querySelectorAll(`.frame[data-view="${index}"]`);
const getPosition = index => data.views[index].positions[sliders[index].value];
const findViewAlong = axis => data.views.findIndex(view => view.axes[2] === axis);

async function decodeSheet(uri) {
  const image = new Image();
  await new Promise(resolve => Object.assign(image, {onload: resolve, src: uri}));
  const context = new OffscreenCanvas(image.width, image.height).getContext("2d", {willReadFrequently: true});
  context.drawImage(image, 0, 0);
  return context;
}

function combineGreys(mode, fixed, moving, isOddSquare) {
  const matchedFixed = data.curves[0][fixed], matchedMoving = moving && data.curves[1][moving];
  if (mode === "overlay") return [matchedMoving, matchedFixed, matchedMoving];
  const showsMoving = mode === "moving" || (mode === "checkerboard" && isOddSquare);
  const grey = mode === "difference" ? Math.abs(matchedFixed - matchedMoving) : showsMoving ? moving : fixed;
  return [grey, grey, grey];
}

function drawCanvas(canvas, view, slice) {
  const {width, height, dataset: {row}} = canvas, mode = document.querySelector("[name=mode]:checked").id;
  const left = slice % data.sheetColumns * width, top = Math.floor(slice / data.sheetColumns) * height;
  const [fixed, other] = ["fixed", row].map(layer => view.contexts[layer].getImageData(left, top, width, height).data);
  const aspect = canvas.parentElement.style.getPropertyValue("--aspect"), output = new ImageData(width, height);
  const squareWidth = width * Math.max(1, 1 / aspect) / CHECKER_COUNT;
  const squareHeight = height * Math.max(1, aspect) / CHECKER_COUNT;
  for (let y = 0, offset = 0; y < height; y++) {
    for (let x = 0; x < width; x++, offset += 4) {
      const colour = row === "quality"
        ? data.colours[other[offset]].map(value => fixed[offset] + QUALITY_OPACITY * (value - fixed[offset]))
        : combineGreys(mode, fixed[offset], other[offset], (x / squareWidth ^ y / squareHeight) & 1);
      for (let band = 0; band < 4; band++) output.data[offset + band] = colour[band] ?? 255;
    }
  }
  canvas.getContext("2d").putImageData(output, 0, 0);
}

function drawView(index) {
  const view = data.views[index], label = `${"xyz"[view.axes[2]]} = ${getPosition(index)}`;
  document.getElementById(`position${index}`).value = label;
  sliders[index].ariaValueText = label;
  for (const frame of getFrames(index)) drawCanvas(frame.firstElementChild, view, sliders[index].valueAsNumber);
  data.views.forEach((other, otherIndex) => {
    const side = other.axes.indexOf(view.axes[2]);
    if (side === 2) return;
    const fraction = 0.5 + other.signs[side] * ((getPosition(index) + 0.5) / data.size[view.axes[2]] - 0.5);
    for (const frame of getFrames(otherIndex)) frame.style.setProperty(`--cursor-${"xy"[side]}`, `${100 * fraction}%`);
  });
}

function selectSlice(index, slice) {
  const previous = sliders[index].value;
  sliders[index].value = slice;
  if (sliders[index].value !== previous) drawView(index);
}

function selectPoint(view, frame, event) {
  const {left, top, width, height} = frame.getBoundingClientRect();
  [(event.clientX - left) / width, (event.clientY - top) / height].forEach((fraction, side) => {
    const axis = view.axes[side], index = findViewAlong(axis);
    const target = (0.5 + view.signs[side] * (fraction - 0.5)) * data.size[axis] - 0.5;
    const distances = data.views[index].positions.map(position => Math.abs(position - target));
    selectSlice(index, distances.indexOf(Math.min(...distances)));
  });
}

function addListeners(view, index) {
  sliders[index].addEventListener("input", () => drawView(index));
  for (const frame of getFrames(index)) {
    frame.addEventListener("click", event => {
      sliders[index].focus({preventScroll: true});
      selectPoint(view, frame, event);
    });
    // Until a view is selected, the wheel scrolls the page.
    frame.addEventListener("wheel", event => {
      if (document.activeElement !== sliders[index] || event.ctrlKey) return;
      event.preventDefault();
      selectSlice(index, sliders[index].valueAsNumber + Math.sign(event.deltaY));
    }, {passive: false});
  }
}

async function startViewer() {
  for (const view of data.views) {
    view.contexts = {};
    for (const [layer, uri] of Object.entries(view.sheets)) view.contexts[layer] = await decodeSheet(uri);
  }
  const drawViews = () => data.views.forEach((_, index) => drawView(index));
  data.views.forEach(addListeners);
  document.querySelector(".toolbar").addEventListener("change", drawViews);
  drawViews();
  document.body.dataset.ready = "true";
}

startViewer();
