"""Reduces the trace of one run to numbers."""

import math
from dataclasses import dataclass

import numpy as np

from tools.validation.closed_loop import ENGAGED_STATES, Trace
from tools.validation.configuration import TEST_ABORT
from tools.validation.plants import FloatArray, Plant
from tools.validation.process import STEP_SIZE


@dataclass(frozen=True)
class Metrics:
    """Errors are those of the true output. The defaults describe a run that could not start."""

    reason: str
    is_commissioned: bool = False
    has_tripped: bool = False
    """At any time after engaging, even before the scenario."""
    trip_time: float = math.inf
    """In settling times from the scenario's start; infinite unless the loop tripped during the scenario."""
    iae: float = math.inf
    """The mean absolute error per sample."""
    peak_error: float = math.inf
    travel: float = math.inf
    """The mean absolute change of the command per sample."""
    excursion: float = math.inf
    """The output's peak in step sizes; infinite if the loop was not engaged at the scenario's start."""
    final_error: float = math.inf
    """The peak error in the last settling time, in step sizes."""
    test_length: float = 0.0
    """In settling times."""
    test_peak: float = 0.0
    """As a fraction of TEST_ABORT."""
    hunting_reversals: float = 0.0
    """Valve reversals per settling time in the phase "constant"."""
    hunting_error: float = 0.0
    """The mean absolute error in that phase, in step sizes."""


def count_reversals(positions: FloatArray) -> int:
    moves = np.diff(positions)
    return int(np.count_nonzero(np.diff(np.sign(moves[moves != 0]))))


def compute_metrics(trace: Trace, plant: Plant) -> Metrics:
    settling_time, error = plant.settling_time, trace.compute_error()
    is_engaged = np.isin(trace.columns["state"], ENGAGED_STATES)
    engage_index, onset_index = trace.phases["settling"].start, trace.phases["scenario"].start
    is_commissioned = bool(is_engaged[engage_index])
    values = {
        "iae": error.mean(),
        "peak_error": error.max(),
        "travel": np.abs(np.diff(trace.get_column("command"))).mean(),
        "final_error": error[-settling_time:].max() / STEP_SIZE,
    }
    if is_engaged[onset_index - 1]:
        values["excursion"] = np.abs(trace.get_column("output")).max() / STEP_SIZE
        if not is_engaged[onset_index:].all():
            values["trip_time"] = is_engaged[onset_index:].argmin() / settling_time
    if test := trace.phases.get("test"):
        outputs = trace.columns["output"][test.start : test.stop + plant.dead_time]  # last moves included
        values["test_length"] = (test.stop - test.start) / settling_time
        values["test_peak"] = np.abs(outputs - outputs[0]).max() / TEST_ABORT
    if "constant" in trace.phases:
        positions = trace.get_column("valve", "constant")
        values["hunting_reversals"] = count_reversals(positions) * settling_time / len(positions)
        values["hunting_error"] = trace.compute_error("constant").mean() / STEP_SIZE
    return Metrics(
        trace.reason,
        is_commissioned,
        has_tripped=is_commissioned and not is_engaged[engage_index:].all(),
        **{name: float(value) for name, value in values.items()},
    )
