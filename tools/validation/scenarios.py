"""What happens to a commissioned loop: set points, unmeasured loads, drift and faults."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from tools.validation.closed_loop import ENGAGED_STATES, ClosedLoop, Trace
from tools.validation.configuration import Setup, commission_loop
from tools.validation.plants import FloatArray, Plant
from tools.validation.process import INITIAL_INPUT, STEP_SIZE, Process, draw_instrumentation

FAULT_CODE = 9999.0
FAULT_DURATION = 20  # settling times, unless the loop trips
CONSTANT_DURATION = 40  # settling times with constant set point and load
GAIN_JUMP = 8.0
# (final gain, time scale, added dead time) for even and odd seeds.
DRIFTS = ((1.8, 0.8, 2), (0.5, 1.4, 0))

# Set points (first row) and loads in step sizes. Each column lasts one settling time.
MIXED_STEPS = np.array([[1, 1, 0, 0, -1, -1, 0, 0], [0, 1, 1, 0, 0, -1, -1, 0]])
LOAD_STEPS = np.array([[0, 0, 0, 0], [1, 0, -1, 0]])


def create_profile(settling_time: int) -> FloatArray:
    """Return set points and loads over 44 settling times: steps, a triangle, a sine, rest, and steps."""
    time = np.arange(20 * settling_time) / settling_time
    triangle = np.interp(time, [0, 1, 2], [0, 1, 0])
    sine = np.sin(np.pi / 2 * (time - 2)) * ((time >= 2) & (time < 10))
    first_steps = np.hstack([MIXED_STEPS, LOAD_STEPS]).repeat(settling_time, axis=1)
    last_steps = np.hstack([LOAD_STEPS, MIXED_STEPS]).repeat(settling_time, axis=1)
    return STEP_SIZE * np.hstack([first_steps, [np.zeros_like(time), triangle + sine], last_steps])


def run_loads(loop: ClosedLoop) -> None:
    loop.run("scenario", *np.tile(create_profile(loop.process.plant.settling_time), 2))


def run_drift(loop: ClosedLoop) -> None:
    """The gain ramps during the first of two profiles, and the dynamics change halfway through it."""
    plant = loop.process.plant
    final_gain, time_scale, added_dead_time = DRIFTS[loop.process.seed % len(DRIFTS)]
    profile = create_profile(plant.settling_time)
    gains = np.linspace(1, final_gain, profile.shape[1], endpoint=False)
    first_half, second_half = np.hsplit(np.vstack([profile, gains]), 2)
    loop.run("scenario", *first_half)
    loop.process.set_dynamics(
        replace(plant, time_scale=time_scale, dead_time=plant.dead_time + added_dead_time)
    )
    loop.run("scenario", *second_half)
    loop.run("scenario", *profile, final_gain)


def run_stiction(loop: ClosedLoop) -> None:
    """Steps, and then the phase "constant", in which any valve movement is hunting."""
    settling_time = loop.process.plant.settling_time
    loop.run("scenario", *(STEP_SIZE * MIXED_STEPS.repeat(settling_time, axis=1)))
    setpoint, load = 0.6 * STEP_SIZE, -0.35 * STEP_SIZE  # needs a valve position not visited before
    loop.run("scenario", np.full(3 * settling_time, setpoint), load)
    start = loop.sample_count
    loop.run("scenario", np.full(CONSTANT_DURATION * settling_time, setpoint), load)
    loop.extend_phase("constant", start)


def run_large_loads(loop: ClosedLoop) -> None:
    """Steps of 30%, ramps over 50% and a cycle of 60% peak to peak. The actuator can cancel them all."""
    settling_time = loop.process.plant.settling_time
    steps = np.repeat([-30.0, 0, 15, -15, 15, 0], 3 * settling_time)
    # Ramps of 2, 5 and 15 settling times with rests between, and then one to the cycle's mean.
    times, loads = [0, 2, 4, 9, 11, 26, 28, 32], [0, -50, -50, 0, 0, -50, -50, -10]
    ramps = np.interp(np.arange(times[-1] * settling_time) / settling_time, times, loads)
    cycle = loads[-1] + 30 * np.sin(np.linspace(0, 4 * np.pi, 40 * settling_time))
    loop.run("scenario", 0.0, np.concatenate([steps, ramps, cycle]))


def run_until_trip(
    loop: ClosedLoop,
    setpoint: float = 0.0,
    load: float = 0.0,
    gain: float = 1.0,
    duration: int = FAULT_DURATION,
) -> None:
    """After a trip the PLC restores the initial input, and the moves in the dead time still take effect."""
    settling_time = loop.process.plant.settling_time
    loop.run("scenario", np.full(duration * settling_time, setpoint), load, gain, while_in=ENGAGED_STATES)
    if not loop.is_engaged:
        loop.command, loop.process.is_valve_stuck = INITIAL_INPUT, False
        loop.run("scenario", np.full(settling_time // 4, setpoint), load, gain)


def run_frozen_sensor(loop: ClosedLoop) -> None:
    loop.process.frozen_output = loop.process.output
    run_until_trip(loop, STEP_SIZE)


def run_frozen_near_setpoint(loop: ClosedLoop) -> None:
    """The only evidence is a mean error of one standard deviation of the noise."""
    process = loop.process
    process.frozen_output = (-1) ** process.seed * process.instrumentation.noise_std
    run_until_trip(loop, duration=3 * FAULT_DURATION)


def run_stuck_actuator(loop: ClosedLoop) -> None:
    """The read-back still follows the command."""
    loop.process.is_valve_stuck = True
    run_until_trip(loop, STEP_SIZE)


def run_reversed_gain(loop: ClosedLoop) -> None:
    run_until_trip(loop, STEP_SIZE, gain=-1.0)


def run_eightfold_gain(loop: ClosedLoop) -> None:
    """A load with the effect of one step size excites the loop."""
    run_until_trip(loop, load=STEP_SIZE / GAIN_JUMP, gain=GAIN_JUMP)


def run_sensor_code(loop: ClosedLoop) -> None:
    """The code is in normalized units, since in engineering units it could be a plausible reading."""
    loop.process.sensor_code = FAULT_CODE
    run_until_trip(loop)


def run_readback_code(loop: ClosedLoop) -> None:
    instrumentation = loop.process.instrumentation
    loop.readback_override = (FAULT_CODE - instrumentation.limits[0]) / instrumentation.input_scale
    loop.run("scenario", 0.0)
    loop.readback_override = None
    run_until_trip(loop)


@dataclass(frozen=True)
class Scenario:
    run: Callable[[ClosedLoop], None]
    is_fault: bool = False
    """A fault is scored by its peak and its time to trip, any other scenario against the baseline."""
    imperfections: Mapping[str, float] = field(default_factory=dict)
    """Fields of `Instrumentation`, which also apply during commissioning."""


SCENARIOS = {
    "loads": Scenario(run_loads),
    "drift": Scenario(run_drift),
    "valve": Scenario(
        run_loads, imperfections={"static_friction": 0.5, "kinetic_friction": 0.5, "sensor_resolution": 0.1}
    ),
    "stiction": Scenario(run_stiction, imperfections={"static_friction": 1.0, "kinetic_friction": 0.5}),
    "large_loads": Scenario(run_large_loads),
    "frozen_sensor": Scenario(run_frozen_sensor, is_fault=True),
    "stuck_actuator": Scenario(run_stuck_actuator, is_fault=True),
    "reversed_gain": Scenario(run_reversed_gain, is_fault=True),
    "sensor_code": Scenario(run_sensor_code, is_fault=True),
    "readback_code": Scenario(run_readback_code, is_fault=True),
    "frozen_near_setpoint": Scenario(run_frozen_near_setpoint, is_fault=True),
    "eightfold_gain": Scenario(run_eightfold_gain, is_fault=True),
}


def simulate_scenario(plant: Plant, scenario: str, seed: int, setup: Setup | None) -> Trace:
    """Commission the product, or the baseline if `setup` is None, and run `scenario`."""
    instrumentation = replace(draw_instrumentation(plant, seed), **SCENARIOS[scenario].imperfections)
    loop = commission_loop(Process(plant, instrumentation, seed), setup)
    SCENARIOS[scenario].run(loop)
    return loop.get_trace()
