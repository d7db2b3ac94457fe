// The `Recording` (see recording.py for its fields), and what the reader has chosen of it.
// Arrays are indexed [frame][agent][row]. Only the followed agents have rows.

const NOBODY = -1;

const range = (count) => [...Array(count).keys()];
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
const percent = (share) => `${Math.round(100 * share)}%`;
const distance = (a, b) => Math.hypot(a[0] - b[0], a[1] - b[1]);
const plus = (a, b, times = 1) => [a[0] + times * b[0], a[1] + times * b[1]];
const minus = (a, b) => plus(a, b, -1);

const base64 = document.getElementById("episode").textContent;
const packed = Uint8Array.from(atob(base64), (char) => char.charCodeAt(0));
const unpacked = new Blob([packed]).stream().pipeThrough(new DecompressionStream("deflate"));
const episode = await new Response(unpacked).json();

const steps = episode.actions.length;
const agents = episode.followed;
const rows = range(episode.exists[0][agents[0]].length);
const hasTargets = episode.target_rows[0][agents[0]].length > 0;
const firstAlive = (frame) => agents.find((agent) => episode.alive[frame][agent]);

const state = { frame: 0, agent: episode.agent, timer: null };
