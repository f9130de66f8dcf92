"""The state machine of a session at its verifier.

A session begins WAITING. The router's assignment lets a drafter propose, and the ladder of
section 6.5.2 may take the session from that drafter again. These are the main transitions:

                  ASSIGN                 SELF_DECODE
    WAITING  <------------>  DRAFTING  --------------->  SELF_DECODING
       ^          SWITCH                                       |
       +----------------------- END_PERIOD --------------------+

FINISH and FAIL end it from any of the three, and nothing follows an end. A phase is not logged: a
session that is read back from its log is WAITING, unless it had ended.
"""

from enum import Enum, auto

from sdcpd.errors import InvariantBroken
from sdcpd.protocol.messages import Phase


class PhaseTrigger(Enum):
    # The router names a drafter (section 6.1).
    ASSIGN = auto()
    # The ladder's two actions that dismiss the drafter (section 6.5.2).
    SWITCH = auto()
    SELF_DECODE = auto()
    # The ladder's self-decoding has reached `self_max`, or the load has risen (section 6.5.2).
    END_PERIOD = auto()
    # The router asks for rounds without a drafter, which is our extension.
    ROUTER_DECODES = auto()
    # The output is complete: a stop token or `max_new` (section 6.5.2), or a stop string.
    FINISH = auto()
    # The output is cut short: an error, the end of the ladder, or a client that has left.
    FAIL = auto()


NEXT_PHASE = {
    (Phase.WAITING, PhaseTrigger.ASSIGN): Phase.DRAFTING,
    (Phase.WAITING, PhaseTrigger.ROUTER_DECODES): Phase.WAITING,
    (Phase.WAITING, PhaseTrigger.FINISH): Phase.FINISHED,
    (Phase.WAITING, PhaseTrigger.FAIL): Phase.FAILED,
    (Phase.DRAFTING, PhaseTrigger.ASSIGN): Phase.DRAFTING,
    (Phase.DRAFTING, PhaseTrigger.SWITCH): Phase.WAITING,
    (Phase.DRAFTING, PhaseTrigger.SELF_DECODE): Phase.SELF_DECODING,
    (Phase.DRAFTING, PhaseTrigger.ROUTER_DECODES): Phase.WAITING,
    (Phase.DRAFTING, PhaseTrigger.FINISH): Phase.FINISHED,
    (Phase.DRAFTING, PhaseTrigger.FAIL): Phase.FAILED,
    (Phase.SELF_DECODING, PhaseTrigger.ASSIGN): Phase.DRAFTING,
    (Phase.SELF_DECODING, PhaseTrigger.END_PERIOD): Phase.WAITING,
    (Phase.SELF_DECODING, PhaseTrigger.ROUTER_DECODES): Phase.WAITING,
    (Phase.SELF_DECODING, PhaseTrigger.FINISH): Phase.FINISHED,
    (Phase.SELF_DECODING, PhaseTrigger.FAIL): Phase.FAILED,
}


def next_phase(phase: Phase, trigger: PhaseTrigger) -> Phase:
    """Looks up the next phase. Requests were checked before, so an unlisted pair is our bug."""
    if (phase, trigger) not in NEXT_PHASE:
        raise InvariantBroken(f"{trigger.name} cannot happen to a session that is {phase.name}")
    return NEXT_PHASE[phase, trigger]
