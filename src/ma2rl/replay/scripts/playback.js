// Moving through the episode. The address keeps the place, so a link or a reload returns to it.

const STEP_MS = 160;

function draw() {
  const view = currentView();
  drawWorld(view);
  drawPanels(view);
  drawDeaths();
  drawEventList();
  byId("scrubber").value = state.frame;
  byId("scrubber").style.setProperty("--at", state.frame / steps);
  byId("clock").textContent =
    `step ${state.frame} of ${steps} · return ${episode.returns[state.frame]}`;
}

function writeAddress() {
  try {
    history.replaceState(null, "", `#agent=${state.agent}&step=${state.frame}`);
  } catch {
    // A sandboxed frame has no address, and Safari refuses many changes in a short time.
  }
}

function readAddress() {
  const given = new URLSearchParams(location.hash.slice(1));
  const count = (name, most, fallback) =>
    /^\d+$/.test(given.get(name)) ? Math.min(Number(given.get(name)), most) : fallback;
  const agent = count("agent", episode.alive[0].length - 1, episode.agent);
  state.agent = agents.includes(agent) ? agent : episode.agent;
  state.frame = count("step", steps, 0);
  setPlaying(false);
  draw();
}

function setPlaying(playing) {
  clearInterval(state.timer);
  state.timer = playing ? setInterval(advance, STEP_MS) : null;
  byId("play").textContent = playing ? "Pause" : "Play";
}

function advance() {
  if (state.frame + 1 === steps) return seek(steps);
  state.frame += 1;
  writeAddress();
  draw();
}

function togglePlay() {
  if (state.timer !== null) return seek(state.frame);
  if (state.frame === steps) seek(0);
  setPlaying(true);
}

function seek(frame) {
  setPlaying(false);
  state.frame = clamp(frame, 0, steps);
  writeAddress();
  draw();
}

function chooseNext(places) {
  choose(agents.at((agents.indexOf(state.agent) + places) % agents.length));
}

function choose(agent) {
  state.agent = agent;
  camera.keepsTo ??= "agent";
  writeAddress();
  draw();
}
