"""How a job's steps are dealt to its ranks: as evenly as leaves the gradient the same."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ..plan.cost import Cost
from ..plan.dealer import Dealing
from ..plan.steps import Steps
from ..recipe.topology import Topology
from .job import Job
from .megatron import batch_sizes


def dealing_of(
    job: Job, model: Mapping[str, Any], topology: Topology, consumed: int, iteration: int, rows: int | None
) -> Dealing | None:
    """None if the steps are not known. `model` has its shape, and `rows` are those of the whole run."""
    sizes = batch_sizes(job, consumed, (job.train_iters or 0) - iteration, rows or 0)
    if not sizes or any(size % (topology.dp_size * job.micro_batch_size) for size in sizes.values()):
        return None
    cost = Cost.of_model(model) if model.get("hidden_size") and model.get("num_attention_heads") else Cost()
    return Dealing(
        steps=Steps(consumed, sizes),
        dp_size=topology.dp_size,
        micro_batch_size=job.micro_batch_size,
        cost=cost if job.mmdata_media_cost is None else replace(cost, media_token=job.mmdata_media_cost),
        moves=moves_of(job)[0],
    )


def moves_of(job: Job) -> tuple[str, str]:
    """What may move, and why no more."""
    kinds = job.moe_router_load_balancing_type
    if job.mmdata_no_balance:
        return "nothing", "`--mmdata-no-balance` is given"
    if job.scheduler:
        return "nothing", "Megatron's scheduler deals their documents"
    if job.num_experts and "global_aux_loss" in kinds:
        return "nothing", "`global_aux_loss` depends on the order of the micro-batches"
    if job.num_experts or job.mtp_num_layers:
        return "micro_batches", f"{'the MoE router' if job.num_experts else 'MTP'} has a loss for each"
    if not job.calculate_per_token_loss:
        return "micro_batches", "without `--calculate-per-token-loss` the loss is a mean over each"
    return "rows", ""


def described(job: Job) -> str:
    moves, cause = moves_of(job)
    if moves == "nothing":
        return f"rows go to the ranks in order, as {cause}"
    whole = f". Micro-batches stay whole, as {cause}" if moves == "micro_batches" and job.micro_batch_size > 1 else ""
    return f"each step's rows are dealt to the ranks by cost{whole}"
