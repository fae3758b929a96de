"""Step 2 of `compare`, calibrate: working out how much error a sound candidate may show.

`calibration` runs the step. `trials` reruns the reference on the kept samples with rounding: in
the simulated models that `simulator` runs, or else on rounded inputs. From those, `estimate`
and `own_noise` get the noise of numbers, and `rate_noise` and `detection_noise` that of the other
kinds. `defaults` stands in where nothing can be measured, and `limits` holds the results.
docs/verdict.md gives the reason for each constant.
"""
