"""A cache of fits, so that tests which need the same model fit it once."""

from collections.abc import Iterable

from ppojax.analysis.fitted_model import FittedModel, fit_model, fit_models
from ppojax.analysis.specification import ModelSpecification


class ModelCache:
    """The fits of one table of tests. It starts with the user's own fit."""

    def __init__(self, fitted_model: FittedModel) -> None:
        self._models = [fitted_model]

    def _find_fit(self, specification: ModelSpecification) -> FittedModel | None:
        return next((model for model in self._models if model.specification.is_same_model(specification)), None)

    def add_fits(self, specifications: Iterable[ModelSpecification]) -> None:
        """Fit the distinct `specifications` that the cache lacks, in parallel threads."""
        missing: list[ModelSpecification] = []
        for specification in specifications:
            if self._find_fit(specification) is None and not any(map(specification.is_same_model, missing)):
                missing.append(specification)
        self._models += fit_models(missing)

    def get_or_fit(self, specification: ModelSpecification) -> FittedModel:
        """Return the fit of `specification`, and compute it if the cache lacks it."""
        fitted_model = self._find_fit(specification)
        if fitted_model is None:
            fitted_model = fit_model(specification)
            self._models.append(fitted_model)
        return fitted_model
