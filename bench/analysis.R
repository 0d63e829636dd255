# The steps of analysis.py in R: Rscript analysis.R SMALL.csv LARGE.csv
#
# The output is the total seconds, excluding the loading of the packages and the data.

suppressMessages({
  library(rms)
  library(ordinal)
  library(VGAM)
})
options(warn = -1)

read_frame <- function(path) transform(read.csv(path), y = ordered(y), site = factor(site))

paths <- commandArgs(trailingOnly = TRUE)
small <- read_frame(paths[1])
large <- read_frame(paths[2])
small$top <- small$y == max(small$y) & small$age > 68
cutpoint_count <- nlevels(small$y) - 1
scored_constraints <- list(
  `(Intercept)` = diag(cutpoint_count),
  tx = cbind(1, seq_len(cutpoint_count) - 1),
  age = cbind(rep(1, cutpoint_count))
)

timing <- system.time(capture.output({
  summary(clm(y ~ tx, data = small))
  adjusted <- clm(y ~ tx + age + sex, data = small)
  summary(adjusted)
  drop1(adjusted, test = "Chisq")
  nominal_test(adjusted)
  confint(adjusted)
  predict(adjusted, transform(small, tx = 0), se.fit = TRUE)
  predict(adjusted, transform(small, tx = 1), se.fit = TRUE)
  print(orm(y ~ tx * rcs(age, 4) + sex + region, data = small))
  summary(clm(y ~ age + region, nominal = ~tx, data = small))
  summary(vglm(y ~ tx + age, cumulative, small, constraints = scored_constraints))
  summary(clm(y ~ tx + age + sex, data = small, link = "probit"))
  summary(clm(y ~ tx + age, scale = ~tx, data = small))
  summary(clmm(y ~ tx + age + (1 | site), data = small, nAGQ = 9))
  summary(clm(y ~ tx + age + top, data = small))
  other <- clm(y ~ tx + age + sex, data = large)
  summary(other)
  nominal_test(other)
}))
cat(timing[["elapsed"]], "\n")
