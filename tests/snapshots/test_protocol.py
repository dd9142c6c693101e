"""The slot protocol over all interleavings of two ranks, each with its caller, sealer, sender and writer."""

from dataclasses import dataclass, replace

import pytest

from distckpt.snapshots.protocol import Retained, SealProgress, slots_needed

CALLS = 5
COPYING, PUBLISHED, SEALED, FAILED = range(4)


@dataclass(frozen=True)
class Scenario:
    save_at: int | None = None  # the call that saves
    spare: tuple[int, int] = (0, 0)  # each rank's slots beyond those that it needs
    lagging: bool = False
    fails_at: int | None = None  # the snapshot whose manifest rank 1 cannot write
    waits_for_seal: bool = True


@dataclass(frozen=True)
class Rank:
    slots: tuple  # each None, or (call, stage)
    received: tuple = (None, None)  # likewise
    retained: Retained = Retained()  # noqa: RUF009 (it is frozen)
    reports: tuple = ()  # of its last two calls
    reported: int = 0  # calls
    decided: int = 0
    last: int = 0  # the snapshot that it took last
    published: int = 0
    arrived: int = 0  # the last snapshot of which it has received the peer's shards
    transit_has_ended: bool = True
    has_written: bool = False  # its shards of the save
    save_has_ended: bool = False

    def stage_of(self, call):
        return next((stage for held, stage in filter(None, self.slots) if held == call), None)


def with_slot(slots, index, value):
    return (*slots[:index], value, *slots[index + 1 :])


def advanced(slots, call, stage):
    return tuple((call, stage) if slot and slot[0] == call else slot for slot in slots)


def free(slots, retained):
    return next((index for index, slot in enumerate(slots) if not slot or str(slot[0]) not in retained), None)


def caller(me, peer, scenario):
    waits_at = (COPYING, PUBLISHED) if scenario.waits_for_seal else (COPYING,)
    if me.reported == me.decided < CALLS and me.stage_of(me.last) not in waits_at:
        sealed, ended = me.stage_of(me.last) != FAILED, me.save_has_ended or not me.retained.owed
        has_room = ended or free(me.slots, me.retained.at_most(sealed)) is not None
        report = SealProgress(sealed, ended, me.transit_has_ended, has_room)
        yield replace(me, reported=me.reported + 1, reports=(*me.reports[-1:], report))
    elif me.decided < me.reported <= peer.reported:
        call = me.reported
        reports = [me.reports[-1], peer.reports[call - peer.reported - 1]]
        retained = me.retained.after(reports)
        me = replace(me, decided=call, retained=retained)
        if retained.allows_another(reports):
            index = free(me.slots, retained.ids)
            assert index is not None, "no slot is free"
            taking = retained.taking(str(call), for_save=call == scenario.save_at, lagging=scenario.lagging)
            me = replace(me, retained=taking, last=call, slots=with_slot(me.slots, index, (call, COPYING)))
            if taking.in_transit == str(call):
                index = free(me.received, retained.ids)
                assert index is not None, "no slot is free for the peer's shards"
                me = replace(me, received=with_slot(me.received, index, (call, COPYING)), transit_has_ended=False)
        else:
            assert min(scenario.spare) == 0, "a snapshot was skipped although there was room"
        yield me


def sealer(number, me, peer, scenario):
    if me.stage_of(me.last) == COPYING:
        yield replace(me, slots=advanced(me.slots, me.last, PUBLISHED), published=me.last)
    elif me.stage_of(me.last) == PUBLISHED and peer.published >= me.last:
        stage = FAILED if (number, me.last) == (1, scenario.fails_at) else SEALED
        yield replace(me, slots=advanced(me.slots, me.last, stage))


def sender(me, peer):
    if me.transit_has_ended:
        return
    call = int(me.retained.in_transit)
    if me.arrived < call and me.stage_of(call) == peer.stage_of(call) == SEALED:
        yield replace(me, received=advanced(me.received, call, PUBLISHED), arrived=call)
    elif me.arrived == call <= peer.arrived:
        yield replace(me, transit_has_ended=True)


def writer(me, peer, scenario):
    if scenario.save_at and me.decided >= scenario.save_at and not me.has_written:
        assert me.stage_of(scenario.save_at) is not None, "the save's slot was overwritten"
        yield replace(me, has_written=True)
    elif me.has_written and peer.has_written and not me.save_has_ended:
        yield replace(me, save_has_ended=True)


def resumable(ranks, but=None):
    """The newest snapshot after a kill of all ranks."""
    stages = {call: [rank.stage_of(call) for rank in ranks] for call in range(1, CALLS + 1) if call != but}
    return max((call for call, each in stages.items() if SEALED in each and all(each)), default=0)


def resumable_alone(rank):
    """The newest snapshot after the loss of the other rank's node."""
    arrived = [call for call, stage in filter(None, rank.received) if stage == PUBLISHED]
    return max((call for call in arrived if rank.stage_of(call) == SEALED), default=0)


def explore(scenario):
    """Returns the states in which nothing more can happen."""
    start = tuple(Rank((None,) * (slots_needed(scenario.lagging) + spare)) for spare in scenario.spare)
    seen, stack, ends = {start}, [start], []
    while stack:
        ranks, following = stack.pop(), []
        for number, (me, peer) in enumerate([ranks, ranks[::-1]]):
            moves = [*caller(me, peer, scenario), *sealer(number, me, peer, scenario), *sender(me, peer)]
            following += [with_slot(ranks, number, moved) for moved in (*moves, *writer(me, peer, scenario))]
        for after in following:
            assert resumable(after) >= resumable(ranks, but=scenario.fails_at), "a common step was lost"
            assert all(resumable_alone(new) >= resumable_alone(old) for new, old in zip(after, ranks, strict=True))
            if after not in seen:
                seen.add(after)
                stack.append(after)
        if not following:
            ends.append(ranks)
    return ends


@pytest.mark.parametrize(
    "scenario",
    [
        Scenario(),
        Scenario(save_at=2),
        Scenario(save_at=1, spare=(1, 0)),
        Scenario(save_at=1, spare=(1, 1)),
        Scenario(lagging=True),
        Scenario(fails_at=2),
        pytest.param(Scenario(lagging=True, save_at=2, spare=(1, 1)), marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_no_common_step_is_lost_and_no_rank_is_stuck(scenario):
    ends = explore(scenario)
    assert all(rank.decided == CALLS for ranks in ends for rank in ranks)
    assert all(resumable(ranks) == ranks[0].last == ranks[1].last for ranks in ends)
    skips = scenario.save_at and min(scenario.spare) == 0
    assert min(map(resumable, ends)) == (scenario.save_at + 1 if skips else CALLS)


def test_the_model_finds_the_loss_when_ranks_do_not_wait_for_their_seals():
    with pytest.raises(AssertionError, match="a common step was lost"):
        explore(Scenario(waits_for_seal=False))
