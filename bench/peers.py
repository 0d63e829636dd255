"""Timings of the *peers*: other packages that fit the same models. Each runs on one core."""

import importlib.util
import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

# A peer's name is that of its function, and then optionally a hyphen and the model.
_R_PACKAGES = {
    "orm.fit": "rms",
    "orm": "rms",
    "clm.fit": "ordinal",
    "clm": "ordinal",
    "clmm": "ordinal",
    "clmm2": "ordinal",
    "vglm": "VGAM",
}
_PYTHON_MODULES = {"edi": "edi_kernels", "statsmodels": "statsmodels"}
# These kernels take no weights. Their default algorithm, L-BFGS, is at least as fast as Newton's method.
_EDI_VARIANT_KERNELS = {
    "edi-cauchit": "fast_ordinal_cauchit_regression",
    "edi-sratio": "fast_continuation_ratio_regression",
    "edi-acat": "fast_adjacent_category_logit",
}
_EDI_MIXED_KERNELS = {"edi-clmm": "fast_ordinal_clmm", "edi-glmm": "fast_ordinal_glmm"}
_SINGLE_THREAD_ENVIRONMENT = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}


class DataSet(NamedTuple):
    """The data of one fit."""

    y: np.ndarray
    weights: np.ndarray
    x: np.ndarray
    z: np.ndarray  # the columns with varying slopes, one column for censoring or the scale, or one for each grouping


class PeerTiming(NamedTuple):
    """A peer's time for all the data sets, and its estimate of the last slope of x in each."""

    seconds: float
    slopes: np.ndarray


def _get_function_name(peer: str) -> str:
    function_name, _, _ = peer.partition("-")
    return function_name


def find_missing_dependency(peer: str) -> str | None:
    """Return what must be installed before `peer` can run, or None."""
    function_name = _get_function_name(peer)
    if function_name in _PYTHON_MODULES:
        return None if importlib.util.find_spec(_PYTHON_MODULES[function_name]) else "the 'bench' extra"
    package = _R_PACKAGES[function_name]
    command = ["Rscript", "-e", f"stopifnot(nzchar(system.file(package = '{package}')))"]
    if shutil.which("Rscript") and subprocess.run(command, capture_output=True).returncode == 0:
        return None
    return f"Rscript with {package} (conda-forge: r-{package.lower()})"


def time_peer(peer: str, data_sets: list[DataSet]) -> PeerTiming:
    """Fit each data set with `peer`. The time excludes the conversion of the data to the peer's format."""
    match peer:
        case "edi":
            return _time_edi(data_sets)
        case "statsmodels":
            return _time_statsmodels(data_sets)
        case _ if peer in _EDI_VARIANT_KERNELS:
            return _time_edi_variant(_EDI_VARIANT_KERNELS[peer], data_sets)
        case _ if peer in _EDI_MIXED_KERNELS:
            return _time_edi_mixed(_EDI_MIXED_KERNELS[peer], data_sets)
        case _:
            return _time_r_peer(peer, data_sets)


def _time_edi(data_sets: list[DataSet]) -> PeerTiming:
    from edi_kernels import fast_ordinal_regression

    def convert_data(data: DataSet) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
        weights = None if (data.weights == 1).all() else data.weights.astype(float)
        return np.asfortranarray(data.x), data.y + 1.0, weights

    def fit_slope(x: np.ndarray, y: np.ndarray, weights: np.ndarray | None) -> float:
        return fast_ordinal_regression(x, y, weights, optimization_alg="newton_raphson")["b"][-1]

    return _time_fits(fit_slope, [convert_data(data) for data in data_sets])


def _time_edi_variant(kernel_name: str, data_sets: list[DataSet]) -> PeerTiming:
    import edi_kernels

    fit_model = getattr(edi_kernels, kernel_name)
    arguments = [(np.asfortranarray(data.x), data.y + 1.0) for data in data_sets]
    return _time_fits(lambda x, y: fit_model(x, y)["b"][-1], arguments)


def _time_edi_mixed(kernel_name: str, data_sets: list[DataSet]) -> PeerTiming:
    import edi_kernels

    fit_model = getattr(edi_kernels, kernel_name)

    def convert_data(data: DataSet) -> tuple[np.ndarray, np.ndarray, np.ndarray, int]:
        codes = (data.y + 1).astype("int32")
        return np.asfortranarray(data.x), codes, (data.z[:, 0] + 1).astype("int32"), int(codes.max())

    def fit_slope(x: np.ndarray, y: np.ndarray, group: np.ndarray, n_levels: int) -> float:
        return fit_model(x, y, group, n_levels, j_T=x.shape[1] - 1)["b"][-1]

    return _time_fits(fit_slope, [convert_data(data) for data in data_sets])


def _time_statsmodels(data_sets: list[DataSet]) -> PeerTiming:
    from statsmodels.miscmodels.ordinal_model import OrderedModel

    def repeat_rows(data: DataSet) -> tuple[np.ndarray, np.ndarray]:
        """Return y and x with each row repeated by its weight, because `OrderedModel` takes no weights."""
        counts = data.weights.astype(int)
        return data.y.repeat(counts), data.x.repeat(counts, axis=0)

    def fit_slope(y: np.ndarray, x: np.ndarray) -> float:
        return OrderedModel(y, x, distr="logit").fit(method="bfgs", disp=False).params[x.shape[1] - 1]

    return _time_fits(fit_slope, [repeat_rows(data) for data in data_sets])


def _time_fits(fit_slope: Callable[..., float], argument_tuples: list[tuple]) -> PeerTiming:
    if len(argument_tuples) > 1:
        fit_slope(*argument_tuples[0])  # a warm-up call
    start_time = time.perf_counter()
    slopes = [fit_slope(*arguments) for arguments in argument_tuples]
    return PeerTiming(time.perf_counter() - start_time, np.array(slopes))


def _time_r_peer(peer: str, data_sets: list[DataSet]) -> PeerTiming:
    """Run peers.R, which describes the format of its input file and of its output."""
    fields = [[len(data_sets)]]
    for data in data_sets:
        dimensions = [len(data.y), data.x.shape[1], data.z.shape[1]]
        fields += [dimensions, data.y, data.weights, data.x.ravel(order="F"), data.z.ravel(order="F")]
    with tempfile.NamedTemporaryFile() as file:
        np.concatenate(fields, dtype=float).tofile(file.name)
        package = _R_PACKAGES[_get_function_name(peer)]
        command = ["Rscript", Path(__file__).with_name("peers.R"), package, peer, file.name]
        process = subprocess.run(command, capture_output=True, text=True, check=True, env=_SINGLE_THREAD_ENVIRONMENT)
    seconds, *slopes = map(float, process.stdout.splitlines()[-1].split())
    return PeerTiming(seconds, np.array(slopes))
