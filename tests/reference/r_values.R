# Writes r_values.json: a synthetic data set, and R's analysis of it and of the cisplatin counts, with ppojax's signs.
# Run in this folder: Rscript r_values.R
suppressMessages({library(rms); library(ordinal); library(jsonlite)})
set.seed(1)
n <- 160
d <- data.frame(x = round(rnorm(n), 3), tx = rep(0:1, n / 2), g = sample(c("a", "b", "c"), n, TRUE),
                site = sample(20, n, TRUE), base = round(rnorm(n, sd = 0.5), 3))
d$score <- round(0.8 * d$x + 0.6 * d$tx + 0.5 * (d$g == "c") + d$base + rlogis(n), 4)
d$y <- as.integer(cut(d$score, c(-Inf, -1, 0.2, 1.2, 2.4, Inf)))
d$f <- ordered(d$y)
tight <- list(gradTol = 1e-10)
at <- data.frame(x = 0.5, tx = 0:1, g = "b")

figures <- function(m) list(loglik = as.numeric(logLik(m)), estimates = unname(coef(m)), se = unname(sqrt(diag(vcov(m)))))
links <- sapply(c("logit", "probit", "cloglog", "loglog"), simplify = FALSE,
                function(link) figures(clm(f ~ x + tx + g, data = d, link = link, control = tight)))
po <- clm(f ~ x + tx + g, data = d, control = tight)
ppo <- clm(f ~ x + g, nominal = ~ tx, data = d, control = tight)
predicted <- function(m) lapply(predict(m, at, se.fit = TRUE, interval = TRUE), function(v) as.vector(t(v)))

brant <- function(columns) {
  X <- model.matrix(~ x + tx + g, d)
  fits <- lapply(1:4, function(k) glm.fit(X, d$y > k, family = binomial(), control = list(epsilon = 1e-14)))
  bread <- lapply(fits, function(m) solve(crossprod(X, X * m$fitted.values * (1 - m$fitted.values))))
  block <- function(j, k) {
    w <- fits[[max(j, k)]]$fitted.values * (1 - fits[[min(j, k)]]$fitted.values)
    (bread[[j]] %*% crossprod(X, X * w) %*% bread[[k]])[columns, columns, drop = FALSE]
  }
  V <- do.call(rbind, lapply(1:4, function(j) do.call(cbind, lapply(1:4, function(k) block(j, k)))))
  C <- kronecker(diff(diag(4)), diag(length(columns)))
  b <- C %*% unlist(lapply(fits, function(m) m$coefficients[columns]))
  drop(t(b) %*% solve(C %*% V %*% t(C), b))
}

m <- orm(y ~ x + tx + g, data = d, x = TRUE, y = TRUE, eps = 1e-10)
continuous <- orm(score ~ x + tx + g, data = d, eps = 1e-10)
slopes <- c("x", "tx", "g=b", "g=c")
slope_se <- function(fit) unname(sqrt(diag(as.matrix(vcov(fit)))[slopes]))
mean_at <- Mean(continuous)(predict(continuous, at), X = predict(continuous, at, type = "x"), conf.int = 0.95)
stats <- function(fit) as.list(fit$stats)
cisplatin <- data.frame(tx = rep(0:1, c(161, 58)), y = rep(rep(0:5, 2), c(43, 39, 13, 22, 15, 29, 7, 7, 3, 12, 15, 14)))

write_json(auto_unbox = TRUE, digits = 12, dataframe = "columns", path = "r_values.json", list(
  versions = list(R = R.version.string, rms = format(packageVersion("rms")), ordinal = format(packageVersion("ordinal"))),
  data = d[c("y", "score", "x", "tx", "g", "site", "base")],
  links = links,
  offset = figures(clm(f ~ x + tx + offset(base), data = d, control = tight)),
  interaction = figures(clm(f ~ x * tx, data = d, control = tight)),
  ppo = figures(ppo),
  po_probabilities = predicted(po),
  ppo_probabilities = predicted(ppo),
  profile = unname(confint(po)),
  lr = drop1(po, test = "Chisq")$LRT[-1],
  wald = unname(anova(m)[, "Chi-Square"]),
  po_lr_tx = 2 * as.numeric(logLik(ppo) - logLik(po)),
  brant = list(brant(2), brant(3), brant(4:5), brant(2:5)),
  sandwich_se = slope_se(robcov(m)),
  cluster_se = slope_se(robcov(m, d$site)),
  stats = stats(m),
  continuous = list(beta = unname(coef(continuous)[slopes]), se = slope_se(continuous), stats = stats(continuous),
                    mean = as.vector(mean_at), mean_lower = as.vector(attr(mean_at, "limits")$lower)),
  wilcoxon_p = wilcox.test(y ~ tx, d, exact = FALSE, correct = FALSE)$p.value,
  cisplatin_stats = stats(orm(y ~ tx, data = cisplatin, eps = 1e-10))
))
