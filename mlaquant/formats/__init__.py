"""Number formats: how NVFP4, INT4, MXFP4 and FP8 values are encoded and decoded."""
