// Loads, deliveries and collisions: as ticks on the slider, as a line beneath it, and as a list.

const eventsAt = (frame) => episode.events.filter((event) => event.frame === frame);

function listEvents() {
  for (const { frame, text } of episode.events) {
    const style = `--at: ${frame / steps}; --count: 2`;
    const tick = html("i", { title: `Step ${frame}: ${text}`, style });
    const button = html("button", {}, html("span", {}, `step ${frame}`), text);
    byId("event-ticks").append(tick);
    byId("events").append(button);
    tick.onclick = button.onclick = () => seek(frame);
  }
  byId("events-panel").hidden = byId("just-happened").hidden = !episode.events.length;
}

function drawEventList() {
  byId("just-happened").textContent = eventsAt(state.frame)
    .map(({ text }) => text)
    .join(" · ");
  for (const [index, button] of [...byId("events").children].entries()) {
    button.setAttribute("aria-current", episode.events[index].frame === state.frame);
  }
}

function drawEvents(view) {
  return eventsAt(view.frame).flatMap(({ place, agents }) => [
    ...agents.map((agent) => line("deed", pointOf(standOf(view, agent) ?? place), pointOf(place))),
    eventMark(pointOf(place), markSize()),
  ]);
}
