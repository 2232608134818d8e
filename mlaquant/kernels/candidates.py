"""The scales that the search tries, and the cost that it minimises. Every kernel follows this.

A group's cost is the sum of importance[column] * (1 + EMPHASIS * w² / mean(w²)) * (w - rounded)².
The first candidate is round to nearest's, and a later one must cost strictly less.
"""

NVFP4_STEPS = (0, -1, 1, 2, 3, 4, 5, 6)
"""Steps along the E4M3 numbers. Four to six steps up put a block's largest weight near code 4, not 6."""

INT4_RATIOS = (1.0, 1.15, 1.12, 1.09, 1.06, 1.03, 0.97, 0.94)
"""Multiples of amax / 7.5. Smaller ones have less squared error, but lost to round to nearest on Granite."""

EMPHASIS = 0.3
"""Clipping a group's largest weights lowers its plain squared error, but costs more at the logits."""
