"""Reading a signal's program as phases, and changing between them. These need no SUMO."""

import itertools

import pytest

from ma2rl.signals.programs import MIN_GREEN, YELLOW, Interval, Program, tour


def program(*intervals, crossings=()):
    return Program.of([Interval(*each) for each in intervals], crossings)


def change(of, old, new):
    return [each[:2] for each in of.change(old, new)]


def test_yellows_and_all_reds_are_changes_and_each_link_keeps_its_own_times():
    two = program(("Gr", 30, 12), ("yr", 5), ("rr", 2), ("rG", 20), ("ry", 3))
    assert [(each.state, each.least) for each in two.phases] == [("Gr", 12), ("rG", MIN_GREEN)]
    assert change(two, 0, 1) == [("yr", 5), ("rr", 2)]
    assert change(two, 1, 0) == [("ry", 3)]


def test_a_change_that_the_cycle_never_makes_gets_the_times_of_the_links_that_end():
    three = program(
        *(("Grr", 9), ("yrr", 4), ("rrr", 1), ("rGr", 9), ("ryr", 3), ("rrG", 9), ("rry", 5))
    )
    assert change(three, 0, 2) == [("yrr", 4), ("rrr", 1)]
    assert change(three, 2, 1) == [("rry", 5)]


def test_a_turn_that_loses_its_priority_gets_a_yellow_and_one_that_gains_it_waits():
    turning = program(("Ggr", 30), ("ygr", 3), ("rGr", 6), ("ryr", 3), ("rrG", 30), ("rry", 3))
    assert change(turning, 0, 1) == [("ygr", 3)]
    assert change(turning, 1, 0) == [("ryr", 3)]


def test_skipping_a_turns_phase_keeps_the_all_red_and_stops_both_together():
    cycle = ("Ggr", 30), ("ygr", 3), ("rGr", 6), ("ryr", 3), ("rrr", 2), ("rrG", 30), ("rry", 3)
    assert change(program(*cycle), 0, 2) == [("yyr", 3), ("rrr", 2)]


def test_a_crossings_time_to_clear_counts_even_if_it_is_a_phase_for_vehicles():
    cycle = ("grG", 30), ("Grr", 10), ("yrr", 3), ("rrr", 2), ("rGr", 30), ("ryr", 3)
    walking = program(*cycle, crossings={2})
    assert change(walking, 0, 2) == [("grr", 10), ("yrr", 3), ("rrr", 2)]


@pytest.mark.parametrize(
    "following", [[[1], [2], [0]], [[2], [3], [1], [0]], [[1, 3], [2], [0, 3], [4], [0, 2]], [[0]]]
)
def test_a_tour_takes_every_way_on_and_no_other(following):
    walk = tour(following)
    ways = {(at, to) for at, each in enumerate(following) for to in each}
    assert set(itertools.pairwise([*walk, 0])) == ways


def test_a_program_without_yellows_gets_them():
    assert change(program(("Gr", 30), ("rG", 30)), 0, 1) == [("yr", YELLOW)]


def test_pedestrians_get_their_time_to_leave_the_crossing():
    cycle = ("GrG", 30), ("Grr", 5), ("yrr", 3), ("rGr", 30), ("ryr", 3)
    walking = program(*cycle, crossings={2})
    assert [each.state for each in walking.phases] == ["GrG", "rGr"]
    assert change(walking, 0, 1) == [("Grr", 5), ("yrr", 3)]


@pytest.mark.parametrize("start", range(5))
def test_it_does_not_matter_where_the_cycle_starts(start):
    cycle = [("Gr", 30), ("yr", 5), ("rr", 2), ("rG", 20), ("ry", 3)]
    turned = program(*cycle[start:], *cycle[:start])
    assert {each.state for each in turned.phases} == {"Gr", "rG"}
    assert (turned.yellow, turned.clearance) == ((5, 3), (2, 0))
