// The picture of the world.

const WIDEST_GAZE = 40;
const HEALTH_HEIGHT = 1.3;
// On a grid a whole path soon covers every cell.
const GRID_TRAIL_FRAMES = 50;
// With more guesses than this, only those in the panel get a label.
const MOST_LABELS = 8;

const isShown = (layer) => byId(`show-${layer}`).checked;
const edgeStatus = (place) => (isBeyond(place) ? "beyond" : "");

function drawSight(view) {
  const [[cx, cy], r] = [zoomed(toMap(view.places[0])), lengthOf(view.sight)];
  if (episode.floor) return square("sight", [cx, cy], r);
  return svg("circle", { class: "sight", cx, cy, r });
}

function drawTrail() {
  const path = range(state.frame + 1)
    .filter((frame) => episode.alive[frame][state.agent])
    .slice(episode.floor ? -GRID_TRAIL_FRAMES : 0)
    .map((frame) => zoomed(toMap(episode.places[frame][state.agent][0])));
  return svg("polyline", { class: "trail", points: path.join(" ") });
}

function drawFloor(view) {
  const { width, height, tiles } = episode.floor;
  const at = (x, y) => zoomed(toMap([x, y]));
  const rule = (from, to) => line("rule", from, to);
  return [
    ...tiles[view.frame].map(([x, y, kind]) => tileMark(kind, at(x, y), lengthOf(0.5))),
    ...range(width + 1).map((x) => rule(at(x - 0.5, 0.5), at(x - 0.5, 0.5 - height))),
    ...range(height + 1).map((y) => rule(at(-0.5, 0.5 - y), at(width - 0.5, 0.5 - y))),
  ];
}

function drawSurroundings(view) {
  const marks = episode.surroundings[view.frame].filter((place) => !isBeyond(place));
  return [...episode.listed_kinds].reverse().map((kind) => {
    const points = marks.filter((each) => each[2] === kind).map(pointOf);
    return surroundingMarks(kind, points, markSize());
  });
}

function drawGazes(view) {
  return fociOf(view)
    .filter(({ row, place, share }) => row > 0 && place && share > 0)
    .filter(({ seen }) => seen || isShown("guesses"))
    .map(({ row, place, share }) =>
      line("gaze", pointOf(view.places[0]), pointOf(place), {
        "stroke-width": WIDEST_GAZE * share,
        "data-row": row,
      }),
    );
}

function drawMessages(view) {
  return agents.flatMap((agent) =>
    sendersTo(view, agent).flatMap((sender) => {
      const [from, to] = [standOf(view, sender), standOf(view, agent)];
      if (!from || !to) return [];
      const side = agent === state.agent ? "heard" : "heard elsewhere";
      return [arrowMark(side, pointOf(from), pointOf(to), markSize())];
    }),
  );
}

function drawGuesses(view) {
  const misses = view.hidden.map((row) =>
    line("miss", pointOf(view.guesses[row]), pointOf(view.places[view.partners[row]])),
  );
  const crosses = fociOf(view)
    .filter(({ seen }) => !seen)
    .map(({ row, place, exists }) =>
      svg(
        "g",
        {
          class: view.told?.[row] ? "belief told" : "belief",
          opacity: view.existence?.[row] ?? 1,
          "data-row": row,
        },
        ...(view.doubts ? [doubtRing(pointOf(place), lengthOf(view.doubts[row]))] : []),
        guessMark(exists ? edgeStatus(place) : "unmatched", pointOf(place), markSize()),
      ),
    );
  return [...misses, ...crosses];
}

/** Guesses get their row and doubt. An entity gets its row if the panel calls it by that. */
function drawLabels(view) {
  const named = mainFoci(view).map(({ row }) => row);
  const guesses = fociOf(view).filter(({ seen, place }) => !seen && place && isShown("guesses"));
  const shown = guesses.filter(({ row }) => guesses.length <= MOST_LABELS || named.includes(row));
  const label = (place, text, row) => {
    const [x, y] = plus(pointOf(place), [0, markSize() + 14]);
    return rowLabel([clamp(x, 70, SIDE - 70), Math.min(y, SIDE - 14)], text, row);
  };
  return [
    ...shown.map(({ row, place, count }) =>
      label(place, (count > 1 ? `${count} rows` : `row ${row}`) + doubtText(view, row), row),
    ),
    ...named
      .filter((row) => view.visible[row] && isShown("attention"))
      .filter((row) => (agentInRow(view, row) ?? targetInRow(view, row)) === undefined)
      .map((row) => label(view.places[row], `row ${row}`, row)),
  ];
}

function drawLoads(view) {
  return agents
    .filter((agent) => episode.carrying[view.frame][agent])
    .map((agent) => loadMark(pointOf(standOf(view, agent)), markSize()));
}

