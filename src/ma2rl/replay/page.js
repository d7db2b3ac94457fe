// Draws a `Recording` (see recording.py for its fields). Arrays are indexed [frame][agent][row].

const SIDE = 1000;
const STEP_MS = 160;
const MOST_BARS = 5;
const WIDEST_GAZE = 40;
const CROSS = "M-.6-.6 .6 .6M-.6 .6 .6-.6";

const FRAME_FIELDS = "places kind exists visible unseen health sight target_rows".split(" ");
const STEP_FIELDS = "actions probabilities attention guesses partners".split(" ");

const byId = (id) => document.getElementById(id);
const range = (count) => [...Array(count).keys()];
const percent = (share) => `${Math.round(100 * share)}%`;
const distance = (a, b) => Math.hypot(a[0] - b[0], a[1] - b[1]);

const packed = Uint8Array.from(atob(byId("episode").textContent), (char) => char.charCodeAt(0));
const unpacked = new Blob([packed]).stream().pipeThrough(new DecompressionStream("deflate"));
const episode = await new Response(unpacked).json();

const steps = episode.actions.length;
const agents = range(episode.alive[0].length);
const rows = range(episode.exists[0][0].length);
const radius = SIDE * episode.radius;
const state = { frame: 0, agent: episode.agent, timer: null };

// Elements. Strings become text nodes, so a name from the user is never read as markup.

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (value !== undefined) element.setAttribute(name, value);
  }
  element.append(...children);
  return element;
}

const html = (tag, attributes = {}, ...children) =>
  fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS(byId("world").namespaceURI, tag), attributes, children);

// Marks, which the world and the legend share. They take points of the picture.

const line = (name, [x1, y1], [x2, y2], more = {}) =>
  svg("line", { class: name, x1, y1, x2, y2, ...more });

const mark = (name, point, size, attributes, ...children) =>
  svg(
    "g",
    { class: name, transform: `translate(${point}) scale(${size})`, ...attributes },
    ...children,
  );

const entityMark = (kind, status, point, size, attributes = {}) =>
  mark(
    `entity ${status}`,
    point,
    size,
    { color: kind.colour, ...attributes },
    svg("polygon", { points: kind.outline.join(" ") }),
  );

const guessMark = (point, size, name = "guess") =>
  mark(name, point, size, {}, svg("path", { d: CROSS }));

const healthBar = (share, y) => [
  line("health lost", [-1, y], [1, y]),
  line("health", [-1, y], [2 * share - 1, y]),
];

const targetMark = (from, to, size, attributes = {}) => {
  const ring = 1.6 * size;
  const length = Math.max(distance(from, to), size + ring);
  const along = (reach) => from.map((start, axis) => start + (reach / length) * (to[axis] - start));
  return svg(
    "g",
    { class: "target", ...attributes },
    line("", along(size), along(length - ring)),
    svg("circle", { cx: to[0], cy: to[1], r: ring }),
  );
};

// What the chosen agent knows at this frame.

const toPicture = ([x, y]) => [
  SIDE * (0.5 + (x - episode.centre[0]) / episode.span),
  SIDE * (0.5 - (y - episode.centre[1]) / episode.span),
];

/** An agent that is out has an empty table, so the world is drawn from a living agent's. */
function currentView() {
  const alive = episode.alive[state.frame][state.agent];
  const frame = episode.alive.findLastIndex((team, at) => at <= state.frame && team.includes(1));
  const viewer = alive ? state.agent : episode.alive[frame].indexOf(1);
  const view = { alive, frame, viewer };
  const names = alive && frame < steps ? [...FRAME_FIELDS, ...STEP_FIELDS] : FRAME_FIELDS;
  for (const name of names) view[name] = episode[name]?.[frame][viewer];
  view.entities = rows.filter((row) => view.exists[row]);
  view.hidden = view.entities.filter((row) => !view.visible[row]);
  return view;
}

/** Rows are not numbered by agent, so a teammate is known by standing where that agent stands. */
function agentInRow(view, row) {
  if (row === 0) return view.viewer;
  if (episode.egocentric) return undefined;
  return agents.find((agent) => {
    const [own] = episode.places[view.frame][agent];
    const here = distance(own, view.places[row]) < 3e-4 * episode.span;
    return here && agent !== view.viewer && episode.alive[view.frame][agent];
  });
}

function nameOf(view, row) {
  if (row === 0) return "itself";
  const agent = agentInRow(view, row);
  return agent === undefined
    ? `${episode.kinds[view.kind[row]].name} (row ${row})`
    : `agent ${agent}`;
}

