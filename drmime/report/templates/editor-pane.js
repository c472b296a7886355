const ZOOM_FACTOR = 1.6, MAX_SCREEN_PIXELS_PER_PREVIEW_PIXEL = 64, MIN_DRAG_DISTANCE = 4;

function createSvgElement(name, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", name);
  for (const [key, value] of Object.entries(attributes)) element.setAttribute(key, value);
  element.append(...children);
  return element;
}

/** One image with its points, which are [x, y] in full-size stored pixels with (0, 0) at the first pixel's centre. */
class Pane {
  constructor(element, preview, {onAdd, onMove, onDelete}) {
    Object.assign(this, {element, preview, viewport: element.querySelector(".viewport"), points: [], pairCount: 0});
    const actions = {
      zoomIn: () => this.zoom(ZOOM_FACTOR),
      zoomOut: () => this.zoom(1 / ZOOM_FACTOR),
      rotate: () => this.transformView(new DOMMatrix().rotate(45)),
      mirror: () => this.transformView(new DOMMatrix().flipX()),
      reset: () => this.transformView(this.view.inverse()),
    };
    for (const button of element.querySelectorAll("button")) button.onclick = actions[button.name];
    /** The user's pan, zoom, rotation and mirror, in screen pixels from the viewport's centre. */
    this.view = new DOMMatrix();
    this.viewport.addEventListener("wheel", event => {
      if (!event.ctrlKey && !event.metaKey) return;  // A trackpad's pinch also sets ctrlKey.
      event.preventDefault();
      this.zoom(ZOOM_FACTOR ** Math.max(-1, Math.min(1, -event.deltaY / 100)), this.getOffset(event));
    }, {passive: false});

    let drag = null, markerIndex;
    this.viewport.onpointerdown = event => {
      if (event.button || !event.isPrimary) return;
      markerIndex = event.target.closest("[data-index]")?.dataset.index;
      drag = {previous: this.getOffset(event), hasMoved: false};
      this.viewport.setPointerCapture(event.pointerId);
    };
    this.viewport.onpointermove = event => {
      if (!drag || !event.isPrimary) return;
      const offset = this.getOffset(event), [x, y] = [offset.x - drag.previous.x, offset.y - drag.previous.y];
      if (!drag.hasMoved && Math.hypot(x, y) < MIN_DRAG_DISTANCE) return;
      if (markerIndex === undefined) this.transformView(new DOMMatrix().translate(x, y));
      else if (this.getPoint(event)) onMove(Number(markerIndex), this.getPoint(event), !drag.hasMoved);
      drag = {previous: offset, hasMoved: true};
    };
    this.viewport.onpointerup = event => {
      if (drag && !drag.hasMoved && markerIndex === undefined && this.getPoint(event)) onAdd(this.getPoint(event));
      drag = null;
    };
    this.viewport.onpointercancel = () => drag = null;
    // A double click on an empty area adds a point with its first click, and must not delete it with the second.
    let startedOnMarker = false;
    this.viewport.onmousedown = event => {
      if (event.detail === 1) startedOnMarker = markerIndex !== undefined;
    };
    this.viewport.ondblclick = () => startedOnMarker && markerIndex !== undefined && onDelete(Number(markerIndex));
    new ResizeObserver(() => this.draw()).observe(element);
  }

  /** From full-size pixels to screen pixels from the viewport's centre. */
  getMatrix() {
    const {width, height} = this.viewport.getBoundingClientRect(), {size: [columns, rows], pixelAspect} = this.preview;
    const scale = Math.min(width / columns, height / (rows * pixelAspect));
    return this.view.scale(scale, scale * pixelAspect).translate(0.5 - columns / 2, 0.5 - rows / 2);
  }

  getOffset(event) {
    const {left, top, width, height} = this.viewport.getBoundingClientRect();
    return new DOMPoint(event.clientX - left - width / 2, event.clientY - top - height / 2);
  }

  /** Returns null outside the image. */
  getPoint(event) {
    const {x, y} = this.getMatrix().inverse().transformPoint(this.getOffset(event));
    const isInside = [x, y].every((value, axis) => value >= -0.5 && value <= this.preview.size[axis] - 0.5);
    return isInside ? [x, y].map(value => Number(value.toFixed(2))) : null;
  }

  zoom(factor, centre = new DOMPoint()) {
    const viewScale = Math.hypot(this.view.a, this.view.b), {a, b} = this.getMatrix();
    const maxFactor = Math.max(1, MAX_SCREEN_PIXELS_PER_PREVIEW_PIXEL / (Math.hypot(a, b) * this.preview.step[0]));
    factor = Math.min(Math.max(factor, 0.5 / viewScale), maxFactor);
    this.transformView(new DOMMatrix().scale(factor, factor, 1, centre.x, centre.y));
  }

  transformView(matrix) {
    this.view = matrix.multiply(this.view);
    this.draw();
  }

  draw() {
    const {width, height} = this.viewport.getBoundingClientRect(), {origin, step} = this.preview;
    const matrix = new DOMMatrix().translate(width / 2, height / 2).multiply(this.getMatrix());
    const {a, b, c, d, e, f} = matrix.translate(origin[0] - 0.5, origin[1] - 0.5).scale(...step);
    this.element.querySelector(".preview").setAttribute("transform", `matrix(${[a, b, c, d, e, f]})`);
    this.element.querySelector(".markers").replaceChildren(...this.points.map((point, index) => {
      const {x, y} = matrix.transformPoint(new DOMPoint(...point));
      return createSvgElement(
        "g", {transform: `translate(${x} ${y})`, "data-index": index, class: index < this.pairCount ? "" : "unpaired"},
        createSvgElement("circle", {r: 8, class: "target"}),
        createSvgElement("circle", {r: 1.2}),
        createSvgElement("text", {x: 9, y: -8}, index + 1),
      );
    }));
  }
}
