"""Telling the user of a fault: what happened, what was done, and what they can change."""

import logging

from mlx_runner.protocol import Fault, Looked, Prefilled
from mlx_runner.results import Incident, IncidentAction

# Where a program has not set up logging, Python prints each warning as one line on stderr.
log = logging.getLogger("mlx_runner")
# Stacks are long, so they reach only the programs that have.
stack_log = logging.getLogger("mlx_runner.stack")
stack_log.addHandler(logging.NullHandler())

DONE = {
    "restarted": "Restarted it, and no token is lost.",
    "fell_back": "Fell back to the CPU, which is slower, and no token is lost.",
    "aborted": "Gave up, as every attempt failed.",
}
ADVICE = {
    "stall": "If the machine is only busy, raise stall_timeout.",
    "crash": "If it recurs, run `mlx-runner doctor`.",
    "numeric": "The checkpoint may be damaged, or may overflow in float16.",
    "memory": "Close other programs, or use a smaller model or context.",
}


def stall(device: str, seconds: float) -> Fault:
    what = f"The worker on {device} made no progress for {seconds:.1f} s: it is stuck, not thinking"
    return Fault("stall", what)


def incident_for(fault: Fault, action: IncidentAction, position: int) -> Incident:
    what = " ".join(fault.what.split())
    return Incident(fault.kind, action, position, f"{what}. {DONE[action]} {ADVICE[fault.kind]}")


def log_incident(incident: Incident) -> None:
    log.warning("%s", incident.message, extra={"incident": incident})


def log_last_words(fault: Fault, last_words: str) -> None:
    if last_words.strip():
        stack_log.warning("%s. Its last output:\n%s", fault.what, last_words)


def log_prefill(event: Prefilled) -> None:
    progress = event.done, event.total
    log.debug("Read %d of %d prompt tokens", *progress, extra={"prefill": progress})


def log_look(event: Looked) -> None:
    progress = event.done, event.total
    extra = {"prefill": progress, "is_image": True}
    log.debug("Took %d of %d steps over an image", *progress, extra=extra)