/** Where the agent's attention goes. Unseen rows that hold the same guess count as one. */
function fociOf(view) {
  const foci = new Map();
  for (const row of rows.filter((row) => view.visible[row] || view.unseen[row])) {
    const seen = view.visible[row];
    const place = seen ? view.places[row] : view.guesses?.[row];
    const key = seen ? row : String(place);
    if (!foci.has(key)) foci.set(key, { row, seen, place, count: 0, share: 0 });
    foci.get(key).count += 1;
    foci.get(key).share += view.attention?.[row] ?? 0;
  }
  return [...foci.values()];
}

const targetOf = (view, action) => view.target_rows[action - episode.own_actions.length];

// The world.

/** A place's point, held at the picture's edge if it lies beyond, and the class that says so. */
function pinned(place) {
  const point = toPicture(place).map((value) => Math.min(Math.max(value, radius), SIDE - radius));
  return [point, distance(point, toPicture(place)) ? "beyond" : ""];
}

const pointOf = (place) => pinned(place)[0];

function drawEntity(view, row) {
  const status = !view.alive
    ? "seen"
    : row === 0
      ? "chosen"
      : view.visible[row]
        ? "seen"
        : "hidden";
  const agent = agentInRow(view, row);
  const attributes = { "data-row": row, "data-agent": agent };
  const [point, beyond] = pinned(view.places[row]);
  const entity = entityMark(
    episode.kinds[view.kind[row]],
    `${status} ${beyond}`,
    point,
    radius,
    attributes,
  );
  entity.append(svg("title", {}, row === 0 ? `agent ${agent}` : nameOf(view, row)));
  if (agent !== undefined) entity.append(svg("text", {}, agent));
  if (view.health) entity.append(...healthBar(view.health[row], -1.6));
  return entity;
}

function drawSurroundings(view) {
  const [cx, cy] = toPicture(view.places[0]);
  const path = range(state.frame + 1)
    .filter((frame) => episode.alive[frame][state.agent])
    .map((frame) => toPicture(episode.places[frame][state.agent][0]));
  const marks = [svg("polyline", { class: "trail", points: path.join(" ") })];
  if (episode.sight)
    marks.unshift(svg("circle", { class: "sight", cx, cy, r: (SIDE * view.sight) / episode.span }));
  return marks;
}

function drawGazes(view) {
  return fociOf(view)
    .filter(({ row, place, share }) => row > 0 && place && share > 0)
    .map(({ row, place, share }) =>
      line("gaze", pointOf(view.places[0]), pointOf(place), {
        "stroke-width": WIDEST_GAZE * share,
        "data-row": row,
      }),
    );
}

function drawMisses(view) {
  return view.hidden.map((row) =>
    line("miss", pointOf(view.guesses[row]), pointOf(view.places[view.partners[row]])),
  );
}

function drawGuesses(view) {
  return fociOf(view)
    .filter(({ seen }) => !seen)
    .map(({ place }) => {
      const [point, beyond] = pinned(place);
      return guessMark(point, Math.max(radius, 20), `guess ${beyond}`);
    });
}

function drawScale() {
  const length = Number((episode.span / 6).toPrecision(1));
  const width = (SIDE * length) / episode.span;
  return [
    svg("path", { class: "scale", d: `M24 ${SIDE - 32}v8h${width}v-8` }),
    svg("text", { class: "scale-label", x: 24 + width / 2, y: SIDE - 42 }, length),
  ];
}

function drawWorld(view) {
  const target = view.alive ? targetOf(view, view.actions) : undefined;
  // Agents are the first rows. They go on top, so that nothing covers their numbers.
  const order = [...view.entities].reverse();
  byId("world").classList.toggle("limited", Boolean(view.alive && episode.sight));
  byId("world").replaceChildren(
    ...(view.alive ? drawSurroundings(view) : []),
    ...(view.attention ? drawGazes(view) : []),
    ...(view.guesses ? drawMisses(view) : []),
    ...order.map((row) => drawEntity(view, row)),
    ...(view.guesses ? drawGuesses(view) : []),
    ...(target === undefined
      ? []
      : [
          targetMark(pointOf(view.places[0]), pointOf(view.places[target]), radius, {
            "data-row": target,
          }),
        ]),
    ...drawScale(),
  );
  byId("notice").hidden = Boolean(view.alive);
  byId("notice").textContent =
    view.frame < state.frame
      ? `No agent is left. This is the world at step ${view.frame}.`
      : `Agent ${state.agent} is out. This is the world around agent ${view.viewer}.`;
}

// The panels.

function bar({ name, share, taken }) {
  const meter =
    share === undefined
      ? []
      : [html("i", { style: `--share: ${share}` }), html("span", {}, percent(share))];
  return html(
    "div",
    { class: taken ? "bar taken" : "bar" },
    html("span", { title: name }, name),
    ...meter,
  );
}

