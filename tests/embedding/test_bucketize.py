"""`bucketize` against a reference in plain Python."""

import bisect

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tables_reference import needs_cuda, needs_fbgemm, sparse_batch
from torch import tensor

from trainloop.embedding import SparseBatch, bucketize

pytestmark = needs_fbgemm


def reference(lists, edges, buckets):
    """The bags of the result, as lists of (local id, place in the input, place in the bag)."""
    result = {
        (bucket, name, sample): [] for bucket in range(buckets) for name in lists for sample in range(len(lists[name]))
    }
    ids = [(name, sample, *item) for name in lists for sample, bag in enumerate(lists[name]) for item in enumerate(bag)]
    for place, (name, sample, position, id_) in enumerate(ids):
        bucket = bisect.bisect_right(edges[name], id_) - 1
        result[bucket, name, sample].append((id_ - edges[name][bucket], place, position))
    return list(result.values())


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
@settings(max_examples=200, deadline=None, derandomize=True, database=None)
@given(
    data=st.data(),
    buckets=st.integers(1, 4),
    uneven=st.booleans(),
    wide=st.booleans(),
    size=st.none() | st.integers(0, 3),
)
def test_bucketize_matches_the_reference(device, data, buckets, uneven, wide, size):
    lists, edges, blocks = {}, {}, {}
    for name in "abc"[: data.draw(st.integers(1, 3))]:
        blocks[name] = data.draw(st.sampled_from([1, 3, 10, 2**40]))
        steps = [
            data.draw(st.sampled_from([0, 2, blocks[name]])) if uneven else blocks[name] for _ in range(buckets - 1)
        ]
        edges[name] = tensor([0, *data.draw(st.permutations([*steps, blocks[name]]))]).cumsum(0).tolist()
        bag = st.lists(st.integers(0, min(edges[name][-1], 2**62 if wide else 2**31) - 1), max_size=4)
        lists[name] = data.draw(st.lists(bag, min_size=size or 0, max_size=4 if size is None else size))
    weights = {name: torch.rand(sum(map(len, bags)), requires_grad=True) for name, bags in lists.items()}
    batch = sparse_batch(lists, weights, torch.int64 if wide else torch.int32).to(device)

    result = bucketize(batch, buckets, **({"edges": edges} if uneven else {"block_sizes": blocks}), positions=True)
    bags = reference(lists, edges, buckets)
    ids, places, positions = ([item[field] for bag in bags for item in bag] for field in range(3))
    assert result.batch.keys == list(lists) * buckets
    assert result.batch.batch_sizes == (batch.batch_sizes and batch.batch_sizes * buckets)
    assert result.batch.lengths.tolist() == [len(bag) for bag in bags]
    assert (result.batch.values.tolist(), result.batch.values.dtype) == (ids, batch.values.dtype)
    assert result.positions.tolist() == positions
    assert result.permutation.argsort().tolist() == places
    assert result.batch.weights.tolist() == batch.weights[places].tolist()
    (gradient,) = torch.autograd.grad(
        result.batch.weights, batch.weights, torch.arange(len(ids), device=device).float()
    )
    assert gradient.tolist() == result.permutation.tolist()


def batch_of(values=(0, 5, 3), lengths=(1, 0, 0, 2), **more):
    return SparseBatch(["a", "b"], torch.as_tensor(values), torch.as_tensor(lengths), **more)


def test_strided_input_and_one_block_size_for_all():
    values, weights = tensor([0, 9, 5, 9, 3, 9])[::2], tensor([1.0, 9, 2, 9, 3, 9])[::2]
    for block_sizes in (3, tensor([3, 9, 3, 9])[::2]):
        batch, permutation, positions = bucketize(batch_of(values, weights=weights), 2, block_sizes)
        assert (batch.values.tolist(), batch.lengths.tolist()) == ([0, 2, 0], [1, 0, 0, 0, 0, 0, 0, 2])
        assert (batch.weights.tolist(), permutation.tolist(), positions) == ([1, 2, 3], [0, 1, 2], None)


@pytest.mark.parametrize(
    ("batch", "arguments", "message"),
    [
        (batch_of(values=[0, -1, 3]), {}, "'b': id -1"),
        (batch_of(values=[0, 6, 3]), {}, "'b': id 6"),
        (batch_of(values=[0, 6, 3], batch_sizes=[1, 3]), {}, "'b': id 6"),
        (batch_of(values=[0.0, 1, 2]), {}, "must be integers"),
        (batch_of(lengths=[1, 0, 2]), {}, "do not divide"),
        (batch_of(lengths=[1, 0, -1, 3]), {}, "'b': a sample has the length -1"),
        (batch_of(lengths=[1, 0, 1, 3]), {}, "add up to 5"),
        (batch_of(batch_sizes=[1, 2]), {}, "batch_sizes"),
        (batch_of(batch_sizes=[3, 3]), {}, "batch_sizes"),
        (batch_of(weights=torch.ones(2)), {}, "weights"),
        (batch_of(weights=torch.ones(3, 1)), {}, "weights"),
        (batch_of(), {"buckets": 0}, "buckets"),
        (batch_of(), {"block_sizes": [3, 0]}, "'b': the block size"),
        (batch_of(), {"block_sizes": 2**62}, "'a': the block size"),
        (batch_of(), {"block_sizes": {"a": 3}}, "an entry for each"),
        (batch_of(), {"block_sizes": None}, "either"),
        (batch_of(), {"block_sizes": None, "edges": [[0, 3, 6], [0, 6]]}, "'b': edges"),
        (batch_of(), {"block_sizes": None, "edges": [[0, 3, 6], [1, 3, 6]]}, "'b': edges"),
        (batch_of(), {"block_sizes": None, "edges": [[0, 3, 6], [0, 7, 6]]}, "'b': edges"),
        (batch_of(), {"block_sizes": None, "edges": [[0, 3, 6], [0, 2, 5]]}, "'b': id 5"),
        ({"a": [0]}, {}, "SparseBatch"),
    ],
)
def test_malformed_input_is_refused(batch, arguments, message):
    with pytest.raises((ValueError, TypeError, IndexError), match=message):
        bucketize(batch, **{"buckets": 2, "block_sizes": 3, **arguments})
