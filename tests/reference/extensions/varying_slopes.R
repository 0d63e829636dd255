# Writes varying_slopes.json: R's fits of y ~ tx + x to independent.csv, with ppojax's signs.
# Run in this directory: Rscript varying_slopes.R
suppressMessages({library(VGAM); library(ordinal); library(jsonlite)})
data <- transform(read.csv("independent.csv"), y = ordered(y))

families <- list(cumulative = cumulative(), continuation_ratio = sratio(), adjacent_category = acat(reverse = TRUE))
structures <- list(flexible = diag(5), equidistant = cbind(1, 0:4), symmetric = cbind(1, c(-1, 0, 0, 0, 1), c(0, -1, 0, 1, 0)))
constant <- cbind(rep(1, 5))

fit_vglm <- function(family, threshold_basis, slope_basis) {
  constraints <- list("(Intercept)" = threshold_basis, tx = slope_basis, x = constant)
  model <- vglm(y ~ tx + x, family, data, constraints = constraints, epsilon = 1e-13, maxit = 200)
  coefficients <- unname(coef(model, matrix = TRUE))
  is_tx <- startsWith(names(coef(model)), "tx")
  list(loglik = logLik(model), aic = AIC(model), thresholds = coefficients[1, ], gamma = -coefficients[2, ],
       beta = -coefficients[3, 1], tx_parameters = -unname(coef(model)[is_tx]),
       tx_expected_se = unname(sqrt(diag(vcov(model)))[is_tx]),
       first_row_probabilities = unname(fitted(model)[1, ]))
}

fit_family <- function(family) {
  fits <- lapply(structures, function(basis) list(parallel = fit_vglm(family, basis, constant), free = fit_vglm(family, basis, basis)))
  fits$flexible$quadratic <- fit_vglm(family, diag(5), cbind(1, 0:4, (0:4)^2))
  fits$flexible$linear <- fit_vglm(family, diag(5), cbind(1, 0:4))
  fits
}

# clm reports the first threshold and the spacing, with errors from the observed information.
nominal <- clm(y ~ x, nominal = ~ tx, data = data, threshold = "equidistant", control = list(gradTol = 1e-10))
clm_values <- list(loglik = as.numeric(logLik(nominal)), estimates = as.list(coef(nominal)), se = as.list(sqrt(diag(vcov(nominal)))))
is_tx <- endsWith(names(coef(nominal)), "tx")
clm_values$tx_wald_chi2 <- drop(coef(nominal)[is_tx] %*% solve(vcov(nominal)[is_tx, is_tx], coef(nominal)[is_tx]))

write_json(list(vglm = lapply(families, fit_family), clm_equidistant_nominal = clm_values), "varying_slopes.json", digits = 10, auto_unbox = TRUE)
