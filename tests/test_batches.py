import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from trainloop import Batches


def values(batches, name="row"):
    return [batch[name].tolist() for batch in batches]


@given(
    st.lists(st.lists(st.integers(0, 99), max_size=4), min_size=1, max_size=30),
    st.integers(1, 9),
    st.booleans(),
    st.booleans(),
)
def test_each_row_comes_once_and_whole(lists, size, shuffle, drop_last):
    rows = np.arange(len(lists))
    columns = {"row": rows, "ids": lists, "matrix": torch.tensor(rows)[:, None] * torch.tensor([1, 2])}
    batches = Batches(columns, size, shuffle=shuffle, drop_last=drop_last)
    served = list(batches)
    order = [row for batch in values(served) for row in batch]
    assert len(served) == len(batches)
    assert len(set(order)) == len(order) == len(rows) - drop_last * (len(rows) % size)
    assert shuffle or order == sorted(order)
    assert [ids for batch in values(served, "ids") for ids in batch] == [lists[row] for row in order]
    assert [pair for batch in values(served, "matrix") for pair in batch] == [[row, 2 * row] for row in order]


def test_the_order_depends_on_the_seed_and_the_epoch_alone():
    first, same, other = (Batches({"row": range(40)}, 8, shuffle=True, seed=seed) for seed in (1, 1, 2))
    before = torch.get_rng_state()
    epochs = [values(first), values(first)]
    same.set_epoch(1)
    assert epochs[0] != epochs[1] == values(same) != values(other) != epochs[0]
    assert torch.equal(before, torch.get_rng_state())


@pytest.mark.parametrize("taken", range(6))
def test_it_resumes_from_its_state(taken):
    first, second = (Batches({"row": range(10)}, 2, shuffle=True) for _ in range(2))
    iterator = iter(first)
    for _ in range(taken):
        next(iterator)
    second.load_state_dict(first.state_dict())
    assert [values(second), values(second)] == [values(iterator), values(first)]


def test_a_place_in_other_data_is_refused():
    batches = Batches({"row": range(10)}, 2)
    next(iter(batches))
    with pytest.raises(ValueError, match="batch_size was 2 and is 3"):
        Batches({"row": range(10)}, 3).load_state_dict(batches.state_dict())


def test_a_data_frame_with_all_kinds_of_column():
    frame = pd.DataFrame(
        {
            "number": np.float32([1, 2, 3]),
            "nullable": pd.array([4, 5, 6], dtype="Int64"),
            "category": pd.Categorical([7, 8, 7]),
            "flag": [True, False, True],
            "name": ["a", "=b", None],
            "tags": [np.array([1, 2]), np.array([]), np.array([3])],
            "vector": [np.float32([1, 2]), np.float32([3, 4]), np.float32([5, 6])],
        },
        index=[9, 3, 5],
    )
    (batch,) = Batches(frame.iloc[::-1], 3)
    assert batch["name"][1:].tolist() == ["=b", "a"]
    assert {name: column.tolist() for name, column in batch.items() if name != "name"} == {
        "number": [3, 2, 1],
        "nullable": [6, 5, 4],
        "category": [7, 8, 7],
        "flag": [True, False, True],
        "tags": [[3], [], [1, 2]],
        "vector": [[5, 6], [3, 4], [1, 2]],
    }
    assert batch["number"].dtype == batch["vector"].dtype == torch.float32


@pytest.mark.filterwarnings("error")
def test_a_batch_is_a_copy_also_of_a_read_only_memory_map(tmp_path):
    np.save(tmp_path / "x.npy", np.arange(6).reshape(3, 2))
    half = torch.ones(3, dtype=torch.bfloat16)
    batches = Batches({"x": np.load(tmp_path / "x.npy", mmap_mode="r"), "half": half}, 2)
    for batch in batches:
        batch["x"].zero_()
        batch["half"].zero_()
    assert values(batches, "x") == [[[0, 1], [2, 3]], [[4, 5]]]
    assert half.all()


@pytest.mark.parametrize(
    ("columns", "size", "message"),
    [
        ({"a": [1, 2], "b": [1]}, 1, "same number of rows.*'b': 1"),
        ({"a": [[1], None]}, 1, "'a' holds lists, but row 1 is None"),
        ({"a": [["x"], ["y"]]}, 1, "Map text to ids"),
        ({"a": torch.tensor(1)}, 1, "'a' must have one entry for each row"),
        (torch.zeros(3), 1, "mapping"),
        ({}, 1, "mapping"),
        ({"a": [1]}, 0, "batch_size"),
    ],
)
def test_bad_columns_are_refused(columns, size, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Batches(columns, size)
