# Times one R peer on the data sets that peers.py wrote: Rscript peers.R PACKAGE PEER FILE
#
# FILE holds doubles: the number of data sets; then, for each, its numbers of rows, of columns of x and of columns of z,
# followed by y, the weights, x and z. Matrices are in column-major order.
# The output is one line: the seconds for all the fits, and then each fit's last slope of x (NaN if the fit failed).

arguments <- commandArgs(trailingOnly = TRUE)
package <- arguments[1]
peer <- arguments[2]
input_path <- arguments[3]

suppressMessages(library(package, character.only = TRUE))
options(warn = -1)

read_data_sets <- function(path) {
  connection <- file(path, "rb")
  on.exit(close(connection))
  read_doubles <- function(count) readBin(connection, "double", count)
  lapply(seq_len(read_doubles(1)), function(index) {
    row_count <- read_doubles(1)
    x_column_count <- read_doubles(1)
    z_column_count <- read_doubles(1)
    y <- read_doubles(row_count)
    row_weights <- read_doubles(row_count)
    x <- matrix(read_doubles(row_count * x_column_count), row_count)
    z <- matrix(read_doubles(row_count * z_column_count), row_count)
    list(y = y, level = ordered(y), row_weights = row_weights, x = x, z = z)
  })
}

add_intercept <- function(...) cbind(`(Intercept)` = 1, ...)

make_grouped_frame <- function(data_set) {
  data.frame(
    level = data_set$level, x = I(data_set$x), last_x = data_set$x[, ncol(data_set$x)],
    group = factor(data_set$z[, 1]), last_group = factor(data_set$z[, ncol(data_set$z)])
  )
}

fit_clm <- function(data_set, ...) clm.fit(data_set$level, add_intercept(data_set$x), ...)$beta

# It omits the checks and the stored arrays that vglm lets a user omit. z has free slopes unless z_basis restricts them.
fit_vglm <- function(data_set, family, z_basis = function(cutpoint_count) diag(cutpoint_count)) {
  cutpoint_count <- nlevels(data_set$level) - 1
  constraints <- list(`(Intercept)` = diag(cutpoint_count))
  if (ncol(data_set$z) > 0) constraints$z <- z_basis(cutpoint_count)
  constraints$x <- cbind(rep(1, cutpoint_count))
  formula <- if (ncol(data_set$z) > 0) level ~ z + x else level ~ x
  -coef(vglm(
    formula, family, data_set,
    weights = row_weights, constraints = constraints,
    x.arg = FALSE, y.arg = FALSE, smart = FALSE, checkwz = FALSE, Check.rank = FALSE, Check.cm.rank = FALSE
  ))
}

make_quadratic_basis <- function(cutpoint_count) outer(seq_len(cutpoint_count) - 1, 0:2, "^")

# Each function returns coefficients that end with the last slope of x, in ppojax's sign convention.
fit_coefficients <- switch(peer,
  orm.fit = function(data_set) {
    if (all(data_set$row_weights == 1)) {
      coef(orm.fit(data_set$x, data_set$y))
    } else {
      coef(orm.fit(data_set$x, data_set$y, weights = data_set$row_weights))
    }
  },
  `orm-censored` = function(data_set) {
    upper_limit <- ifelse(data_set$z[, 1] > 0, Inf, data_set$y)
    coef(orm.fit(data_set$x, Ocens(data_set$y, upper_limit)))
  },
  clm.fit = function(data_set) {
    if (ncol(data_set$z) > 0) {
      fit_clm(data_set, N = add_intercept(data_set$z), weights = data_set$row_weights)
    } else {
      fit_clm(data_set, weights = data_set$row_weights)
    }
  },
  `clm-scale` = function(data_set) fit_clm(data_set, S = add_intercept(s = data_set$z)),
  `clm-equidistant` = function(data_set) fit_clm(data_set, threshold = "equidistant"),
  `clm-symmetric` = function(data_set) fit_clm(data_set, threshold = "symmetric"),
  `clm-cauchit` = function(data_set) fit_clm(data_set, link = "cauchit"),
  `clmm-slope` = function(data_set) clmm(level ~ x + (1 + last_x | group), data = make_grouped_frame(data_set))$beta,
  `clmm-crossed` = function(data_set) {
    clmm(level ~ x + (1 | group) + (1 | last_group), data = make_grouped_frame(data_set))$beta
  },
  clmm2 = function(data_set) {
    frame <- make_grouped_frame(data_set)
    do.call(clmm2, list(level ~ x, random = quote(group), data = frame, nAGQ = 7, Hess = TRUE))$beta
  },
  vglm = function(data_set) fit_vglm(data_set, cumulative()),
  `vglm-sratio` = function(data_set) fit_vglm(data_set, sratio()),
  `vglm-acat` = function(data_set) fit_vglm(data_set, acat(reverse = TRUE)),
  `vglm-scores` = function(data_set) fit_vglm(data_set, cumulative(), make_quadratic_basis)
)

fit_slope <- function(data_set) {
  tryCatch(as.numeric(tail(fit_coefficients(data_set), 1))[1], error = function(condition) NaN)
}

data_sets <- read_data_sets(input_path)
if (length(data_sets) > 1) invisible(fit_slope(data_sets[[1]]))  # a warm-up call
# Some peers print messages, which must not reach the output.
invisible(capture.output({
  timing <- system.time(slopes <- vapply(data_sets, fit_slope, numeric(1)))
}))
slopes[is.na(slopes)] <- NaN
cat(format(c(timing[["elapsed"]], slopes), digits = 15), "\n")