function drawActions(view) {
  const arrows = (side, actions) =>
    actions.map(({ from, to }) => arrowMark(side, pointOf(from), pointOf(to), markSize()));
  const team = teamActions(view);
  const mates = team.filter((action) => !involvesChosen(action));
  const others = [...arrows("enemy", enemyActions(view)), ...arrows("team", mates)];
  return [...(isShown("actions") ? others : []), ...arrows("own", team.filter(involvesChosen))];
}

function drawTarget(view) {
  return teamActions(view)
    .filter(involvesChosen)
    .map(({ to }) => targetRing(pointOf(to), markSize()));
}

/** Where hidden rows are zeros, a hidden teammate is only in its own table. */
function drawUnlistedAgents(view) {
  if (episode.surroundings) return [];
  const listed = view.entities.map((row) => agentInRow(view, row));
  return agents
    .filter((agent) => !listed.includes(agent) && standOf(view, agent))
    .map((agent) => {
      const [kind, point] = [episode.kind[view.frame][agent][0], pointOf(standOf(view, agent))];
      return entityMark(kind, "hidden", point, markSize(), agent, { "data-agent": agent });
    });
}

function statusOf(view, row) {
  if (!view.alive) return "seen";
  if (row === 0) return "chosen";
  return view.visible[row] ? "seen" : "hidden";
}

function drawEntities(view) {
  // Agents go on top, so that nothing covers their numbers or takes their clicks.
  const height = (row) => (row === 0) + (agentInRow(view, row) !== undefined);
  return [...view.entities]
    .sort((a, b) => height(a) - height(b))
    .map((row) => {
      const [agent, target] = [agentInRow(view, row), targetInRow(view, row)];
      const entity = entityMark(
        view.kind[row],
        `${statusOf(view, row)} ${edgeStatus(view.places[row])}`,
        pointOf(view.places[row]),
        markSize(),
        agent ?? target,
        { "data-row": row, "data-agent": agents.includes(agent) ? agent : undefined },
      );
      const health = view.health ? `, health ${percent(view.health[row])}` : "";
      if (view.headings?.[row].some(Boolean)) entity.append(headingMark(view.headings[row]));
      entity.append(svg("title", {}, nameOf(view, row) + health));
      return entity;
    });
}

function drawHealth(view) {
  return view.entities.map((row) => {
    const above = plus(pointOf(view.places[row]), [0, -HEALTH_HEIGHT], markSize());
    return healthMark(view.health[row], above, markSize());
  });
}

function drawLevels(view) {
  return view.entities.map((row) => {
    const corner = plus(pointOf(view.places[row]), [0.85, 0.85], markSize());
    return levelMark(view.levels[row], corner, markSize());
  });
}

function drawScale() {
  const length = Number((episode.span / camera.zoom / 6).toPrecision(1));
  const width = lengthOf(length);
  return [
    svg("path", { class: "scale", d: `M24 ${SIDE - 32}v8h${width}v-8` }),
    svg("text", { class: "scale-label", x: 24 + width / 2, y: SIDE - 48 }, length),
  ];
}

function drawWorld(view) {
  if (camera.keepsTo === "fighting") frameSquare(episode.focus[view.frame]);
  if (camera.keepsTo === "agent" && view.alive) centreOn(pinned(view.places[0]));
  byId("follow").checked = camera.keepsTo === "agent";
  byId("outcome").hidden = !episode.ending || state.frame < steps;
  byId("world").classList.toggle("limited", Boolean(view.alive && episode.sight));
  byId("world").classList.toggle("zoomed", camera.zoom > 1);
  // From the bottom up: what is imagined lies beneath what is there, and nothing covers health.
  byId("world").replaceChildren(
    ...(view.alive && episode.sight ? [drawSight(view)] : []),
    ...(episode.floor ? drawFloor(view) : []),
    ...(episode.surroundings ? drawSurroundings(view) : []),
    ...(view.alive ? [drawTrail()] : []),
    ...(view.attention && isShown("attention") ? drawGazes(view) : []),
    ...(episode.senders && isShown("messages") ? drawMessages(view) : []),
    ...(view.guesses && isShown("guesses") ? drawGuesses(view) : []),
    ...drawActions(view),
    ...drawEvents(view),
    ...(episode.carrying ? drawLoads(view) : []),
    ...drawUnlistedAgents(view),
    ...drawEntities(view),
    ...drawTarget(view),
    ...drawLabels(view),
    ...(view.health ? drawHealth(view) : []),
    ...(view.levels ? drawLevels(view) : []),
    ...(episode.floor ? [] : drawScale()),
  );
  byId("notice").hidden = Boolean(view.alive);
  byId("notice").textContent =
    view.frame < state.frame
      ? `No agent is left. This is the world at step ${view.frame}.`
      : `Agent ${state.agent} is out. This is the world around agent ${view.viewer}.`;
}
