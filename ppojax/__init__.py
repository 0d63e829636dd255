"""Proportional-odds and partial proportional-odds ordinal regression in JAX.

`fit_batch` fits many data sets from arrays, `core` has the pure JAX functions, and `studies` runs simulations.

With the `analysis` extra, `fit` takes a formula and a data frame and returns a `Model`, and `load` reads a saved one.
`plots` draws a model, `pool` combines multiple imputations, and `transitions` and `Markov` are for longitudinal data.
"""

from ppojax import core
from ppojax.batch.conversions import convert
from ppojax.batch.fitting import fit_batch
from ppojax.batch.ranks import concordance, rank_summary
from ppojax.batch.results import BatchFit
from ppojax.core import Prior, RandomEffects, Status
from ppojax.version import __version__

# These take time to import, or need an extra.
lazy import ppojax.analysis.plots as plots
lazy import ppojax.studies as studies
lazy from ppojax.analysis.data.grids import expand_grid
lazy from ppojax.analysis.data.transitions import transitions
lazy from ppojax.analysis.fitting import FitWarning, fit
lazy from ppojax.analysis.imputation import pool
lazy from ppojax.analysis.longitudinal import Markov
lazy from ppojax.analysis.model import Model
lazy from ppojax.analysis.storage import load

__all__ = [
    "BatchFit",
    "Prior",
    "RandomEffects",
    "Status",
    "__version__",
    "concordance",
    "convert",
    "core",
    "fit_batch",
    "rank_summary",
]
