"""`output_prior`: logit calibration."""
