"""Lookups and updates against a float64 reference."""

import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tables_reference import (
    BACKENDS,
    MIXED,
    RULES,
    Reference,
    assert_close,
    assert_identical,
    build,
    loss_of,
    needs_cuda,
    needs_fbgemm,
    random_lists,
    random_weights,
    sparse_batch,
    weights_of,
)

from trainloop.embedding import SGD, Adagrad, Adam, RowwiseAdagrad, SparseBatch, Table

PLACES = [
    *(pytest.param("numba", "cpu", rule, id=f"numba-{rule}") for rule in RULES),
    *(pytest.param("fbgemm", "cpu", rule, id=f"fbgemm-{rule}", marks=needs_fbgemm) for rule in RULES[:-1]),
    *(pytest.param("auto", "cuda", rule, id=f"cuda-{rule}", marks=[needs_fbgemm, needs_cuda]) for rule in RULES),
]


@st.composite
def table_lists(draw):
    return [
        Table(
            f"t{number}",
            draw(st.sampled_from([1, 2, 5, 40, 3000])),
            draw(st.sampled_from([4, 8])),
            draw(st.sampled_from(["sum", "mean", None])),
            [f"f{number}" + "x" * extra for extra in range(draw(st.integers(1, 3)))],
        )
        for number in range(draw(st.integers(1, 4)))
    ]


def train_beside_reference(backend, device, rule, tables, chance):
    """Three updates of random form: accumulated or not, weighted or not, clipped in each way or not."""
    module, optimizer = build(backend, rule, tables, device=device)
    reference = Reference(tables, rule, weights_of(module))
    for _ in range(3):
        for _ in range(chance.choice([1, 1, 3])):
            lists = random_lists(tables, chance.choice([0, 1, 6, lambda: chance.randint(0, 5)]), chance)
            lists = dict(chance.sample(list(lists.items()), len(lists))) if chance.random() < 0.3 else lists
            weights = random_weights(lists) if chance.random() < 0.5 else None
            out = module(sparse_batch(lists, weights, chance.choice([torch.int32, torch.int64])).to(device))
            expected = reference(lists, weights)
            assert_close(dict(out), expected)
            if weights is not None:
                gradients = [
                    torch.autograd.grad(loss_of(o), list(weights.values()), retain_graph=True) for o in (out, expected)
                ]
                assert_close(*gradients, tolerance=1e-4)
            (loss_of(out) + loss_of(expected)).backward()
            if chance.random() < 0.2:
                optimizer.clip_grad_value_(0.7)
                torch.nn.utils.clip_grad_value_(reference.weights.values(), 0.7)
            if chance.random() < 0.2:
                norm = torch.nn.utils.clip_grad_norm_(reference.weights.values(), 2.0)
                assert_close(optimizer.clip_grad_norm_(2.0), norm, tolerance=1e-4)
        with torch.no_grad():  # This must not count as an update.
            module(lists)
        optimizer.step()
        reference.step()
        assert_close(weights_of(module), reference.weights, tolerance=2e-4)
        with torch.no_grad():  # Start each update level, so that the tolerance need not allow for drift.
            for name, weight in reference.weights.items():
                weight.copy_(module.weight(name))


@pytest.mark.parametrize(("backend", "device", "rule"), PLACES)
@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(tables=table_lists(), seed=st.integers(0, 2**32))
def test_every_rule_matches_the_reference(backend, device, rule, tables, seed):
    train_beside_reference(backend, device, rule, tables, random.Random(seed))


@pytest.mark.parametrize(("dim", "rule"), [(1, RULES[3]), (3, RULES[5]), (261, RULES[3])])
def test_any_width_works(dim, rule):
    tables = [Table("a", 30, dim, "mean"), Table("b", 5, dim, None)]
    for seed in range(4):
        train_beside_reference("numba", "cpu", rule, tables, random.Random(seed))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("rule", "theirs"), [(SGD(0.1), torch.optim.SGD), (Adagrad(0.1, 1e-10), torch.optim.Adagrad)])
def test_tables_train_like_embedding_bag(backend, rule, theirs):
    module, optimizer = build(backend, rule, [Table("item", 20, 4, "mean")])
    bag = torch.nn.EmbeddingBag.from_pretrained(module.weight("item").clone(), freeze=False, mode="mean")
    bag_optimizer = theirs(bag.parameters(), lr=0.1)
    for ids in torch.randint(20, (5, 8, 3)):
        (module({"item": ids}).concatenated.exp().sum() + bag(ids).exp().sum()).backward()
        for each in (optimizer, bag_optimizer):
            each.step()
            each.zero_grad()
    assert_close(module.weight("item"), bag.weight)


