"""Small SUMO scenarios, built with netconvert."""

import subprocess
from importlib.util import find_spec
from pathlib import Path

import pytest

from ma2rl.signals.generator import netconvert

ARMS = {"n": (0, 300), "e": (300, 0), "s": (0, -300), "w": (-300, 0)}
ACROSS = {"n": "s", "e": "w", "s": "n", "w": "e"}
# Links are numbered clockwise from the north: right, straight and left for each arm.
GREENS = ("GGgrrrGGgrrr", "rrGrrrrrGrrr", "rrrGGgrrrGGg")
YELLOW, ALL_RED, LEAST = 4, 2, 8
PROGRAM = f"""<tlLogic id="c" type="static" programID="own">
  <phase state="{GREENS[0]}" duration="30" minDur="{LEAST}" maxDur="50"/>
  <phase state="yygrrryygrrr" duration="{YELLOW}"/>
  <phase state="rrgrrrrrgrrr" duration="{ALL_RED}"/>
  <phase state="{GREENS[1]}" duration="10" minDur="{LEAST}" maxDur="50"/>
  <phase state="rryrrrrryrrr" duration="{YELLOW}"/>
  <phase state="rrrrrrrrrrrr" duration="{ALL_RED}"/>
  <phase state="{GREENS[2]}" duration="30" minDur="{LEAST}" maxDur="50"/>
  <phase state="rrryyyrrryyy" duration="{YELLOW}"/>
  <phase state="rrrrrrrrrrrr" duration="{ALL_RED}"/>
</tlLogic>"""


def needs_sumo():
    if not (find_spec("libsumo") and find_spec("sumo")):
        pytest.skip("the sumo extra is not installed")


def convert(folder, nodes, edges, *options, out="net.xml"):
    needs_sumo()
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "nodes.xml").write_text(f"<nodes>{nodes}</nodes>")
    (folder / "edges.xml").write_text(f"<edges>{edges}</edges>")
    words = "-n", "nodes.xml", "-e", "edges.xml", "-o", out, "--no-turnarounds", *options
    subprocess.run([netconvert(), *words], cwd=folder, check=True, capture_output=True)


def road(one, other):
    return "".join(
        f'<edge id="{start}{end}" from="{start}" to="{end}" speed="13.9"/>'
        for start, end in ((one, other), (other, one))
    )


def network(folder, *options, kind="traffic_light", out="net.xml"):
    ends = "".join(f'<node id="{arm}" x="{x}" y="{y}"/>' for arm, (x, y) in ARMS.items())
    middle = f'<node id="c" x="0" y="0" type="{kind}"/>'
    convert(folder, ends + middle, "".join(road(arm, "c") for arm in ARMS), *options, out=out)


def flows(arms="nesw", period=12, end=600):
    return "".join(
        f'<flow id="{arm}" from="{arm}c" to="c{ACROSS[arm]}" begin="0" end="{end}" '
        f'period="{period}"/>'
        for arm in arms
    )


def configure(folder, **options):
    entries = (f'<{name.replace("_", "-")} value="{x}"/>' for name, x in options.items() if x)
    path = Path(folder, "city.sumocfg")
    path.write_text(f"<configuration>{''.join(entries)}</configuration>")
    return path


def scenario(folder, routes=None, *, additional=PROGRAM, end=600, **options):
    """One crossroads, whose program is in an additional file."""
    network(folder)
    (folder / "routes.xml").write_text(f"<routes>{flows() if routes is None else routes}</routes>")
    (folder / "more.xml").write_text(f"<additional>{additional}</additional>")
    files = {"net_file": "net.xml", "route_files": "routes.xml", "additional_files": "more.xml"}
    return configure(folder, **files | {"end": end} | options)


def play(city, choose, seed=0):
    """The scores of one episode, and the seconds that it charged to its signals."""
    table, scores, lost = city.reset(seed), None, 0.0
    while scores is None:
        table, each, scores = city.step(choose(table))
        lost += each.sum()
    return scores, lost
