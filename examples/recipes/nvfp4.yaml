# NVFP4 experts, published only if the loss on data/held-out.txt stays within these limits.
# It names no data, so a GPU calibrates on the model's own text and a CPU does not. Set calibration to self or none to
# have the same method on both.
# The limits are a start: set your own from a run that you trust.
version: 1
format: nvfp4a16
scope: experts
engine: [vllm, sglang]

eval_text: data/held-out.txt
eval_seq_len: 512
gates:
  max_kl: 0.15
  max_window_kl: 0.5
  min_top1: 75%

private: true