def busy_run(backend, threads, dtype):
    """Enough work for all threads, with one table that takes most of it and so is split among them."""
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        tables = [Table("big", 50_000, 8), Table("small", 3, 8, "mean"), Table("each", 500, 8, None)]
        module, optimizer = build(backend, RowwiseAdagrad(0.1), tables, dtype=dtype)
        norms = []
        for _ in range(2):
            ids = {"big": (torch.rand(600, 50) ** 4 * 50_000).long(), "small": torch.randint(3, (600, 2))}
            out = module({**ids, "each": torch.randint(500, (600,))})
            torch.autograd.backward(list(out.values()), [vectors.detach() * 3 + 1 for vectors in out.values()])
            norms.append(optimizer.clip_grad_norm_(5.0))
            optimizer.step()
        return weights_of(module), norms, optimizer.state_dict()["tables"][0]["state"]
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize(
    ("backend", "dtype"),
    [("numba", torch.float32), ("numba", torch.bfloat16), pytest.param("fbgemm", torch.float32, marks=needs_fbgemm)],
)
def test_results_are_identical_for_any_number_of_threads(backend, dtype):
    alone = busy_run(backend, 1, dtype)
    for threads in (1, 2, 3, 7):
        assert_identical(busy_run(backend, threads, dtype), alone)


def test_threads_of_our_own_stand_in_where_torch_has_no_openmp(monkeypatch):
    alone = busy_run("numba", 1, torch.float32)
    monkeypatch.setattr("trainloop.embedding.native._openmp", lambda: (None, 0))
    assert_identical(busy_run("numba", 3, torch.float32), alone)


@needs_fbgemm
def test_the_back_ends_agree_on_a_busy_batch():
    assert_close(busy_run("numba", 2, torch.float32), busy_run("fbgemm", 2, torch.float32), tolerance=1e-4)


@pytest.mark.parametrize("stride", [1, 64, 4096])
def test_many_distinct_and_repeated_ids_are_summed_by_row(stride):
    module, optimizer = build(tables=[Table("item", 500 * stride, 4)], rule=SGD(1.0))
    ids, gradient = torch.randint(500, (3000,)) * stride, torch.randn(3000, 4)
    expected = module.weight("item").index_add(0, ids, -gradient)
    module({"item": ids}).concatenated.backward(gradient)
    optimizer.step()
    assert_close(module.weight("item"), expected)


@pytest.mark.parametrize(
    ("device", "dtype", "start", "change"),
    [
        ("cpu", torch.bfloat16, 1.0, 1e-4),
        ("cpu", torch.float16, 1.0, 2e-5),
        ("cpu", torch.float16, -(2.0**-16), 4e-9),
        pytest.param("cuda", torch.float16, 1.0, 2e-5, marks=[needs_cuda, needs_fbgemm]),
    ],
)
def test_16_bit_tables_keep_updates_far_below_their_precision(device, dtype, start, change):
    module, optimizer = build("auto", SGD(change), [Table("item", 2000, 8)], dtype=dtype, device=device)
    module.weight("item").fill_(start)
    for _ in range(100):
        module({"item": torch.arange(2000, device=device)}).concatenated.sum().backward()
        optimizer.step()
    moved = (start - module.weight("item").double()) / (100 * change)
    assert_close(moved.mean(0), torch.ones(8), tolerance=0.04)
    assert (torch.corrcoef(moved.T).cpu() - torch.eye(8)).abs().max() < 0.1


