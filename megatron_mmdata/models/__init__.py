"""Turns a micro-batch into what a model or a pretrain script reads."""
