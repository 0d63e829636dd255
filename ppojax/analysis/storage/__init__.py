"""Saved models. docs/saved-models.md describes their use and their format.

A `Model` is converted to its state, a nested dict of JSON values and NumPy arrays. A file holds that state as a ZIP
archive (`archive`), and a pickle holds it directly. `pickles` converts the pickles of ppojax 0.3.0.

Every pickled `Model` names `ppojax.analysis.storage.deserialize_model`, so that function must stay in this module.
"""

import os
from collections.abc import Sequence
from pathlib import Path

from ppojax.analysis.fitted_model import FittedModel
from ppojax.analysis.storage.archive import (
    FORMAT_NAME,
    ZIP_SIGNATURE,
    check_format,
    read_archive,
    write_archive,
)
from ppojax.analysis.storage.labels import State
from ppojax.analysis.storage.results import decode_covariance, decode_fit, encode_covariance, encode_fit
from ppojax.analysis.storage.specifications import decode_specification, encode_specification, select_format_version

# These import this module.
lazy from ppojax.analysis.model import Model
lazy from ppojax.analysis.storage.pickles import is_pickle, read_pickled_model

__all__ = ["State", "deserialize_model", "load", "save_model", "serialize_model"]

_STRATA_VERSION = 3  # a reader of an earlier format version would ignore the strata of a covariance


def serialize_model(model: Model, extra_columns: Sequence[str] = ()) -> State:
    """Convert a model to its versioned state.

    Args:
        model: The model.
        extra_columns: The names of columns of the fitted table to include although the model does not use them.

    Returns:
        A nested dict of JSON values and NumPy arrays, with the keys of the file format. It shares arrays with `model`.
    """
    has_strata = model.covariance.strata is not None
    version = max(select_format_version(model.specification), _STRATA_VERSION if has_strata else 1)
    return {
        "format": FORMAT_NAME,
        "version": version,
        **encode_specification(model.specification, extra_columns),
        "results": encode_fit(model.fit),
        "covariance": encode_covariance(model.covariance),
    }


def deserialize_model(state: State) -> Model:
    """Convert a versioned state to a model, without fitting it or evaluating its formula.

    Args:
        state: The result of `serialize_model`, in this release or an earlier one.

    Returns:
        The model.

    Raises:
        ValueError: If `state` is not that of a model, or has a newer format version.
    """
    check_format(state, "the state")
    specification = decode_specification(state)
    fitted_model = FittedModel(specification, decode_fit(state["results"], specification.dataset))
    return Model.from_covariance(decode_covariance(state["covariance"], fitted_model))


def save_model(model: Model, path: str | os.PathLike[str], extra_columns: str | Sequence[str] = ()) -> None:
    """Write `model` to the file `path`. `Model.save` documents the arguments."""
    has_trailing_separator = not os.path.basename(path)
    path = Path(path).expanduser()
    if has_trailing_separator or path.is_dir():
        raise IsADirectoryError(f"path must name a file, and {path}{os.sep} names a directory")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"the model cannot be saved as {path}, because {path.parent} is not a directory")
    column_names = [extra_columns] if isinstance(extra_columns, str) else list(extra_columns)
    write_archive(serialize_model(model, column_names), path)


def load(path: str | os.PathLike[str], *, allow_pickle: bool = False) -> Model:
    """Read a model that `Model.save` wrote, in this release or an earlier one.

    The model reports the stored results and predicts without a refit. The first call that needs more, such as a test
    or an interval for an effect, refits the stored data. That call raises RuntimeError if the refit does not
    reproduce the stored results.

    Loading evaluates no formula. Predictions and most tables evaluate the stored terms as Python, as `ppojax.fit`
    does, so use only files from a source that you trust.

    Args:
        path: The file.
        allow_pickle: Whether to also read a `Model` that was pickled by ppojax 0.3.0 or later. Reading a pickle can
            run any code.

    Returns:
        The model, with the covariance that it was saved with.

    Raises:
        FileNotFoundError: If `path` does not exist.
        ValueError: If `path` is a directory, is damaged, is not a saved model or has a newer format version; or if it
            is a pickle and `allow_pickle` is False.

    Examples:
        >>> import pathlib, tempfile, ppojax
        >>> trial = {"tx": [0, 0, 0, 1, 1, 1], "y": [0, 1, 2] * 2, "count": [20, 15, 5, 10, 15, 15]}
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     path = pathlib.Path(directory) / "trial.ppojax"
        ...     ppojax.fit("y ~ tx", trial, weights="count").save(path)
        ...     model = ppojax.load(path)
        >>> print(model.predict({"tx": [1]}).round(2))
        [[0.23 0.4  0.36]]
    """
    path = Path(path).expanduser()
    if (path / "study.json").is_file():
        raise ValueError(f"{path} is the directory of a study; open it with ppojax.studies.load")
    if path.is_dir():
        raise ValueError(f"{path} is a directory, and a saved model is one file")
    content = path.read_bytes()
    if content.startswith(ZIP_SIGNATURE):
        state = read_archive(content, str(path))
        try:
            return deserialize_model(state)
        except KeyError as error:
            raise ValueError(f"{path} is damaged: it lacks the entry {error}") from error
    if not is_pickle(content):
        raise ValueError(f"{path} is not a saved ppojax model: it is neither a ZIP archive nor a pickle")
    if not allow_pickle:
        raise ValueError(
            f"{path} is a pickle, and reading one can run any code. If you trust its source, call "
            "ppojax.load(path, allow_pickle=True), and then save the model with its save method"
        )
    return read_pickled_model(content, str(path))
