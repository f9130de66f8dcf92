"""The state machine of a session at the router.

              ADMIT                 OPEN
    QUEUED  --------->  OPENING  ---------->  RUNNING
                           ^                     |
                           +--- LOSE_VERIFIER ---+     (a new epoch, section 6.9)

A session ends here in one of five ways. After any end but FINISHED, the router tells the workers.
The first end counts, and whatever follows it is ignored, since a client may leave at the very
moment that its answer finishes. One that is resumed from an earlier router's log gets that log's
output while it is QUEUED, and so can finish or be stopped without a verifier.

While a session is RUNNING, its verifier has phases of its own: see verifier/phases.py.
"""

from enum import Enum, auto

from sdcpd.errors import InvariantBroken


class Stage(Enum):
    QUEUED = auto()
    # A verifier is being found, or is reading the prompt.
    OPENING = auto()
    RUNNING = auto()
    # The verifier reached a stop token or `max_new`.
    FINISHED = auto()
    # The front end had all that it wanted before that, as at a stop string.
    STOPPED = auto()
    # The client left.
    CANCELLED = auto()
    FAILED = auto()
    # The daemon is stopping. The log stays open, for a later router to go on from.
    SUSPENDED = auto()


class StageTrigger(Enum):
    ADMIT = auto()
    OPEN = auto()
    LOSE_VERIFIER = auto()
    FINISH = auto()
    STOP = auto()
    CANCEL = auto()
    FAIL = auto()
    SUSPEND = auto()


ENDS = frozenset({Stage.FINISHED, Stage.STOPPED, Stage.CANCELLED, Stage.FAILED, Stage.SUSPENDED})

NEXT_STAGE = {
    (Stage.QUEUED, StageTrigger.ADMIT): Stage.OPENING,
    (Stage.QUEUED, StageTrigger.FINISH): Stage.FINISHED,
    (Stage.QUEUED, StageTrigger.STOP): Stage.STOPPED,
    (Stage.QUEUED, StageTrigger.CANCEL): Stage.CANCELLED,
    (Stage.QUEUED, StageTrigger.FAIL): Stage.FAILED,
    (Stage.QUEUED, StageTrigger.SUSPEND): Stage.SUSPENDED,
    (Stage.OPENING, StageTrigger.OPEN): Stage.RUNNING,
    (Stage.OPENING, StageTrigger.LOSE_VERIFIER): Stage.OPENING,
    (Stage.OPENING, StageTrigger.FINISH): Stage.FINISHED,
    (Stage.OPENING, StageTrigger.STOP): Stage.STOPPED,
    (Stage.OPENING, StageTrigger.CANCEL): Stage.CANCELLED,
    (Stage.OPENING, StageTrigger.FAIL): Stage.FAILED,
    (Stage.OPENING, StageTrigger.SUSPEND): Stage.SUSPENDED,
    (Stage.RUNNING, StageTrigger.LOSE_VERIFIER): Stage.OPENING,
    (Stage.RUNNING, StageTrigger.FINISH): Stage.FINISHED,
    (Stage.RUNNING, StageTrigger.STOP): Stage.STOPPED,
    (Stage.RUNNING, StageTrigger.CANCEL): Stage.CANCELLED,
    (Stage.RUNNING, StageTrigger.FAIL): Stage.FAILED,
    (Stage.RUNNING, StageTrigger.SUSPEND): Stage.SUSPENDED,
}


def next_stage(stage: Stage, trigger: StageTrigger) -> Stage:
    if stage in ENDS:
        return stage
    if (stage, trigger) not in NEXT_STAGE:
        raise InvariantBroken(f"{trigger.name} cannot happen to a session that is {stage.name}")
    return NEXT_STAGE[stage, trigger]
