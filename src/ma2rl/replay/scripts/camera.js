// From the task's places to points of the picture. The map is the picture before any zoom.

const SIDE = 1000;
const MIDDLE = [SIDE / 2, SIDE / 2];
const MAX_ZOOM = 16;
const LARGEST_MARK = 36;
// The picture closes in on a fight by at most this, and leaves this share of room around it.
const FIGHT_ZOOM = 4;
const FIGHT_ROOM = 1.3;

/** `centre` is a point of the map. It keeps to the chosen "agent", to the "fighting", or to null. */
const camera = { zoom: 1, centre: MIDDLE, keepsTo: episode.focus ? "fighting" : "agent" };

const toMap = ([x, y]) => [
  SIDE * (0.5 + (x - episode.centre[0]) / episode.span),
  SIDE * (0.5 - (y - episode.centre[1]) / episode.span),
];

/** A place on the map, held at its edge if it lies beyond. */
function pinned(place) {
  const margin = SIDE * episode.radius;
  return toMap(place).map((value) => clamp(value, margin, SIDE - margin));
}

const isBeyond = (place) => distance(pinned(place), toMap(place)) > 0;
const zoomed = (point) => plus(MIDDLE, minus(point, camera.centre), camera.zoom);
const pointOf = (place) => zoomed(pinned(place));
const lengthOf = (length) => (camera.zoom * SIDE * length) / episode.span;

/** Marks grow more slowly than distances, so zooming in pulls a crowd apart. */
const markSize = () => Math.min(SIDE * episode.radius * camera.zoom ** 0.7, LARGEST_MARK);

function centreOn(point) {
  const reach = SIDE / 2 / camera.zoom;
  camera.centre = point.map((value) => clamp(value, reach, SIDE - reach));
}

function zoomBy(factor) {
  camera.zoom = clamp(camera.zoom * factor, 1, MAX_ZOOM);
  if (camera.zoom === 1 || camera.keepsTo === "fighting") camera.keepsTo = "agent";
  centreOn(camera.centre);
}

function frameSquare([x, y, side]) {
  camera.zoom = clamp(episode.span / (FIGHT_ROOM * side), 1, FIGHT_ZOOM);
  centreOn(toMap([x, y]));
}

/** Zoom, and carry what lay at one point of the picture to another. */
function moveCamera(from, to, factor = 1) {
  const held = plus(camera.centre, minus(from, MIDDLE), 1 / camera.zoom);
  camera.keepsTo = null;
  zoomBy(factor);
  centreOn(plus(held, minus(MIDDLE, to), 1 / camera.zoom));
}
