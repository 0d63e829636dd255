"""From data to a `Fit`.

Every data set first goes to the fast solver (`fast_solver.py`), which either proves that it has found the maximum or
reports NOT_CONVERGED. `retry.py` sends those that are left to the fallback solver (`fallback_solver.py`), which also
handles separated, singular and ill-conditioned data. Both end in `build_result.py`.

`core.fit` enters at `retry.fit_data_sets`, through the derivative rule in `inference/implicit.py`. `fit_batch` and
`ppojax.fit` run the two solvers separately, on NumPy or compiled, and call `retry.retry_unconverged` between them.
"""