/** The largest few, and the one taken, in their own order. */
function largest(items) {
  const ranked = [...items].sort((a, b) => (b.taken ?? 0) - (a.taken ?? 0) || b.share - a.share);
  return items.filter((item) => ranked.indexOf(item) < MOST_BARS);
}

function drawPerception(view) {
  const others = view.entities.length - 1;
  let text = `Agent ${state.agent} sees ${others - view.hidden.length} of ${others} other entities.`;
  if (view.guesses && view.hidden.length) {
    const misses = view.hidden.map((row) =>
      distance(view.guesses[row], view.places[view.partners[row]]),
    );
    const mean = misses.reduce((a, b) => a + b) / misses.length;
    text += ` On average, it misplaces a hidden one by ${mean.toPrecision(2)}.`;
  }
  byId("perception").textContent = view.alive ? text : `Agent ${state.agent} is out.`;
}

function drawAction(view) {
  const actions = view.probabilities?.keys() ?? (view.actions === undefined ? [] : [view.actions]);
  const items = [...actions]
    .map((action) => ({
      action,
      share: view.probabilities?.[action],
      taken: action === view.actions,
    }))
    .filter(({ action, share, taken }) => taken || share > 0 || action < episode.own_actions.length)
    .map((item) => ({
      ...item,
      name: episode.own_actions[item.action] ?? `on ${nameOf(view, targetOf(view, item.action))}`,
    }));
  byId("action").replaceChildren(...largest(items).map(bar));
}

function drawAttention(view) {
  const foci = view.attention ? fociOf(view).filter(({ share }) => share > 0) : [];
  const items = foci
    .sort((a, b) => b.share - a.share)
    .slice(0, MOST_BARS)
    .map(({ row, seen, place, count, share }) => {
      const unseen = `${place ? "its guess" : "blank"} (${count > 1 ? `${count} rows` : `row ${row}`})`;
      return { share, name: seen ? nameOf(view, row) : unseen };
    });
  byId("attention").replaceChildren(...items.map(bar));
}

function drawSkills() {
  const { frame, agent } = state;
  const used = [...new Set(episode.skills.flat())].sort((a, b) => a - b);
  const lanes = used.map((skill) => {
    const spells = range(steps).filter(
      (step) => episode.alive[step][agent] && episode.skills[step][agent] === skill,
    );
    const lane = svg(
      "svg",
      { viewBox: `0 0 ${steps} 1`, preserveAspectRatio: "none" },
      ...spells.map((x) => svg("rect", { x, width: 1, height: 1 })),
      svg("rect", { class: "now", x: frame + 0.5 - steps / 200, width: steps / 100, height: 1 }),
    );
    lane.onpointerdown = ({ clientX }) => {
      const { left, width } = lane.getBoundingClientRect();
      seek(Math.floor((steps * (clientX - left)) / width));
    };
    return html(
      "div",
      { class: spells.includes(frame) ? "lane taken" : "lane" },
      `skill ${skill}`,
      lane,
    );
  });
  byId("skill").replaceChildren(...lanes);
}

function draw() {
  const { frame, agent } = state;
  const view = currentView();
  drawWorld(view);
  drawPerception(view);
  drawAction(view);
  drawAttention(view);
  if (episode.skills) drawSkills();
  for (const [index, button] of [...byId("agents").children].entries()) {
    button.setAttribute("aria-pressed", index === agent);
    button.classList.toggle("out", !episode.alive[frame][index]);
  }
  byId("scrubber").value = frame;
  byId("clock").textContent =
    `step ${frame} of ${steps} · return ${episode.returns[frame].toFixed(2)}`;
}

// The legend names only what this episode shows.

