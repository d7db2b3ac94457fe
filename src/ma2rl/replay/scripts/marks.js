// Marks, which the world and the legend share. They take points of the picture.

const CROSS = "M-.6-.6 .6 .6M-.6 .6 .6-.6";
const NOSE = "M1.5 0 1 .45V-.45Z";

const line = (name, [x1, y1], [x2, y2], more = {}) =>
  svg("line", { class: name, x1, y1, x2, y2, ...more });

const mark = (name, point, size, attributes, ...children) =>
  svg(
    "g",
    { class: name, transform: `translate(${point}) scale(${size})`, ...attributes },
    ...children,
  );

const numberScale = (number = 0) => 0.022 / Math.max(String(number).length, 2.2);

const entityMark = (kind, status, point, size, number, attributes = {}) =>
  mark(
    `entity ${status}`,
    point,
    size,
    { color: episode.kinds[kind].colour, ...attributes },
    svg("polygon", { points: episode.kinds[kind].outline.join(" ") }),
    // Browsers lay out text of a pixel's size badly, so it is set large and shrunk.
    svg(
      "text",
      { fill: episode.number_colours[kind], transform: `scale(${numberScale(number)})` },
      number ?? "",
    ),
  );

const short = (value) => Math.round(10 * value) / 10;

/** Many of one kind as one shape, since thousands of elements would be slow. */
function surroundingMarks(kind, points, size) {
  const { colour, outline } = episode.kinds[kind];
  const corners = outline.filter((_, index) => index % Math.ceil(outline.length / 8) === 0);
  const shape = (point) => `M${corners.map((corner) => plus(point, corner, size).map(short))}Z`;
  return svg("path", { class: "surroundings", fill: colour, d: points.map(shape).join("") });
}

function square(name, [x, y], reach, more = {}) {
  const side = 2 * reach;
  return svg("rect", { class: name, x: x - reach, y: y - reach, width: side, height: side, ...more });
}

const tileMark = (kind, point, reach) =>
  square("tile", point, reach, {
    fill: episode.floor.kinds[kind].colour,
    opacity: episode.floor.opacity,
  });

/** A part of an entity's mark. */
const headingMark = ([x, y]) =>
  svg("path", { class: "heading", d: NOSE, transform: `matrix(${[x, -y, y, x]} 0 0)` });

const levelMark = (level, point, size) =>
  mark(
    "level",
    point,
    size,
    {},
    svg("circle", { r: 0.6 }),
    svg("text", { transform: "scale(.01)" }, level),
  );

const guessMark = (status, point, size) =>
  mark(`guess ${status}`, point, size, {}, svg("path", { d: CROSS }));

const doubtRing = ([cx, cy], r) => svg("circle", { class: "doubt", cx, cy, r });

const healthMark = (share, point, size) =>
  mark(
    "health",
    point,
    size,
    {},
    line("full", [-0.9, 0], [0.9, 0]),
    line("left", [-0.9, 0], [1.8 * share - 0.9, 0]),
  );

/** From the rim of one mark to that of another, keeping right to pass an answering arrow. */
function arrowMark(side, from, to, size) {
  const ahead = minus(to, from).map((part) => (part * size) / (distance(from, to) || 1));
  const aside = [-0.35 * ahead[1], 0.35 * ahead[0]];
  const tip = plus(plus(to, ahead, -1.1), aside);
  const neck = plus(tip, ahead, -0.9);
  return svg(
    "g",
    { class: `arrow ${side}`, style: `--size: ${size}px` },
    line("", plus(from, aside), neck),
    svg("polygon", { points: [tip, plus(neck, aside), minus(neck, aside)].join(" ") }),
  );
}

const eventMark = (point, size) => mark("event", point, size, {}, svg("circle", { r: 1.9 }));

const loadMark = (point, size) => mark("load", point, size, {}, square("", [0, 0], 1.25));

const rowLabel = ([x, y], text, row) => svg("text", { class: "label", x, y, "data-row": row }, text);

const targetRing = (point, size) => mark("target", point, size, {}, svg("circle", { r: 1.6 }));
