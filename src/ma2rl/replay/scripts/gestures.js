// Mouse and fingers on the picture: click an agent, drag to pan, pinch or Ctrl-scroll to zoom.

const CLICK_SLACK = 15;
const SCROLL_PER_DOUBLING = 100;

/** For each pointer that is down: where it is, where it came down, and on which agent. */
const pointers = new Map();

function pointUnder({ clientX, clientY }) {
  const { left, top, width } = byId("world").getBoundingClientRect();
  return [clientX - left, clientY - top].map((pixels) => (SIDE * pixels) / width);
}

/** The middle of the pointers that are down, and how far apart they are. */
function grip() {
  const [first, second = first] = [...pointers.values()].map(({ point }) => point);
  return { middle: plus(first, minus(second, first), 0.5), spread: distance(first, second) || 1 };
}

// The agent is noted on the press, since playing replaces every mark before a click is over.
byId("world").onpointerdown = (event) => {
  if (event.button !== 0) return;
  const [point, agent] = [pointUnder(event), event.target.closest("[data-agent]")?.dataset.agent];
  pointers.set(event.pointerId, { point, start: point, agent });
  byId("world").setPointerCapture(event.pointerId);
};

byId("world").onpointermove = (event) => {
  const pointer = pointers.get(event.pointerId);
  if (!pointer) return;
  const before = grip();
  pointer.point = pointUnder(event);
  if (pointers.size === 1 && distance(pointer.start, pointer.point) < CLICK_SLACK) return;
  for (const each of pointers.values()) each.agent = undefined;
  const after = grip();
  moveCamera(before.middle, after.middle, after.spread / before.spread);
  draw();
};

byId("world").onpointerup = ({ pointerId }) => {
  const agent = pointers.get(pointerId)?.agent;
  pointers.delete(pointerId);
  if (agent !== undefined) choose(Number(agent));
};

byId("world").onpointercancel = ({ pointerId }) => pointers.delete(pointerId);

// A plain scroll stays with the page. A touchpad's pinch arrives as a scroll with Ctrl.
byId("world").onwheel = (event) => {
  if (!event.ctrlKey && !event.metaKey) return;
  event.preventDefault();
  const point = pointUnder(event);
  moveCamera(point, point, 2 ** (-event.deltaY / SCROLL_PER_DOUBLING));
  draw();
};
