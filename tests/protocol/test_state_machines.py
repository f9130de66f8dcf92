"""Every pair of state and trigger, against what the spec and the docs say of them."""

import itertools

import pytest

from sdcpd.errors import InvariantBroken
from sdcpd.protocol.messages import Phase
from sdcpd.router import stages
from sdcpd.verifier import phases


def reachable(start, table):
    found = {start}
    while more := {end for (begin, _), end in table.items() if begin in found} - found:
        found |= more
    return found


def test_at_the_verifier_nothing_follows_an_end_and_only_an_assignment_lets_a_drafter_in():
    assert reachable(Phase.WAITING, phases.NEXT_PHASE) == set(Phase)
    for phase, trigger in itertools.product(Phase, phases.PhaseTrigger):
        is_open = phase not in (Phase.FINISHED, Phase.FAILED)
        needs = {"SWITCH": "DRAFTING", "SELF_DECODE": "DRAFTING", "END_PERIOD": "SELF_DECODING"}
        if is_open and needs.get(trigger.name, phase.name) == phase.name:
            is_drafting = phases.next_phase(phase, trigger) == Phase.DRAFTING
            assert is_drafting == (trigger is phases.PhaseTrigger.ASSIGN)
        else:
            with pytest.raises(InvariantBroken):
                phases.next_phase(phase, trigger)


def test_at_the_router_the_first_end_counts_and_a_client_can_always_leave():
    assert reachable(stages.Stage.QUEUED, stages.NEXT_STAGE) == set(stages.Stage)
    for stage, trigger in itertools.product(stages.Stage, stages.StageTrigger):
        if stage in stages.ENDS:
            assert stages.next_stage(stage, trigger) is stage
        elif trigger.name in ("CANCEL", "FAIL", "SUSPEND"):
            assert stages.next_stage(stage, trigger) in stages.ENDS
        elif (stage, trigger) not in stages.NEXT_STAGE:
            with pytest.raises(InvariantBroken):
                stages.next_stage(stage, trigger)
    # Leaving the block of a suspended session cancels it, which must not end its log.
    suspended = stages.next_stage(stages.Stage.RUNNING, stages.StageTrigger.SUSPEND)
    assert stages.next_stage(suspended, stages.StageTrigger.CANCEL) is stages.Stage.SUSPENDED
