"""The stage `cost`: times one layer's work on packed rows, and fits `mm.Cost` to that.

The cost model counts multiplications, as if attention did them as fast as a matrix product. This says how far that is
from the truth. Half of the rows are fitted, and the other half judge the fit.
"""

import math
import statistics
import sys
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.functional import linear, scaled_dot_product_attention, silu

import megatron_mmdata as mm

from . import is_rehearsal, leave_incomplete

ROWS, REPEATS = 24, 5
MAX_ERROR = 0.15
"""A fitted model that misses a row's time by more than this has the wrong form."""

Floats = NDArray[np.float64]


class Layer(NamedTuple):
    hidden: int
    heads: int
    groups: int
    inner: int
    seq_length: int
    window: int

    @property
    def head(self) -> int:
        return self.hidden // self.heads

    def counted_pair_cost(self) -> float:
        """Returns what the cost model counts for one query and one key, in units of a token."""
        shape = {"hidden_size": self.hidden, "num_attention_heads": self.heads, "num_query_groups": self.groups}
        return mm.Cost.of_model(num_layers=1, ffn_hidden_size=self.inner, swiglu=True, **shape).pair


LLAMA_8B = Layer(hidden=4096, heads=32, groups=8, inner=14336, seq_length=32768, window=4096)
REHEARSED = Layer(hidden=32, heads=2, groups=1, inner=64, seq_length=256, window=32)


def draw_rows(seq_length: int) -> list[list[int]]:
    """Returns the lengths of each row's documents. The rows go from a hundred short ones to a single long one."""
    rng = np.random.default_rng(0)
    rows = []
    for median in np.geomspace(seq_length / 128, seq_length, ROWS - 1):
        lengths, room = [], seq_length
        while room:
            length = min(room, math.ceil(rng.lognormal(math.log(median), 0.7)))
            lengths.append(length)
            room -= length
        rows.append(lengths)
    return [*rows, [seq_length]]


def count_pairs(lengths: list[int], window: int) -> int:
    """Counts the keys of every query. A query sees itself, and at most `window` keys in all."""
    return sum(int(np.arange(1, length + 1).clip(max=window).sum()) for length in lengths)


def seconds_for(forward: Callable[[], torch.Tensor], leaves: list[torch.Tensor]) -> float:
    """Returns the median time of a forward and a backward pass, after one to warm up."""
    device = leaves[0].device
    gradient = torch.randn_like(forward())
    times = []
    for _ in range(1 + REPEATS):
        torch.get_device_module(device).synchronize(device)
        began = time.perf_counter()
        torch.autograd.grad(forward(), leaves, gradient)
        torch.get_device_module(device).synchronize(device)
        times.append(time.perf_counter() - began)
    return statistics.median(times[1:])


def random_leaf(device: torch.device, *shape: int, scale: float = 1.0) -> torch.Tensor:
    return (torch.randn(shape, device=device, dtype=torch.bfloat16) * scale).requires_grad_()


def time_products(layer: Layer, device: torch.device) -> float:
    """Times all of a layer but its attention and norms, on one row."""
    states = random_leaf(device, layer.seq_length, layer.hidden)
    shapes = [
        (layer.hidden + 2 * layer.groups * layer.head, layer.hidden),
        (layer.hidden, layer.hidden),
        (2 * layer.inner, layer.hidden),
        (layer.hidden, layer.inner),
    ]
    qkv, out, up, down = weights = [random_leaf(device, *shape, scale=shape[1] ** -0.5) for shape in shapes]

    def forward() -> torch.Tensor:
        queries = linear(states, qkv)[:, : layer.hidden]
        gate, values = linear(linear(queries, out), up).chunk(2, dim=1)
        return linear(silu(gate) * values, down)

    return seconds_for(forward, [states, *weights])


def packed_attention(qkv: list[torch.Tensor], starts: torch.Tensor, longest: int, window: int | None) -> torch.Tensor:
    from torch.nn.attention.varlen import varlen_attn

    query, key, value = qkv
    keys_before = -1 if window is None else window - 1
    output = varlen_attn(query, key, value, starts, starts, longest, longest, window_size=(keys_before, 0))
    assert isinstance(output, torch.Tensor)
    return output


