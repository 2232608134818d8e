"""Text that a model writes itself, to be calibrated or measured on."""
