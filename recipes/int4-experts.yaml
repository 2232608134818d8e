# Routed experts in the INT4 variant that every engine accepts.
version: 1
format: int4
group_size: 32
scope: experts
