# The fewest bytes, at the largest loss: MLPs and attention too, 128 weights to a scale.
# Without data it calibrates on the model's own text, on a CPU too.
version: 1
format: int4
group_size: 128
scope: all