function drawLegend() {
  const [left, middle, right, size] = [[6, 20], [32, 20], [58, 20], 14];
  const anyTable = (test) =>
    range(steps).some((frame) =>
      agents.some((agent) => episode.alive[frame][agent] && test(frame, agent)),
    );
  const unseen = (frame, agent) => rows.filter((row) => episode.unseen[frame][agent][row]);
  const hides = anyTable((frame, agent) =>
    unseen(frame, agent).some((row) => episode.exists[frame][agent][row]),
  );
  const gone = anyTable((frame, agent) =>
    unseen(frame, agent).some((row) => !episode.exists[frame][agent][row]),
  );
  const guesses = episode.guesses && anyTable((frame, agent) => unseen(frame, agent).length);
  const several =
    guesses &&
    anyTable(
      (frame, agent) =>
        new Set(unseen(frame, agent).map((row) => String(episode.guesses[frame][agent][row])))
          .size > 1,
    );
  const strays = anyTable((frame, agent) =>
    [
      ...episode.places[frame][agent].filter((_, row) => episode.exists[frame][agent][row]),
      ...(guesses ? unseen(frame, agent).map((row) => episode.guesses[frame][agent][row]) : []),
    ].some((place) => pinned(place)[1]),
  );
  const own = episode.kinds[episode.kind[0][0][0]];

  const entries = [
    [
      true,
      entityMark(own, "chosen", middle, size),
      "The chosen agent",
      episode.egocentric
        ? "The task gives only offsets, so the picture moves with it."
        : "Click another to choose it.",
    ],
    [
      !episode.egocentric,
      svg("polyline", { class: "trail", points: "6,28 24,14 42,24 58,12" }),
      "Its path so far",
    ],
    ...episode.listed_kinds.map((kind) => [
      true,
      entityMark(episode.kinds[kind], "seen", middle, size),
      episode.kinds[kind].name.replace(/^./, (first) => first.toUpperCase()),
    ]),
    [episode.health, mark("", middle, 20, {}, ...healthBar(0.6, 0)), "Health"],
    [
      episode.sight,
      svg(
        "g",
        {},
        svg("rect", { width: 64, height: 40, fill: "var(--ground)" }),
        svg("circle", { class: "sight", cx: 32, cy: 20, r: 16 }),
      ),
      "How far it can see",
    ],
    [
      hides,
      entityMark(own, "hidden", middle, size),
      "Hollow: hidden from it",
      "This is the true place, which the agent is not told. Solid marks are those that it sees.",
    ],
    [
      guesses,
      guessMark(middle, 18),
      "Where it puts the unseen",
      `${several ? "The policy guesses at each unseen entity." : "The policy makes one guess, which stands for every unseen entity."} ` +
        (gone ? "It cannot tell the hidden from those that are gone." : ""),
    ],
    [
      guesses && hides,
      line("miss", left, right),
      "How wrong that is",
      "From a guess to the hidden entity's true place.",
    ],
    [
      episode.attention,
      line("gaze", left, right, { "stroke-width": 10 }),
      "Its attention",
      "Wider is more.",
    ],
    [
      episode.target_rows[0][0].length,
      targetMark([-6, 20], [46, 20], 9),
      "The target of its action",
    ],
    [strays, entityMark(own, "beyond", middle, size), "Faint: beyond the edge"],
    [true, svg("path", { class: "scale", d: "M6 16v8h52v-8" }), "A length in the task's units"],
  ];
  const items = entries
    .filter(([shown]) => shown)
    .map(([, icon, title, note]) =>
      html(
        "li",
        {},
        svg("svg", { viewBox: "0 0 64 40" }, icon),
        html("div", {}, title, html("small", {}, note ?? "")),
      ),
    );
  byId("legend").replaceChildren(...items);
}

// Controls.

function setPlaying(playing) {
  clearInterval(state.timer);
  state.timer = playing ? setInterval(advance, STEP_MS) : null;
  byId("play").textContent = playing ? "Pause" : "Play";
}

function advance() {
  state.frame += 1;
  if (state.frame === steps) setPlaying(false);
  draw();
}

function togglePlay() {
  if (state.frame === steps) seek(0);
  setPlaying(state.timer === null);
}

function seek(frame) {
  setPlaying(false);
  state.frame = Math.min(Math.max(frame, 0), steps);
  draw();
}

function choose(agent) {
  state.agent = (agent + agents.length) % agents.length;
  draw();
}

const KEYS = {
  " ": togglePlay,
  ArrowLeft: () => seek(state.frame - 1),
  ArrowRight: () => seek(state.frame + 1),
  Home: () => seek(0),
  End: () => seek(steps),
  ArrowUp: () => choose(state.agent - 1),
  ArrowDown: () => choose(state.agent + 1),
};

document.onkeydown = (event) => {
  if (!(event.key in KEYS) || event.altKey || event.ctrlKey || event.metaKey) return;
  event.preventDefault();
  KEYS[event.key]();
};
byId("play").onclick = togglePlay;
byId("scrubber").max = steps;
byId("scrubber").oninput = (event) => seek(event.target.valueAsNumber);
// On the press, since playing replaces every mark before a click is over.
byId("world").onpointerdown = (event) => {
  const entity = event.target.closest("[data-agent]");
  if (entity) choose(Number(entity.dataset.agent));
};
for (const agent of agents) {
  byId("agents").appendChild(html("button", {}, agent)).onclick = () => choose(agent);
}

byId("summary").textContent = [
  `played by ${episode.player}${episode.sampled ? ", sampling" : ""}`,
  `seed ${episode.seed}`,
  `return ${episode.returns[steps].toFixed(2)}`,
  ...(episode.won === null ? [] : [episode.won ? "won" : "not won"]),
].join(" · ");
byId("action-hint").hidden = !episode.probabilities;
byId("skill-panel").hidden = !episode.skills;
byId("attention-panel").hidden = !episode.attention;
drawLegend();
draw();
