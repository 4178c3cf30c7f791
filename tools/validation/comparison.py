"""Runs the product and the baseline on plants, scenarios and seeds, in parallel."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from joblib import Parallel, delayed

from tools.validation.configuration import Setup
from tools.validation.fitting import FitError
from tools.validation.metrics import Metrics, compute_metrics
from tools.validation.plants import Plant
from tools.validation.scenarios import SCENARIOS, simulate_scenario


@dataclass(frozen=True)
class Result:
    plant: Plant
    seed: int
    scenario: str
    model: str
    product: Metrics
    baseline: Metrics | None
    """None for a fault."""

    def compute_ratio(self, metric: str) -> float:
        return getattr(self.product, metric) / getattr(self.baseline, metric)


def evaluate_run(plant: Plant, scenario: str, seed: int, setup: Setup | None) -> Metrics:
    try:
        return compute_metrics(simulate_scenario(plant, scenario, seed, setup), plant)
    except FitError:
        return Metrics("FIT_FAILED")


def compare_case(plant: Plant, seed: int, scenarios: Sequence[str], setups: Sequence[Setup]) -> list[Result]:
    results = []
    for scenario in scenarios:
        baseline = None if SCENARIOS[scenario].is_fault else evaluate_run(plant, scenario, seed, None)
        for setup in setups:
            product = evaluate_run(plant, scenario, seed, setup)
            results.append(Result(plant, seed, scenario, setup.model, product, baseline))
    return results


def compare_cases(
    cases: Iterable[tuple[Plant, int]], scenarios: Sequence[str], setups: Sequence[Setup], job_count: int = 1
) -> list[Result]:
    """Run each (plant, seed) as one job, whose runs share the PI design and the fitted model."""
    jobs = (delayed(compare_case)(plant, seed, scenarios, setups) for plant, seed in cases)
    return [result for results in Parallel(job_count)(jobs) for result in results]
