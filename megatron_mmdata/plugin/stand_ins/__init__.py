"""Stand-ins that let real Megatron run where CUDA or Transformer Engine is missing.

cuda.py stands in for CUDA, in the demo and in dry runs. engine.py stands in for Transformer Engine, in those and on a
GPU that lacks it. Neither needs the other. They replace only what is missing, and refuse what the real thing refuses.
"""
