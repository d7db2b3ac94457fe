"""Pictures and grids, from a task's observation to an ONNX model."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from helpers import TINY, command, optimised
from pettingzoo import ParallelEnv
from test_interfaces import HERE, QUICK

import ma2rl
from ma2rl.core.images import Image, is_image
from ma2rl.envs import make_env
from ma2rl.nn.convolution import Convolution


class Dot(ParallelEnv):
    """A bright square is in one quarter of a picture, and an agent is paid for naming that."""

    def __init__(self, side=12, first=False, floats=False, rows=False, alone=False, n=2):
        self.side, self.first, self.rows, self.alone = side, first, rows, alone
        self.metadata, self.possible_agents = {"name": "dot"}, [f"eye_{i}" for i in range(n)]
        self.dtype, self.bright = (np.float32, 0.002) if floats else (np.uint8, 255)
        shape = (3, side, side) if first else (side, side, 3)
        self.picture = spaces.Box(0, self.bright, shape, self.dtype)

    def observation_space(self, agent):
        return (
            self.picture
            if self.alone
            else spaces.Dict(camera=self.picture, fuel=spaces.Discrete(2))
        )

    def action_space(self, agent):
        return spaces.Discrete(4)

    def look(self, agent):
        half, size = self.side // 2, max(self.side // 8, 1)
        self.quarters[agent] = quarter = self.rng.integers(4)
        line, column = np.array(divmod(quarter, 2)) * half + self.rng.integers(half - size, size=2)
        pixels = np.zeros((self.side, self.side, 3), self.dtype)
        pixels[line : line + size, column : column + size, 1] = self.bright
        pixels = pixels.transpose(2, 0, 1) if self.first else pixels
        if self.rows:
            return {"camera": pixels, "entities": np.eye(2), "visible": [True, quarter > 1]}
        return pixels if self.alone else {"camera": pixels, "fuel": 1}

    def reset(self, seed=None, options=None):
        self.rng, self.agents, self.quarters = np.random.default_rng(seed), self.possible_agents, {}
        return {agent: self.look(agent) for agent in self.agents}, {}

    def step(self, actions):
        paid = {agent: float(action == self.quarters[agent]) for agent, action in actions.items()}
        self.agents = []
        return {}, paid, dict.fromkeys(paid, True), dict.fromkeys(paid, False), {}


class CompiledDot(ma2rl.Env):
    """The same on a grid, in JAX."""

    layout = ma2rl.Layout("dot", ("self",), tuple("abcd"), images=(ma2rl.Image("map", (6, 6, 1)),))
    size = ma2rl.Size(agents=2, rows=1)

    def reset(self, key):
        return jax.random.randint(key, (2,), 0, 36)

    def observe(self, key, state):
        grid = (jnp.arange(36) == state[:, None]).reshape(2, 6, 6, 1)
        return ma2rl.Observation.of_team(jnp.ones((2, 1, 1)), True, images={"map": grid})

    def step(self, key, state, actions):
        return state, ma2rl.Outcome(actions == state // 18 * 2 + state % 6 // 3, True, False, False)


@pytest.mark.parametrize(
    ("shape", "plane"),
    [
        ((96, 96, 3), (-3, -2)),
        ((3, 60, 80), (-2, -1)),
        ((4, 5, 26), (-3, -2)),
        ((457, 120, 3), (-3, -2)),
        ((4, 84, 84, 3), (-3, -2)),
        ((84, 84), (-2, -1)),
        ((27, 5), None),
        ((1, 1, 8), None),
        ((600,), None),
    ],
)
def test_an_images_plane_is_found_from_its_shape(shape, plane):
    assert (Image("x", shape).plane if is_image(shape) else None) == plane


@pytest.mark.parametrize("first", [False, True])
def test_a_large_picture_is_averaged_over_squares_in_numpy_and_in_jax(first):
    pixels = np.random.default_rng(0).integers(256, size=(2, 200, 151, 3), dtype=np.uint8)
    expected = np.floor(pixels[:, :, :150].reshape(2, 100, 2, 75, 2, 3).mean((2, 4)) + 0.5)
    if first:
        pixels, expected = (each.transpose(0, 3, 1, 2) for each in (pixels, expected))
    image = Image("x", pixels.shape[1:])
    for kept in (image.kept(pixels), jax.jit(image.kept)(pixels)):
        assert kept.dtype == np.uint8
        np.testing.assert_array_equal(kept, expected)
    assert Image("x", (96, 96, 3)).shrinkage == 1


@pytest.mark.parametrize(
    ("shape", "window", "strides"),
    [((4, 7, 2), (3, 3), (1, 1)), ((13, 10, 3), (3, 3), (2, 2)), ((35, 18, 2), (3, 2), (3, 2))],
)
def test_a_convolution_matches_a_loop_and_leaves_no_pixel_out(shape, window, strides):
    x = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    convolution = Convolution(shape[2], window, strides, rng=np.random.default_rng(0))
    ours, padded = convolution(x), np.pad(x, [(0, 2), (0, 2), (0, 0)])
    for line, column in np.ndindex(ours.shape[:2]):
        part = padded[line * strides[0] :, column * strides[1] :][: window[0], : window[1]]
        np.testing.assert_allclose(ours[line, column], convolution.layer(part.ravel()), atol=1e-4)
    assert (jax.grad(lambda x: convolution(x).sum())(x) != 0).all()


@pytest.mark.parametrize(("floats", "dtype"), [(False, np.uint8), (True, np.float32)])
def test_a_picture_is_kept_as_it_came_and_beside_the_columns(floats, dtype):
    env = make_env(f"test_images:Dot,floats={floats}", HERE)
    seen, given = env.start().reset(3), Dot(floats=floats).reset(3)[0]
    assert env.layout.features == ("fuel_0", "fuel_1")
    assert seen.images["camera"].dtype == dtype
    np.testing.assert_array_equal(seen.images["camera"], [x["camera"] for x in given.values()])


def test_floats_in_a_picture_of_bytes_are_a_breach():
    def make():
        env = Dot()
        env.dtype, env.bright = np.float32, 0.5
        return env

    with pytest.raises(ma2rl.InputError, match="camera is of uint8, and holds other numbers"):
        ma2rl.evaluate("scripted:random", make, 1, in_process=True)


@pytest.mark.parametrize(
    ("options", "flags", "message"),
    [
        ("side=1700,n=1", (), "8,670,000 numbers"),
        ("side=96,floats=true,n=1000", (), "GiB of memory"),
        ("side=96", ("--algo", "ma2cl"), "ma2cl has no image encoder"),
    ],
)
def test_too_large_a_picture_is_refused(options, flags, message, tmp_path, capsys):
    words = "--tasks", f"test_images:Dot,{options}", "--out", tmp_path / "run", "--in-process"
    assert command("train", *words, *flags) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


@pytest.mark.long
@pytest.mark.parametrize(
    "task",
    ["Dot,side=96,alone=true", "Dot,first=true,floats=true", "Dot,rows=true", "CompiledDot"],
)
@optimised()
def test_a_team_learns_where_the_dot_is(task):
    policy = ma2rl.train(f"test_images:{task}", steps=6144, in_process=True, **QUICK)
    larger = task if task == "CompiledDot" else f"{task},n=5"
    (score,) = ma2rl.evaluate(policy, f"test_images:{larger}", 64, in_process=True)
    assert score.return_mean > 0.9


@pytest.mark.long
@pytest.mark.parametrize(
    "options", [{"side": 200, "alone": True, "n": 1}, {"first": True}, {"rows": True}]
)
def test_act_a_team_and_onnx_agree(options, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    policy = ma2rl.train(lambda: Dot(**options), steps=96, in_process=True, progress=False, **TINY)
    session = onnxruntime.InferenceSession(policy.export(tmp_path / "dot.onnx", sample=False))
    env, (image,), actions = Dot(**options), policy.layout.images, []
    team = ma2rl.load(policy.save(tmp_path / "dot.safetensors")).team(env, sample=False)
    for seed in range(12):
        given = list((observations := env.reset(seed)[0]).values())
        pixels = np.array([each if env.alone else each["camera"] for each in given])
        rows = [[[]]] if env.alone else [x.get("entities", [[0, 1]]) for x in given]
        visible = [[True]] if env.alone else [x.get("visible", [True]) for x in given]
        acted, memory = policy.act(rows, visible, images={image.name: pixels}, sample=False)
        feed = {"entities": np.float32(rows), "visible": np.array(visible), "memory": 0 * memory}
        feed |= {f"image.{image.name}": pixels, "agent_ids": np.arange(len(rows), dtype=np.int32)}
        feed = {each.name: feed[each.name] for each in session.get_inputs() if each.name in feed}
        exported, later = session.run(["action", "next_memory"], feed)
        np.testing.assert_allclose(later, memory, atol=1e-4)
        assert acted.tolist() == exported.tolist() == list(team.act(observations).values())
        actions.append(memory.tobytes())
    assert len(set(actions)) > 4  # The picture reaches the network.
    with pytest.raises(ma2rl.InputError, match="images must be a dict"):
        policy.act(rows, visible)


@pytest.mark.long
@pytest.mark.parametrize("algo", ["updet", "mappo", "ma2cl", "pqn-vdn", "qmix"])
def test_other_algorithms_read_images_too(algo):
    task = "test_images:Dot,side=6"
    policy = ma2rl.train(task, algo=algo, steps=64, in_process=True, progress=False, **TINY)
    assert bool(policy.layout.images) != (algo == "ma2cl")
    assert ma2rl.evaluate(policy, f"{task},n=3", 2, in_process=True)[0].episodes == 2


def name_quarter(agent, observation):
    line, column = np.argwhere(observation["camera"][..., 1])[0] // 6
    return 2 * line + column


@pytest.mark.long
@optimised()
def test_a_functions_play_is_recorded_with_its_pictures_and_imitated(tmp_path):
    data = ma2rl.record(name_quarter, "test_images:Dot", 300, out=tmp_path, in_process=True)
    policy = ma2rl.train(data=[data], steps=6144, **QUICK)
    assert ma2rl.evaluate(policy, "test_images:Dot", 64, in_process=True)[0].return_mean > 0.9
