"""Each form of input, good and bad."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tables_reference import BACKENDS, Reference, assert_close, assert_identical, build, sparse_batch, weights_of
from torch import tensor

from trainloop.embedding import SparseBatch, Table, checks
from trainloop.utils.id_lists import IdLists

TABLES = [Table("user", 9, 4, "mean"), Table("item", 4, 4), Table("seen", 6, 8, None)]
SINGLE = {"user": [[8], [0], [8]], "item": [[1], [3], [2]], "seen": [[5], [5], [0]]}
PAIRS = {"user": [[8, 1], [0, 0]], "item": [[1, 2], [3, 0]], "seen": [[5, 4], [3, 2]]}
RAGGED = {"user": [[8, 1, 1], [], [2]], "item": [[], [3], [0, 1]], "seen": [[5], [4, 4], []]}


def each(convert):
    return lambda lists: {name: convert(bags) for name, bags in lists.items()}


def flat(bags):
    return tensor([id_ for bag in bags for id_ in bag]), tensor([len(bag) for bag in bags])


def strided(lists):
    batch = sparse_batch(lists)
    return SparseBatch(batch.keys, batch.values.repeat_interleave(2)[::2], batch.lengths.repeat_interleave(2)[::2])


def read_only(bags):
    array = np.array(bags, dtype=">u2")
    array.flags.writeable = False
    return array


FORMS = {
    "1-D tensors": (SINGLE, each(lambda bags: tensor(bags).flatten())),
    "1-D int32": (SINGLE, each(lambda bags: tensor(bags, dtype=torch.int32).flatten())),
    "1-D uint8": (SINGLE, each(lambda bags: tensor(bags, dtype=torch.uint8).flatten())),
    "1-D arrays": (SINGLE, each(lambda bags: np.array(bags).ravel())),
    "flat lists": (SINGLE, each(lambda bags: [bag[0] for bag in bags])),
    "2-D tensors": (PAIRS, each(tensor)),
    "2-D transposed": (PAIRS, each(lambda bags: tensor(bags).T.contiguous().T)),
    "2-D read-only arrays": (PAIRS, each(read_only)),
    "2-D without ids": ({name: [[], []] for name in PAIRS}, each(tensor)),
    "lists": (RAGGED, dict),
    "lists of tensors": (RAGGED, each(lambda bags: [tensor(bag) for bag in bags])),
    "object arrays": (RAGGED, each(lambda bags: np.array([np.array(bag, int) for bag in bags], dtype=object))),
    "IdLists": (RAGGED, each(lambda bags: IdLists(*flat(bags)))),
    "values and lengths": (RAGGED, each(lambda bags: dict(zip(("values", "lengths"), flat(bags), strict=True)))),
    "a mix, and other keys": (
        {"user": SINGLE["user"], "item": [[0, 1]] * 3, "seen": RAGGED["seen"]},
        lambda lists: {
            "user": tensor([8, 0, 8]),
            "item": np.array(lists["item"]),
            "seen": lists["seen"],
            "y": object(),
        },
    ),
    "SparseBatch": (RAGGED, sparse_batch),
    "SparseBatch, strided": (RAGGED, strided),
    "SparseBatch, other keys": (RAGGED, lambda lists: sparse_batch({"other": [[-5]], **dict(reversed(lists.items()))})),
    "no samples": ({name: [] for name in PAIRS}, dict),
}


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_vectors(backend, form):
    lists, convert = FORMS[form]
    module, _ = build(backend, tables=TABLES)
    expected = Reference(TABLES, None, weights_of(module))(lists)
    assert_close(dict(module(convert(lists))), expected)
    assert_close(dict(module.to_torch()(convert(lists))), expected)


def test_keyed_jagged_tensors_are_read_as_they_are():
    jagged = pytest.importorskip("torchrec.sparse.jagged_tensor").KeyedJaggedTensor
    module, _ = build(tables=TABLES)
    even, uneven = sparse_batch(RAGGED), sparse_batch({**RAGGED, "item": [[2]]})
    weights, offsets = torch.rand(len(even.values)), torch.cat([tensor([0]), even.lengths.cumsum(0)])
    weighted = SparseBatch(even.keys, even.values, even.lengths, weights)
    assert_identical(dict(module(jagged(even.keys, even.values, weights, offsets=offsets))), dict(module(weighted)))
    variable = jagged(uneven.keys, uneven.values, lengths=uneven.lengths, stride_per_key_per_rank=[[3], [1], [3]])
    assert_identical(dict(module(variable)), dict(module(uneven)))


def test_a_data_frame_is_a_mapping_too():
    frame = pytest.importorskip("pandas").DataFrame({**RAGGED, "item": [1, 3, 2]}, index=[7, 5, 6])
    module, _ = build(tables=TABLES)
    assert_identical(dict(module(frame)), dict(module({**RAGGED, "item": [1, 3, 2]})))


def with_item(value):
    return {"user": tensor([1, 2]), "item": value, "seen": tensor([1, 2])}


def flat_batch(values=(0,) * 6, lengths=(1,) * 6, **more):
    return SparseBatch(["user", "item", "seen"], torch.as_tensor(values), torch.as_tensor(lengths), **more)


BAD = [
    (with_item(tensor([0, 4])), "'item': id 4 .* 4 rows"),
    (with_item(tensor([-1, 0])), "'item': id -1 .* 4 rows"),
    (with_item(tensor([0, 2**32 + 1])), f"'item': id {2**32 + 1} .* 4 rows"),
    (with_item([[0], [-(2**63)]]), "'item': id -9223372036854775808"),
    (with_item([[0], [2**70]]), "'item': ids must be 64-bit integers"),
    (with_item([[0], [1.5]]), "'item': ids must be 64-bit integers"),
    (with_item(["a", "b"]), "'item': ids must be 64-bit integers"),
    (with_item([[0], None]), "'item': ids must be 64-bit integers"),
    (with_item(np.array([0.0, 1.0])), "'item': ids must be .*integers"),
    (with_item(tensor([0.0, 1.0])), "'item': ids must be integers"),
    (with_item(tensor([True, False])), "'item': ids must be integers"),
    (with_item(torch.zeros(2, 1, 1, dtype=torch.int64)), "'item': ids must be 1-D or 2-D"),
    (with_item(tensor([0, 1], device="meta")), "'item': ids are on meta"),
    (with_item(tensor([0, 1]).to_sparse()), "'item': ids must be a plain dense tensor"),
    (with_item(None), "'item': ids must be a tensor"),
    (with_item(IdLists(tensor([0, 1]), tensor([3, -1]))), "'item': a sample has the length 3"),
    (
        {**with_item(IdLists(tensor([0, 1]), tensor([1, 0]))), "seen": IdLists(tensor([0, 1]), tensor([1, 2]))},
        "'item': the lengths add up to 1",
    ),
    ({"user": tensor([1]), "seen": tensor([1])}, "'item' is missing"),
    (flat_batch(values=[0, 0, 0, 4, 0, 0]), "'item': id 4 .* 4 rows"),
    (flat_batch(values=[0.0] * 6), "'item'.*must be integers"),
    (flat_batch(values=[[0] * 6]), "'item'.*must be 1-D"),
    (flat_batch(lengths=[1, 1, -1, 3, 1, 1]), "'item': a sample has the length -1"),
    (flat_batch(lengths=[1, 1, 2**63 - 1, 2**63 - 1, 3, 3]), "'item': a sample has the length"),
    (flat_batch(lengths=[1, 1, 1, 1, 1, 2]), "'item'.*add up to 7"),
    (flat_batch(lengths=[2, 2, 1, 1]), "'item'.*do not divide"),
    (flat_batch(batch_sizes=[2, 2, 3]), "'item'.*batch_sizes"),
    (flat_batch(batch_sizes=[4, -2, 4]), "'item'.*batch_sizes"),
    (flat_batch(weights=torch.ones(5)), "'item'.*weights"),
    (flat_batch(weights=torch.ones(6, 1)), "'item'.*weights"),
    (SparseBatch(["user", "item", "item", "seen"], tensor([0] * 4), tensor([1] * 4)), "'item' is used 2 times"),
    (tensor([0, 1]), "must be a SparseBatch"),
]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("batch", "message"), BAD, ids=[message for _, message in BAD])
def test_bad_input_names_the_feature_and_changes_nothing(backend, batch, message, monkeypatch):
    monkeypatch.setenv(
        "FBGEMM_TBE_BOUNDS_CHECK_MODE", "1"
    )  # This asks FBGEMM to rewrite bad ids, whatever it was told.
    module, optimizer = build(backend, tables=TABLES)
    before, printed = weights_of(module), repr(batch)
    with pytest.raises((ValueError, TypeError, IndexError, KeyError), match=message):
        module(batch)
    optimizer.step()
    assert_identical(weights_of(module), before)
    assert repr(batch) == printed


@settings(max_examples=300, deadline=None, derandomize=True, database=None)
@given(data=st.data(), size=st.integers(0, 3), dtype=st.sampled_from([torch.int32, torch.int64]))
def test_a_batch_is_accepted_just_when_it_is_sound(data, size, dtype):
    rows = (9, 4, 6)
    lengths = data.draw(st.lists(st.sampled_from([0, 1, 1, 1, 2, 2, -1]), min_size=3 * size, max_size=3 * size))
    count = max(sum(lengths) + data.draw(st.sampled_from([0, 0, 0, 0, 1, -1])), 0)
    values = data.draw(st.lists(st.sampled_from([*range(4)] * 4 + [-1, 4, 6, 9]), min_size=count, max_size=count))
    limits = [rows[bag // size] for bag, length in enumerate(lengths) for _ in range(length)]
    sound = min(lengths, default=0) >= 0 and len(limits) == count
    sound = sound and all(0 <= id_ < limit for id_, limit in zip(values, limits, strict=True))
    batch = flat_batch(tensor(values, dtype=dtype), tensor(lengths, dtype=dtype))

    # No public call takes the CPU through the check that CUDA uses.
    assert (checks.screen_with_torch(rows, batch.values, batch.lengths, size) is not None) == sound
    module, _ = build(tables=TABLES)
    if sound:
        assert module(batch).concatenated.shape == (size, 8)
    else:
        with pytest.raises((ValueError, IndexError), match="Feature"):
            module(batch)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("as_mapping", [False, True])
def test_the_input_may_be_reused_before_the_update(backend, as_mapping):
    module, optimizer = build(backend)
    before = module.weight("item").clone()
    batch = SparseBatch(["item"], tensor([1, 2]), tensor([1, 1]), torch.ones(2))
    out = module({"item": batch.values} if as_mapping else batch)
    for part in (batch.values, batch.lengths, batch.weights):
        part.fill_(10**9)
    out.concatenated.sum().backward()
    optimizer.step()
    assert_close(before - module.weight("item"), tensor([0, 0.1, 0.1, 0])[:, None].expand(4, 4))


def test_features_of_different_batch_sizes_are_not_concatenated():
    module, _ = build(tables=TABLES)
    assert module({**SINGLE, "seen": [[1]] * 7}).concatenated.shape == (3, 8)
    with pytest.raises(ValueError, match="'item': 1"):
        _ = module({**SINGLE, "item": [[1]]}).concatenated


def test_a_sparse_batch_knows_its_size_and_moves():
    batch = flat_batch(weights=torch.ones(6))
    assert (batch.batch_size, flat_batch(batch_sizes=[1, 2, 3]).batch_size) == (2, 1)
    moved = batch.to("meta", non_blocking=True)
    assert [part.is_meta for part in (moved.values, moved.lengths, moved.weights)] == [True] * 3
