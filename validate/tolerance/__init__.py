"""Step 2 of `compare`, calibrate: working out how much error a sound candidate may show.

`calibration` runs the step. It gets an output's `noise` either from `simulated_errors`, through
`estimate`, or from `defaults`, and scales it to the precision from `judged_precision`. `limits`
turns noise into the tolerance of each check. docs/verdict.md gives the reason for each constant.
"""
