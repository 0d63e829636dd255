"""Write `models.tar.xz`, a pickle of each kind of `Model`, and their results to `expected.json`. Needs 0.3.0."""

import io
import json
import pickle
import tarfile
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl

import ppojax

ROW_COUNT = 120
GRADES = ["none", "mild", "moderate", "severe"]
DECOMPOSED_SITE = "Re\u0301union"


def create_frame() -> pd.DataFrame:
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "tx": np.arange(ROW_COUNT) % 2,
            "age": rng.integers(30, 80, ROW_COUNT),
            "site": rng.choice(["North", DECOMPOSED_SITE, "South"], ROW_COUNT),
            "is_smoker": rng.random(ROW_COUNT) < 0.4,
            "dose": rng.choice([10, 20, 40], ROW_COUNT),
            "patient": np.arange(ROW_COUNT) // 6,
            "weight": rng.uniform(0.5, 2, ROW_COUNT),
        }
    )
    effect = 0.7 * frame.tx + 0.02 * (frame.age - 55) + rng.normal(size=20)[frame.patient]
    frame["y"] = np.digitize(effect + rng.logistic(size=ROW_COUNT), [-1, 0.2, 1.4])
    frame["grade"] = np.array(GRADES)[frame.y]
    return frame


def fit_models(frame: pd.DataFrame) -> dict[str, ppojax.Model]:
    plain = ppojax.fit("y ~ tx + age", frame)
    polars_frame = pl.DataFrame(frame.to_dict("list")).cast({"site": pl.Categorical, "grade": pl.Enum(GRADES)})
    ordered_frame = frame.assign(grade=pd.Categorical(frame.grade, GRADES, ordered=True))
    is_censored = (np.arange(ROW_COUNT) % 5 == 0) & (frame.y > 0)
    censored_frame = frame.assign(high=np.where(is_censored, np.inf, frame.y))
    separated_frame = frame.assign(is_smoker=frame.is_smoker & (frame.y == 3))
    boundary_frame = frame[(frame.tx == 0) | (frame.y != 1)]
    return {
        "model_based": plain,
        "factors": ppojax.fit("y ~ tx * site + C(dose) + C(is_smoker)", frame),
        "splines": ppojax.fit("y ~ tx * rcs(age, 3) + bs(weight, df=3)", frame),
        "expressions": ppojax.fit("y ~ I(is_smoker - tx) + I(age^2 / age.median()) + offset(age / 100)", frame),
        "polars": ppojax.fit("grade ~ is_smoker + site", polars_frame),
        "text_response": ppojax.fit("grade ~ tx + age", frame, levels=GRADES),
        "categorical_response": ppojax.fit("grade ~ tx + age", ordered_frame),
        "free_slopes": ppojax.fit("y ~ tx + age", frame, varying=["tx"]),
        "scored_slopes": ppojax.fit("y ~ tx + age", frame, varying={"tx": [0, 0, 1]}),
        "prior": ppojax.fit("y ~ tx + age", frame, prior={"tx": (0, 0.5)}),
        "bias_reduction": ppojax.fit("y ~ tx + age", frame, bias_reduction=True),
        "censoring": ppojax.fit("interval(y, high) ~ tx + age", censored_frame),
        "scale": ppojax.fit("y ~ tx + age", frame, scale="~ tx"),
        "random_intercept": ppojax.fit("y ~ tx + age + (1 | patient)", frame),
        "separated": ppojax.fit("y ~ tx + is_smoker", separated_frame),
        "boundary": ppojax.fit("y ~ tx + age", boundary_frame, varying=["tx"]),
        "robust": plain.robust(),
        "cluster": plain.robust("patient"),
        "sampling_weights": ppojax.fit("y ~ tx + age", frame, weights="weight", weight_kind="sampling"),
        "bootstrap": plain.bootstrap(20),
    }


def get_results(model: ppojax.Model, new_rows: dict[str, list]) -> dict[str, object]:
    coefficients = model.coefficients(thresholds=True)
    return {
        "status": model.status.name,
        "levels": model.levels.tolist(),
        "names": coefficients.name.tolist(),
        "estimates": coefficients.estimate.tolist(),
        "standard_errors": coefficients.se.tolist(),
        "loglik": model.loglik,
        "predictions": model.predict(new_rows).tolist(),
    }


def main() -> None:
    assert ppojax.__version__ == "0.3.0"
    warnings.simplefilter("ignore", ppojax.FitWarning)
    new_rows = {
        "tx": [0, 1, 1],
        "age": [41, 55, 68],
        "site": ["South", DECOMPOSED_SITE, "North"],
        "is_smoker": [False, True, False],
        "dose": [40, 10, 20],
        "patient": [3, 0, 19],
        "weight": [0.8, 1.2, 1.7],
    }
    output_directory = Path(__file__).parent
    results = {}
    with tarfile.open(output_directory / "models.tar.xz", "w:xz") as archive:
        for name, model in fit_models(create_frame()).items():
            content = pickle.dumps(model)  # before `get_results` caches anything in the model
            member = tarfile.TarInfo(f"{name}.pickle")
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
            results[name] = get_results(model, new_rows)
    (output_directory / "expected.json").write_text(json.dumps({"new_rows": new_rows, "models": results}) + "\n")


if __name__ == "__main__":
    main()