def attention_by_document(qkv: list[torch.Tensor], lengths: list[int]) -> torch.Tensor:
    """Gives a rehearsal something to time, since `varlen_attn` has no kernel for a CPU."""
    documents = zip(*(tensor.transpose(0, 1).split(lengths, dim=1) for tensor in qkv), strict=True)
    return torch.cat([scaled_dot_product_attention(q, k, v, is_causal=True) for q, k, v in documents], dim=1)


def time_attention(layer: Layer, lengths: list[int], window: int | None, device: torch.device) -> float:
    # Each head has keys of its own. That is as many multiplications as in groups, and every version of torch takes it.
    qkv = [random_leaf(device, layer.seq_length, layer.heads, layer.head) for _ in range(3)]
    starts = torch.tensor([0, *lengths]).cumsum(0, dtype=torch.int32).to(device)
    if device.type == "cuda":
        return seconds_for(lambda: packed_attention(qkv, starts, max(lengths), window), qkv)
    # On the meta device, torch still checks the arguments of the real call.
    shapes = [torch.empty_like(tensor, device="meta", requires_grad=True) for tensor in qkv]
    torch.autograd.grad(packed_attention(shapes, starts.to("meta"), max(lengths), window).sum(), shapes)
    return seconds_for(lambda: attention_by_document(qkv, lengths), qkv)


def fit_pair_cost(pairs: Floats, seconds: Floats, seq_length: int) -> float:
    """Fits seconds = unit * (seq_length + cost * pairs) with the least relative error, and returns that cost."""
    terms = np.column_stack([np.ones_like(pairs), pairs / pairs.max()])
    for_tokens, for_most_pairs = np.linalg.lstsq(terms / seconds[:, None], np.ones_like(seconds), rcond=None)[0]
    return float((for_most_pairs / pairs.max()) / (for_tokens / seq_length))


def worst_error(pair_cost: float, pairs: Floats, seconds: Floats, seq_length: int) -> float:
    """Returns the largest relative error of a row's cost. Dealing only compares rows, so the unit is free."""
    ratios = (seq_length + pair_cost * pairs) / seconds
    return float(np.abs(ratios / np.median(ratios) - 1).max())


def fit_and_report(layer: Layer, window: int | None, products: float, device: torch.device) -> bool:
    """Returns whether the fitted cost predicts the rows that it has not seen."""
    rows = draw_rows(layer.seq_length)
    pairs = np.array([count_pairs(lengths, window or layer.seq_length) for lengths in rows], dtype=np.float64)
    seconds = products + np.array([time_attention(layer, lengths, window, device) for lengths in rows])
    counted = layer.counted_pair_cost()
    fitted = fit_pair_cost(pairs[::2], seconds[::2], layer.seq_length)
    counted_error = worst_error(counted, pairs[1::2], seconds[1::2], layer.seq_length)
    fitted_error = worst_error(fitted, pairs[1::2], seconds[1::2], layer.seq_length)

    field, kind = ("pair", "full attention") if window is None else ("window_pair", f"a window of {window:,}")
    print(f"With {kind}, a row takes {seconds.min() * 1e3:.1f} to {seconds.max() * 1e3:.1f} ms.")
    print(f"  counted: {field}={counted:.3e}, which misses a row by up to {counted_error:.1%}")
    print(f"  fitted:  {field}={fitted:.3e}, which misses a row by up to {fitted_error:.1%}")
    print(f"  The fitted cost is {fitted / counted:.2f} times the counted one.")
    for count, taken in zip(pairs, seconds, strict=True):
        print(f"{kind}: {count:.0f} pairs, {taken:.6f} s", file=sys.stderr)
    return fitted > 0 and fitted_error <= MAX_ERROR


def main() -> None:
    if torch.__version__ < "2.11":  # torch compares these as versions
        leave_incomplete(f"Timing packed attention needs torch 2.11 or later, and this is {torch.__version__}.")
    layer, device = (REHEARSED, torch.device("cpu")) if is_rehearsal() else (LLAMA_8B, torch.device("cuda", 0))
    torch.manual_seed(0)
    products = time_products(layer, device)
    print(f"{layer}, forward and backward in bf16.\nIts matrix products take {products * 1e3:.1f} ms for a row.")
    fits = [fit_and_report(layer, window, products, device) for window in (None, layer.window)]
    if not all(fits) and not is_rehearsal():
        sys.exit(f"No positive cost of a pair predicts these times within {MAX_ERROR:.0%}.")


if __name__ == "__main__":
    main()
