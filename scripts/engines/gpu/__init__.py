"""The engines' own GPU kernels, built from source and run on our outputs. No engine needs to be installed."""
