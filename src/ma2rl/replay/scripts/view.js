// What the chosen agent knows at this frame, and who acts on whom.

const MOST_BARS = 5;
const FRAME_FIELDS = [
  ..."places kind agent_in_row exists visible unseen".split(" "),
  ..."health levels headings sight target_rows".split(" "),
];
const STEP_FIELDS = [
  ..."actions action_texts probabilities attention".split(" "),
  ..."guesses partners doubts existence told".split(" "),
];

/** An agent that is out has an empty table, so the world is drawn from a living agent's. */
function currentView() {
  const alive = episode.alive[state.frame][state.agent];
  const frame = range(state.frame + 1).findLast((at) => firstAlive(at) !== undefined);
  const viewer = alive ? state.agent : firstAlive(frame);
  const view = { alive, frame, viewer };
  const names = alive && frame < steps ? [...FRAME_FIELDS, ...STEP_FIELDS] : FRAME_FIELDS;
  for (const name of names) view[name] = episode[name]?.[frame][viewer];
  view.entities = rows.filter((row) => view.exists[row]);
  view.hidden = view.entities.filter((row) => !view.visible[row]);
  return view;
}

const agentInRow = (view, row) =>
  view.agent_in_row[row] === NOBODY ? undefined : view.agent_in_row[row];

function targetInRow(view, row) {
  const target = view.target_rows.indexOf(row);
  return target < 0 ? undefined : target;
}

const targetName = (kind, target) => `${episode.kinds[kind].name} ${target}`;

function nameOf(view, row) {
  const [agent, target] = [agentInRow(view, row), targetInRow(view, row)];
  if (agent !== undefined) return `agent ${agent}`;
  if (!view.exists[row]) return target === undefined ? `row ${row}` : `target ${target}`;
  return targetName(view.kind[row], target ?? `(row ${row})`);
}

/** Where a living agent stands. With offsets alone, that is known only if the view lists it. */
function standOf(view, agent) {
  if (!episode.alive[view.frame][agent]) return undefined;
  return episode.egocentric
    ? view.places[view.agent_in_row.indexOf(agent)]
    : episode.places[view.frame][agent]?.[0];
}

const involvesChosen = ({ agent }) => agent === state.agent;

/** Every agent's action on a target at this step. */
function teamActions(view) {
  if (view.frame === steps) return [];
  return agents.flatMap((agent) => {
    const target = episode.actions[view.frame][agent] - episode.own_actions.length;
    const row = episode.target_rows[view.frame][agent][target];
    const [from, table] = [standOf(view, agent), episode.places[view.frame][agent]];
    if (!from || !episode.exists[view.frame][agent][row]) return [];
    return [{ agent, from, to: plus(from, minus(table[row], table[0])) }];
  });
}

/** Every attack of a target on an agent at this step, if the task tells. */
function enemyActions(view) {
  return (episode.enemy_targets?.[view.frame] ?? []).flatMap((agent, target) => {
    const [row, to] = [view.target_rows[target], standOf(view, agent)];
    return to && row > 0 && view.exists[row] ? [{ agent, row, from: view.places[row], to }] : [];
  });
}

/** Whose messages an agent hears at this step. */
const sendersTo = (view, agent) =>
  (episode.senders?.[view.frame]?.[agent] ?? []).filter((sender) => sender !== NOBODY);

/** The few that the panel lists, the largest share first. */
const mainFoci = (view) =>
  (view.attention ? fociOf(view).filter(({ share }) => share > 0) : [])
    .sort((a, b) => b.share - a.share)
    .slice(0, MOST_BARS);

const doubtText = (view, row) => (view.doubts ? ` ±${view.doubts[row].toPrecision(2)}` : "");

/** Where the agent's attention goes. Unseen rows that hold the same guess count as one. */
function fociOf(view) {
  const foci = new Map();
  for (const row of rows.filter((row) => view.visible[row] || view.unseen[row])) {
    const seen = view.visible[row];
    const place = seen ? view.places[row] : view.guesses?.[row];
    const key = seen ? row : String(place);
    if (!foci.has(key)) foci.set(key, { row, seen, place, count: 0, share: 0, exists: false });
    const focus = foci.get(key);
    focus.count += 1;
    focus.share += view.attention?.[row] ?? 0;
    focus.exists ||= view.exists[row];
  }
  return [...foci.values()];
}
