"""The mean of the validations of several imputed data sets."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import pandas as pd

from ppojax.analysis.reports.validation import Validation


def _average_calibrations(curves: Sequence[pd.DataFrame]) -> pd.DataFrame:
    """Return the mean of the `curves` over the predictions that all cover, or if there are none, point by point."""
    lowest = max(curve["predicted"].iloc[0] for curve in curves)
    highest = min(curve["predicted"].iloc[-1] for curve in curves)
    if lowest > highest:
        return pd.DataFrame(np.mean(curves, axis=0), columns=curves[0].columns)
    grid = np.linspace(lowest, highest, len(curves[0]))
    table = pd.DataFrame({"predicted": grid})
    for name in ("apparent", "corrected"):
        table[name] = np.mean([np.interp(grid, curve["predicted"], curve[name]) for curve in curves], axis=0)
    return table


def average_validations(validations: Sequence[Validation]) -> Validation:
    """Return the mean of `validations` of the same event, whose resamples are independent of each other."""
    tables = [validation.indexes for validation in validations]
    indexes = pd.DataFrame(np.mean(tables, axis=0), index=tables[0].index, columns=tables[0].columns)
    indexes["mc_se"] = np.linalg.norm([table["mc_se"] for table in tables], axis=0) / len(tables)
    return dataclasses.replace(
        validations[0],
        indexes=indexes,
        calibration=_average_calibrations([validation.calibration for validation in validations]),
        replicates=sum(validation.replicates for validation in validations),
    )
