# INT4 experts for KTransformers' RAWINT4 CPU kernels. Refuses a model that it cannot load.
version: 1
format: int4
group_size: 32
scope: experts
engine: ktransformers
