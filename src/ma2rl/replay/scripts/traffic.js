// The page of traffic.py. Places are flat lists of x and y, in decimetres.

const LANE = 32;
const VEHICLE = 14;
const AROUND_A_SIGNAL = 600;
const FRAME_MS = 200;

const byId = (id) => document.getElementById(id);
const [map, play, scrubber, place] = ["map", "play", "scrubber", "place"].map(byId);
const packed = Uint8Array.from(atob(byId("episode").textContent), (char) => char.charCodeAt(0));
const unpacked = new Blob([packed]).stream().pipeThrough(new DecompressionStream("deflate"));
const { bounds, lanes, lights, signals, frames } = await new Response(unpacked).json();

const pen = map.getContext("2d");
const camera = { x: 0, y: 0, scale: 1 };
const colour = (name) => getComputedStyle(map).getPropertyValue(`--${name}`);
let timer = null;

function trace(path, line) {
  path.moveTo(line[0], line[1]);
  for (let at = 2; at < line.length; at += 2) path.lineTo(line[at], line[at + 1]);
  return path;
}

function discs(places, radius) {
  const path = new Path2D();
  for (let at = 0; at < places.length; at += 2) {
    path.moveTo(places[at] + radius, places[at + 1]);
    path.arc(places[at], places[at + 1], radius, 0, 2 * Math.PI);
  }
  return path;
}

const streets = lanes.reduce(trace, new Path2D());
const lamps = (some) => some.flatMap(({ lamp }) => lamp);

function draw() {
  const frame = frames[scrubber.valueAsNumber];
  const scale = camera.scale * devicePixelRatio;
  const atLeast = (size, pixels) => Math.max(size, pixels / camera.scale);
  const stroke = (path, name, width) => {
    Object.assign(pen, { strokeStyle: colour(name), lineWidth: width, lineCap: "round" });
    pen.stroke(path);
  };
  const fill = (path, name) => {
    pen.fillStyle = colour(name);
    pen.fill(path);
  };
  map.width = map.clientWidth * devicePixelRatio;
  map.height = map.clientHeight * devicePixelRatio;
  const [left, top] = [map.width / 2 - scale * camera.x, map.height / 2 + scale * camera.y];
  pen.setTransform(scale, 0, 0, -scale, left, top);

  stroke(streets, "street", atLeast(0.9 * LANE, 1.5));
  const showing = (name) => lights.filter(({ signal, link }) => frame.states[signal][link] === name);
  for (const name of ["y", "G"]) {
    const ways = showing(name).map(({ way }) => way);
    stroke(ways.reduce(trace, new Path2D()), name, atLeast(LANE / 4, 2));
  }
  fill(discs(lamps(showing("r")), atLeast(VEHICLE, 1.5)), "r");
  const failed = lamps(lights.filter((light) => light.failed));
  stroke(discs(failed, atLeast(1.5 * VEHICLE, 3)), "failed", atLeast(4, 1));
  for (const name of ["moving", "halted"]) fill(discs(frame[name], atLeast(VEHICLE, 1.8)), name);
  byId("caption").textContent = frame.caption;
}

function lookAtChosenPlace() {
  let [left, bottom, right, top] = bounds;
  if (place.selectedIndex > 0) {
    const stops = lamps(lights.filter(({ signal }) => signal === place.selectedIndex - 1));
    const [xs, ys] = [0, 1].map((axis) => stops.filter((_, at) => at % 2 === axis));
    [left, bottom] = [xs, ys].map((each) => Math.min(...each) - AROUND_A_SIGNAL);
    [right, top] = [xs, ys].map((each) => Math.max(...each) + AROUND_A_SIGNAL);
  }
  const scale = Math.min(map.clientWidth / (right - left), map.clientHeight / (top - bottom));
  Object.assign(camera, { x: (left + right) / 2, y: (bottom + top) / 2, scale });
  draw();
}

// What lies so many pixels from the middle stays where it is.
function zoom(factor, right = 0, down = 0) {
  const shift = (1 - 1 / factor) / camera.scale;
  camera.x += shift * right;
  camera.y -= shift * down;
  camera.scale *= factor;
  draw();
}

function pause() {
  clearInterval(timer);
  timer = null;
  play.textContent = "Play";
}

function advance() {
  scrubber.stepUp();
  draw();
  if (scrubber.value === scrubber.max) pause();
}

play.onclick = () => {
  if (timer !== null) return pause();
  if (scrubber.value === scrubber.max) scrubber.value = 0;
  timer = setInterval(advance, FRAME_MS);
  play.textContent = "Pause";
};
scrubber.oninput = () => {
  pause();
  draw();
};
place.onchange = lookAtChosenPlace;
byId("closer").onclick = () => zoom(1.5);
byId("further").onclick = () => zoom(1 / 1.5);
map.onwheel = (event) => {
  event.preventDefault();
  const [right, down] = [event.offsetX - map.clientWidth / 2, event.offsetY - map.clientHeight / 2];
  zoom(1.2 ** -Math.sign(event.deltaY), right, down);
};
map.onpointerdown = (event) => map.setPointerCapture(event.pointerId);
map.onpointermove = (event) => {
  if (!event.isPrimary || !map.hasPointerCapture(event.pointerId)) return;
  camera.x -= event.movementX / camera.scale;
  camera.y += event.movementY / camera.scale;
  draw();
};

scrubber.max = frames.length - 1;
place.append(...signals.map((name) => new Option(name)));
byId("failed").hidden = !lights.some((light) => light.failed);
draw(); // The caption takes its room first.
lookAtChosenPlace();
new ResizeObserver(draw).observe(map);
