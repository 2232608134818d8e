"""Running calibration data through a model, a layer at a time, and solving each layer on the way."""
