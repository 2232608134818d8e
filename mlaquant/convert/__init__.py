"""Writing one checkpoint from another: plans, the layer loop and resuming."""
