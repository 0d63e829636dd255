"""The fit of a loaded model. It reports the stored results, and runs the solver only when its state is needed."""

import dataclasses
import functools

import jax
import numpy as np

from ppojax.batch.single_fit import PaddedFit, SingleFit, extract_result, fit_padded_dataset
from ppojax.core import Coefficients, Fit, Status, get_estimates
from ppojax.version import __version__

# How far a refit may be from the stored results. An estimate's tolerance is a fraction of its standard error, or
# where that is undefined, of 1 plus its magnitude. A standard error's tolerance is relative.
_COEFFICIENT_TOLERANCE = 1e-3
_LOGLIK_ABSOLUTE_TOLERANCE = 1e-4
_LOGLIK_RELATIVE_TOLERANCE = 1e-10


def _flatten_coefficients(coefficients: object) -> np.ndarray:
    return np.concatenate([np.ravel(values) for values in jax.tree.leaves(coefficients)])


def _describe_disagreement(stored: Fit, refitted: Fit) -> str | None:
    """Return the first result that differs by more than its tolerance, in words; None if all agree."""
    if stored.status != refitted.status:
        return f"the status was {Status(int(stored.status)).name} and is now {Status(int(refitted.status)).name}"
    stored_estimates = _flatten_coefficients(get_estimates(stored))
    stored_errors = _flatten_coefficients(stored.se)
    estimate_scales = np.where(np.isfinite(stored_errors), stored_errors, 1 + np.abs(stored_estimates))
    loglik_tolerance = _LOGLIK_ABSOLUTE_TOLERANCE + _LOGLIK_RELATIVE_TOLERANCE * np.abs(stored.loglik)
    comparisons = {
        "the log-likelihood": (stored.loglik, refitted.loglik, loglik_tolerance),
        "an estimate": (stored_estimates, get_estimates(refitted), _COEFFICIENT_TOLERANCE * estimate_scales),
        "a standard error": (stored_errors, refitted.se, _COEFFICIENT_TOLERANCE * stored_errors),
    }
    for name, (stored_record, refitted_record, tolerance) in comparisons.items():
        old_values = _flatten_coefficients(stored_record)
        new_values = _flatten_coefficients(refitted_record)
        finite_tolerance = np.where(np.isfinite(tolerance), tolerance, 0)
        is_different = ~np.isclose(new_values, old_values, rtol=0, atol=finite_tolerance, equal_nan=True)
        if is_different.any():
            return f"{name} was {old_values[is_different][0]:.8g} and is now {new_values[is_different][0]:.8g}"
    return None


@dataclasses.dataclass(frozen=True, kw_only=True)
class RestoredFit(SingleFit):
    """A `SingleFit` whose results were read from a file.

    Attributes:
        stored_result: the value of `result`.
        stored_null_vector: the value of `null_vector`.
        stored_largest_gradient: the value of `largest_gradient`.
        release: the version of ppojax that computed them.
    """

    stored_result: Fit
    stored_null_vector: Coefficients[np.ndarray]
    stored_largest_gradient: float
    release: str

    @functools.cached_property
    def _refit(self) -> PaddedFit:
        """Cached apart from its check, so that the solver runs once even if the check fails."""
        return fit_padded_dataset(self.dataset)

    @functools.cached_property
    def _padded(self) -> PaddedFit:
        """The refit of the stored data. Raises RuntimeError if it does not reproduce the stored results."""
        refitted = extract_result(self._refit.fit, self.dataset, self.dataset.spec.n_levels)
        disagreement = _describe_disagreement(self.stored_result, refitted)
        if disagreement is not None:
            raise RuntimeError(
                f"this needs a refit of the stored data, and ppojax {__version__} does not reproduce the results "
                f"that ppojax {self.release} stored: {disagreement}. Fit the model again with ppojax.fit. The stored "
                "estimates and predict() remain available; the changelog lists the results that have changed"
            )
        return self._refit

    def verify_result(self) -> None:
        """Refit the stored data once, and raise RuntimeError if that does not reproduce the stored results."""
        _ = self._padded

    @functools.cached_property
    def result(self) -> Fit:
        """The stored results."""
        return self.stored_result

    @property
    def largest_gradient(self) -> float:
        """The stored value."""
        return self.stored_largest_gradient

    @property
    def null_vector(self) -> Coefficients[np.ndarray]:
        """The stored direction."""
        return self.stored_null_vector
