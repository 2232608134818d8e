# Calibrated INT4 experts, held to a task as well as to data/held-out.txt.
# The limits are a start: set your own from a run that you trust.
version: 1
format: int4
scope: experts
calibration: data/calibration.txt
seq_len: 512
engine: [vllm, sglang]

eval_text: data/held-out.txt
eval_seq_len: 512
tasks: arithmetic
gates:
  max_kl: 0.1
  max_window_kl: 0.4
  max_task_drop: 10%

private: true
