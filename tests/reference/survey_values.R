# Writes survey_data.csv, a synthetic stratified sample, and survey_values.csv, the results of survey::svyolr for it.
# Run in this directory: Rscript survey_values.R
suppressMessages(library(survey))
set.seed(1)
unit_counts <- c(2, 2, 3, 3, 4, 5)
units <- data.frame(stratum = rep(seq_along(unit_counts), unit_counts), psu = sequence(unit_counts))
units$effect <- rnorm(nrow(units), mean = units$stratum / 3 - 1, sd = 0.5)
d <- units[rep(seq_len(nrow(units)), sample(8:16, nrow(units), TRUE)), ]
n <- nrow(d)
d$x <- round(rnorm(n), 2)
d$tx <- rbinom(n, 1, 0.5)
d$w <- round(d$stratum * runif(n, 50, 150), 1)
d$y <- findInterval(0.7 * d$x + 0.5 * d$tx + d$effect + rlogis(n), c(-1, 0.3, 1.5))
# The subgroup lacks stratum 1, and one unit each of the strata 2 and 6.
d$in_subgroup <- as.integer(runif(n) < 0.7 & d$stratum != 1 & !(d$stratum %in% c(2, 6) & d$psu == 1))
d$single_stratum <- ifelse(d$stratum == 5 & d$psu == 4, 7, d$stratum)
d$effect <- NULL
write.csv(d, "survey_data.csv", row.names = FALSE, quote = FALSE)

d$f <- ordered(d$y)
options(survey.lonely.psu = "adjust")
nested <- svydesign(~psu, strata = ~stratum, weights = ~w, nest = TRUE, data = d)
designs <- list(
  nested = nested,
  subgroup = subset(nested, in_subgroup == 1),
  rows = svydesign(~1, strata = ~stratum, weights = ~w, data = d),
  single_unit = svydesign(~psu, strata = ~single_stratum, weights = ~w, nest = TRUE, data = d)
)
tabulate_fit <- function(name) {
  fit <- svyolr(f ~ x + tx, designs[[name]], control = list(reltol = 1e-15, maxit = 1000))
  order <- c(3:5, 1:2)  # the thresholds, and then the slopes
  data.frame(design = name, df = degf(designs[[name]]), estimate = coef(fit)[order], covariance = unname(vcov(fit)[order, order]))
}
write.csv(do.call(rbind, lapply(names(designs), tabulate_fit)), "survey_values.csv", row.names = FALSE, quote = FALSE)
