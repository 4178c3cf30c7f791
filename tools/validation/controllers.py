"""The two controllers of a comparison, behind one interface in normalized units."""

from collections.abc import Sequence
from typing import Protocol

from edge.control.supervisor import Reason, Request, State
from edge.engine.engine import Engine
from tools.validation.process import Instrumentation


class Controller(Protocol):
    state: int
    """A value of `State`."""
    signal_names: Sequence[str]
    """What `read_signals` returns, for the trace."""

    def send_request(self, request: Request) -> None: ...

    def step(self, measurement: float, setpoint: float, applied: float) -> float | None:
        """Return the command, or None if the controller writes nothing in this sample."""

    def read_signals(self) -> Sequence[float]: ...

    def get_reason(self) -> str:
        """Return why the controller is in its state, or why it refused the last request."""


class SupervisedController:
    """The product's engine. Its link is never opened: the readings are set directly."""

    def __init__(
        self,
        engine: Engine,
        inputs: tuple[str, str | float, str],
        instrumentation: Instrumentation,
        signal_names: Sequence[str] = (),
    ) -> None:
        """`inputs` are the block's `output`, `setpoint` and `applied` keys."""
        self.state, self.signal_names = int(State.MONITOR), signal_names
        self._cycle, self._slots, self._now = engine.cycle, engine.slots, 0.0
        # A memoryview indexes to plain floats, several times faster than an array.
        self._readings, self._signals = memoryview(engine.cycle.readings), memoryview(engine.cycle.signals)
        self._input_slots = [engine.slots[name] if isinstance(name, str) else None for name in inputs]
        self._state_slot, self._command_slot = engine.slots["control.state"], engine.slots["control.command"]
        self._recorded_slots = [engine.slots[name] for name in signal_names]
        self._output_units = instrumentation.output_offset, instrumentation.output_scale
        self._input_units = instrumentation.limits[0], instrumentation.input_scale

    def send_request(self, request: Request) -> None:
        self._cycle.request(request)

    def step(self, measurement: float, setpoint: float, applied: float) -> float | None:
        (output_offset, output_scale), (input_offset, input_scale) = self._output_units, self._input_units
        output_slot, setpoint_slot, applied_slot = self._input_slots
        self._readings[output_slot] = output_offset + output_scale * measurement
        self._readings[applied_slot] = input_offset + input_scale * applied
        if setpoint_slot is not None:
            self._readings[setpoint_slot] = output_offset + output_scale * setpoint
        self._now += 1
        self._cycle.step(self._now)
        self.state = int(self._signals[self._state_slot])
        if not self._cycle.may_write(self._now):
            return None
        return (self._signals[self._command_slot] - input_offset) / input_scale

    def read_signals(self) -> Sequence[float]:
        return [self._signals[slot] for slot in self._recorded_slots]

    def get_reason(self) -> str:
        reason, refusal = (int(self._signals[self._slots[f"control.{key}"]]) for key in ("reason", "refusal"))
        return Reason(refusal if refusal and reason in (Reason.NONE, Reason.TEST_DONE) else reason).name


class BaselinePi:
    """An unsupervised PI in velocity form, so it engages bumplessly and does not wind up."""

    signal_names: Sequence[str] = ()

    def __init__(self, kp: float, ki: float) -> None:
        self.state = int(State.READY)
        self._kp, self._ki = kp, ki
        self._command: float | None = None
        self._last_error = 0.0

    def send_request(self, request: Request) -> None:
        if request == Request.ENGAGE:
            self.state = int(State.ACTIVE)

    def step(self, measurement: float, setpoint: float, applied: float) -> float | None:
        error = setpoint - measurement
        if self._command is not None:
            # It accumulates on its own command: a quantized `applied` would discard small increments.
            move = self._kp * (error - self._last_error) + self._ki * error
            self._command = min(max(self._command + move, 0.0), 100.0)
        elif self.state == State.ACTIVE:
            self._command = applied
        self._last_error = error
        return self._command

    def read_signals(self) -> Sequence[float]:
        return ()

    def get_reason(self) -> str:
        return Reason.NONE.name
