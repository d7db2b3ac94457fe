// Keys and buttons, and the first drawing.

function zoom(factor) {
  zoomBy(factor);
  draw();
}

const COMMANDS = {
  play: togglePlay,
  back: () => seek(state.frame - 1),
  forward: () => seek(state.frame + 1),
  "zoom-in": () => zoom(2),
  "zoom-out": () => zoom(1 / 2),
  "zoom-fit": () => zoom(1 / MAX_ZOOM),
};

const KEYS = {
  " ": COMMANDS.play,
  ArrowLeft: COMMANDS.back,
  ArrowRight: COMMANDS.forward,
  Home: () => seek(0),
  End: () => seek(steps),
  ArrowUp: () => chooseNext(-1),
  ArrowDown: () => chooseNext(1),
  "+": COMMANDS["zoom-in"],
  "=": COMMANDS["zoom-in"],
  "-": COMMANDS["zoom-out"],
  0: COMMANDS["zoom-fit"],
};

document.onkeydown = (event) => {
  if (!(event.key in KEYS) || event.altKey || event.ctrlKey || event.metaKey) return;
  if (event.key === " " && event.target.matches("button, [type=checkbox]")) return;
  event.preventDefault();
  KEYS[event.key]();
};
for (const [id, command] of Object.entries(COMMANDS)) byId(id).onclick = command;
for (const agent of agents) {
  byId("agents").appendChild(html("button", {}, agent)).onclick = () => choose(agent);
}
byId("scrubber").max = steps;
byId("scrubber").oninput = (event) => seek(event.target.valueAsNumber);
byId("follow").onchange = ({ target }) => (camera.keepsTo = target.checked ? "agent" : null);
byId("layers").onchange = draw;
window.onhashchange = readAddress;

const facts = [
  `played by ${episode.player}${episode.sampled ? ", sampling" : ""}`,
  `seed ${episode.seed}`,
  `return ${episode.returns[steps]}`,
];
byId("summary").append(...facts.flatMap((fact) => [" · ", html("span", {}, fact)]).slice(1));
if (episode.ending) byId("summary").append(" · ", html("strong", {}, episode.ending));
byId("outcome").textContent = episode.ending ?? "";
byId("action-hint").hidden = !episode.probabilities;
byId("skill-panel").hidden = !episode.skills;
byId("attention-panel").hidden = !episode.attention;
byId("show-guesses").parentNode.hidden = !occurs.guesses;
byId("show-attention").parentNode.hidden = !episode.attention;
byId("show-messages").parentNode.hidden = !episode.senders;
byId("show-actions").parentNode.hidden = !hasTargets;
listDeaths();
listEvents();
drawLegend();
readAddress();
