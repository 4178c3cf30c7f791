"""Mixtures of linear regressions, fitted in a batch."""

from edge.offline.mixtures.estimator import Posterior, RegressionMixture

__all__ = ["Posterior", "RegressionMixture"]