@pytest.mark.parametrize(("dtype", "rule"), [(torch.float16, RULES[5]), (torch.bfloat16, RULES[2])])
def test_16_bit_tables_round_the_float32_update_to_a_neighbour(dtype, rule):
    tables = [Table("item", 30, 8, "mean")]
    module, optimizer = build(rule=rule, tables=tables, dtype=dtype)
    reference, lists = Reference(tables, rule, weights_of(module)), random_lists(tables, 20, random.Random(0))
    out, expected = module(lists), reference(lists)
    assert out["item"].dtype == torch.float32
    assert_close(dict(out), expected)
    (loss_of(out) + loss_of(expected)).backward()
    optimizer.step()
    reference.step()
    torch.testing.assert_close(
        module.weight("item").double(), reference.weights["item"], rtol=torch.finfo(dtype).eps, atol=1e-6
    )
    assert {tensor.dtype for tensor in optimizer.state_dict()["tables"][0]["state"]["item"].values()} == {torch.float32}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_rounding_leaves_exact_and_non_finite_values_alone(dtype):
    module, optimizer = build(tables=[Table("item", 1, 8)], dtype=dtype)
    values = torch.tensor([[0, 1e-7, -3e-5, 0.3, -7, torch.inf, -torch.inf, torch.nan]], dtype=dtype)
    module.weight("item").copy_(values)
    for _ in range(20):
        module({"item": [0]}).concatenated.backward(torch.zeros(1, 8))
        optimizer.step()
    torch.testing.assert_close(module.weight("item"), values, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("backend", "rows", "dim"),
    [("numba", 2**31 + 5, 1), *(pytest.param("fbgemm", 2**bits + 5, 32, marks=needs_fbgemm) for bits in (25, 26))],
)
def test_tables_of_more_than_4_gib_or_2_to_the_31_elements(monkeypatch, backend, rows, dim):
    # Rows that are never written take no memory, so only the first values need to be skipped.
    monkeypatch.setattr("trainloop.embedding.store.initialise", lambda *_: None)
    module, optimizer = build(backend, RowwiseAdagrad(0.5), [Table("item", rows, dim)])
    batch = SparseBatch(["item"], torch.tensor([rows - 1, 4, rows - 1]), torch.tensor([1, 2]))
    module(batch).concatenated.sum().backward()
    optimizer.step()
    assert module(batch).concatenated.tolist() == [[-0.5] * dim, [-1.0] * dim]
    assert module.weight("item")[-2:].tolist() == [[0] * dim, [-0.5] * dim]
    assert optimizer.state_dict()["tables"][0]["state"]["item"]["sum"][[4, -1]].tolist() == [1, 4]


@pytest.mark.parametrize("backend", BACKENDS)
def test_concatenated_has_the_pooled_features_in_declared_order(backend):
    module, _ = build(backend, tables=MIXED)
    out = module(dict(reversed(random_lists(MIXED, 5, random.Random(1)).items())))
    assert list(out) == ["z", "a", "history", "target", "mean", "sum"]
    assert_identical(out.concatenated, torch.cat([out[name] for name in ("z", "a", "mean", "sum")], dim=1))


@needs_fbgemm
@pytest.mark.parametrize(
    "options",
    [
        {"rule": Adam(0.1)},
        {"tables": [Table("item", 4, 3)]},
        {"tables": [Table("item", 2**31, 4)]},
        {"dtype": torch.float16},
        {"dtype": torch.bfloat16},
    ],
)
def test_fbgemm_refuses_what_it_would_get_wrong_on_the_cpu(options):
    with pytest.raises(ValueError, match="backend='numba'"):
        build("fbgemm", **options)


@needs_fbgemm
def test_fbgemm_refuses_weight_decay_that_starts_later():
    module, optimizer = build("fbgemm", RowwiseAdagrad(0.1))
    optimizer.param_groups[0]["weight_decay"] = 0.1
    with pytest.raises(ValueError, match="weight decay"):
        module({"item": [0]})


@pytest.mark.parametrize(
    "declare",
    [
        lambda: Table("item", 0, 4),
        lambda: Table("item", 4, 2.5),
        lambda: Table("item", 4, 4, "max"),
        lambda: Table("item", 4, 4, features="abc"),
        lambda: build(tables=[Table("a", 4, 4), Table("a", 4, 4, features=["b"])]),
        lambda: build(tables=[Table("a", 4, 4), Table("b", 4, 4, features=["a"])]),
        lambda: build("fast"),
        lambda: build(dtype=torch.float64),
        lambda: build(device="meta"),
        lambda: build(rule=torch.optim.SGD),
        lambda: SGD(-1),
        lambda: Adagrad(0.1, eps=0),
        lambda: Adam(0.1, betas=(0.9, 1)),
        lambda: RowwiseAdagrad(0.1, weight_decay=float("nan")),
    ],
)
def test_bad_declarations_are_refused(declare):
    with pytest.raises((ValueError, TypeError), match=r"must|own name|not "):
        declare()
