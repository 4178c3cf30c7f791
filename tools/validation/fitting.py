"""Logs an open-loop step test of a process, and runs `edge fit` on it."""

import functools
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from tools.validation.process import INITIAL_INPUT, STEP_SIZE, Process

REPOSITORY = Path(__file__).parents[2]
STEP_AMPLITUDE = 2 * STEP_SIZE
# In settling times. Each is held up, down, down and up, which returns an integrator to its start.
HOLD_TIMES = (1 / 2, 1 / 16, 1 / 4, 1 / 8) * 3
REFUSED_EXIT_STATUS = 1


class FitError(Exception):
    """`edge fit` produced no model that the controller can use."""


def record_step_test(process: Process, output_name: str, input_name: str) -> str:
    """Return a CSV history in engineering units. A row's input is the command chosen at that row."""
    instrumentation, settling_time = process.instrumentation, process.plant.settling_time
    directions = [0] * (settling_time // 2)
    for hold_time in HOLD_TIMES:
        for direction in (1, -1, -1, 1):
            directions += [direction] * round(hold_time * settling_time)
    process.restart_noise("step test")
    lines = [f"{output_name},{input_name}"]
    for direction in directions:
        command = INITIAL_INPUT + STEP_AMPLITUDE * direction
        measurement = instrumentation.output_offset + instrumentation.output_scale * process.read_sensor()
        lines.append(
            f"{measurement:.9g},{instrumentation.limits[0] + instrumentation.input_scale * command:.9g}"
        )
        process.step(command)
    return "\n".join(lines) + "\n"


@functools.lru_cache(maxsize=4)  # most scenarios of one plant and seed share their history
def fit_model(history: str, output_name: str, input_name: str) -> bytes:
    """Return the model file for the CSV text `history`. Raises FitError if the model is refused."""
    with tempfile.TemporaryDirectory() as directory:
        history_file, model_file = Path(directory, "history.csv"), Path(directory, "plant.model")
        history_file.write_text(history, "utf-8")
        command = [sys.executable, "-m", "edge", "fit", str(history_file), "--model", str(model_file)]
        command += ["--output", output_name, "--input", input_name, "--period", "1s", "--json"]
        result = subprocess.run(command, cwd=REPOSITORY, capture_output=True, text=True)
        if result.returncode == 0:
            return model_file.read_bytes()
    if result.returncode == REFUSED_EXIT_STATUS and result.stdout:
        raise FitError(f"edge fit refused the model: {json.loads(result.stdout)['checks']}")
    raise RuntimeError(f"edge fit exited with status {result.returncode}:\n{result.stderr}")
