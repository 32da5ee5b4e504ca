"""The dataset provider and its flags. Nothing outside this package imports `megatron.training`."""
