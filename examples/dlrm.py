"""Trains a DLRM on Criteo's click logs, or on generated clicks. Run it with python or with torchrun.

A file may be Criteo's own headerless TSV, a CSV with a header (either may be gzipped), or Parquet. Its columns are
the label, 13 counts and 26 categories: in this order, or named label, I1 to I13 and C1 to C26.
It is held in memory, at 160 bytes a row.
"""

import argparse
import zlib
from itertools import pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet
import torch
from torch import nn
from torchmetrics.classification import BinaryAUROC

from trainloop import AutoUnit, Batches, fit
from trainloop.callbacks import Checkpointer, TQDMProgressBar
from trainloop.embedding import EmbeddingTables, FusedOptimizer, RowwiseAdagrad, Table
from trainloop.utils.distributed import init_from_env, rank

COUNTS = [f"I{number}" for number in range(1, 14)]
CATEGORIES = [f"C{number}" for number in range(1, 27)]
COLUMNS = ["label", *COUNTS, *CATEGORIES]


def read_blocks(path):
    """The file's rows as Arrow batches, under the file's own column names."""
    suffix = Path(path.lower().removesuffix(".gz")).suffix
    if suffix == ".parquet":
        yield from pyarrow.parquet.ParquetFile(path).iter_batches()
        return
    parsing = pyarrow.csv.ParseOptions(
        delimiter="," if suffix == ".csv" else "\t",
        invalid_row_handler=lambda row: "error" if row.text.strip() else "skip",
    )
    # One thread, since only then does Arrow's message about a ragged row give its number.
    first_row = pyarrow.csv.open_csv(path, pyarrow.csv.ReadOptions(use_threads=False), parsing).schema.names
    has_header = not any(cell.strip().isdigit() for cell in first_row)
    names = first_row if has_header else COLUMNS
    yield from pyarrow.csv.open_csv(
        path,
        pyarrow.csv.ReadOptions(column_names=None if has_header else names, use_threads=False, block_size=16 << 20),
        parsing,
        # All as text: a hash such as 12e45678 is no number.
        pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), strings_can_be_null=True),
    )


def criteo_columns(block):
    """The 40 columns as trimmed text: by name if the file has Criteo's names, and otherwise in its order."""
    names = [name.strip().lower() for name in block.schema.names]
    if all(name.lower() in names for name in COLUMNS):
        block = block.select([names.index(name.lower()) for name in COLUMNS])
    if block.num_columns != len(COLUMNS):
        raise ValueError(f"it has {block.num_columns} columns, and they are not named label, I1 to I13 and C1 to C26")
    texts = [pc.utf8_trim_whitespace(column.cast(pa.string())) for column in block.columns]
    block = pa.record_batch([pc.if_else(pc.equal(text, ""), None, text) for text in texts], COLUMNS)
    # Rows of empty cells are what spreadsheets make of blank lines.
    return block.filter(pa.array(np.any([column.is_valid() for column in block.columns], axis=0), pa.bool_()))


def numbers(column):
    return column.cast(pa.float64()).to_numpy(zero_copy_only=False)


def hashed(column, rows):
    """Row 0 stands for a missing value. CRC-32 is the same in every process, which Python's hash is not."""
    encoded = column.dictionary_encode()
    ids = [1 + zlib.crc32(text.encode()) % (rows - 1) for text in encoded.dictionary.to_pylist()]
    return pa.array(ids, pa.int32()).take(encoded.indices).fill_null(0).to_numpy()


def encode(block, rows):
    label, counts = numbers(block["label"]), np.stack([numbers(block[name]) for name in COUNTS], axis=1)
    if not np.isin(label, (0, 1)).all():
        raise ValueError(f"a label is {label[~np.isin(label, (0, 1))][0]}, not 0 or 1")
    ids = {name: hashed(block[name], rows) for name in CATEGORIES}
    return {"label": np.float32(label), "counts": np.float32(np.log1p(np.nan_to_num(counts).clip(0))), **ids}


def load_clicks(path, rows):
    try:
        parts = [encode(criteo_columns(block), rows) for block in read_blocks(path)]
        if sum(len(part["label"]) for part in parts) < 10:
            raise ValueError("it has fewer than 10 rows")
    except (OSError, ValueError, pa.ArrowException) as error:
        raise SystemExit(
            f"Cannot read {path}: {str(error)!r}. Each row needs a label, 13 counts and 26 categories, in UTF-8, "
            "separated by commas in a .csv file and by tabs otherwise. Row numbers leave out blank lines."
        ) from None
    return {name: np.concatenate([part.pop(name) for part in parts]) for name in list(parts[0])}


def generate_clicks(samples, rows):
    """Clicks that depend on two counts and on a hidden score for each id of four categories."""
    random = np.random.default_rng(0)
    counts = np.log1p(random.geometric(0.2, (samples, len(COUNTS)))).astype("float32")
    ids = {name: (random.zipf(1.2, samples) * 7919 % rows).astype("int32") for name in CATEGORIES}
    logits = counts[:, 0] - counts[:, 1] - 1 + sum(random.normal(size=rows)[ids[name]] for name in CATEGORIES[:4])
    return {"label": (random.logistic(size=samples) < logits).astype("float32"), "counts": counts, **ids}


def mlp(*widths):
    return nn.Sequential(*(layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())))


class DLRM(nn.Module):
    """The counts become one more vector beside the categories', and the top sees the dot product of each pair."""

    def __init__(self, rows, width, backend="auto", device=None):
        super().__init__()
        tables = [Table(name, rows, width) for name in CATEGORIES]
        self.tables = EmbeddingTables(tables, RowwiseAdagrad(lr=0.02), backend=backend, device=device)
        vectors = len(CATEGORIES) + 1
        left, right = torch.triu_indices(vectors, vectors, offset=1)
        self.register_buffer("pairs", left * vectors + right, persistent=False)
        self.bottom = mlp(len(COUNTS), 64, width)
        self.top = nn.Sequential(mlp(width + len(self.pairs), 128, 64), nn.Linear(64, 1))

    def forward(self, batch):
        dense = self.bottom(batch["counts"])
        vectors = torch.cat([dense, self.tables(batch).concatenated], 1).unflatten(1, (-1, dense.shape[1]))
        products = (vectors @ vectors.mT).flatten(1).index_select(1, self.pairs)
        return self.top(torch.cat([dense, products], 1)).squeeze(1)


class ClickThrough(AutoUnit):
    def __init__(self, model, device):
        super().__init__(module=model, device=device)
        self.auc = BinaryAUROC().to(device)

    def compute_loss(self, state, data):
        logits = self.module(data)
        return nn.functional.binary_cross_entropy_with_logits(logits, data["label"]), logits

    def configure_optimizers_and_lr_scheduler(self, module):
        return FusedOptimizer(module, torch.optim.Adam(module.parameters(), lr=0.003)), None

    def on_eval_step_end(self, state, data, step, loss, outputs):
        self.auc.update(outputs.sigmoid(), data["label"].int())
        state.log("auc", self.auc)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("path", nargs="?", help="click logs; the last tenth is held out")
    parser.add_argument("--samples", type=int, default=200_000, help="how many clicks to generate without a path")
    parser.add_argument("--rows", type=int, default=100_000, help="the rows of each table")
    parser.add_argument("--width", type=int, default=16, help="the width of each table")
    parser.add_argument("--batch-size", type=int, default=1024, help="over all ranks")
    parser.add_argument("--epochs", type=int, default=1, help="passes over the training rows")
    parser.add_argument("--backend", choices=["auto", "numba", "fbgemm"], default="auto", help="of the tables")
    parser.add_argument("--checkpoints", help="a folder or URL to save in and resume from")
    arguments = parser.parse_args()

    device, rows = init_from_env(), arguments.rows
    clicks = load_clicks(arguments.path, rows) if arguments.path else generate_clicks(arguments.samples, rows)
    cut = len(clicks["label"]) * 9 // 10

    torch.manual_seed(0)
    result = fit(
        ClickThrough(DLRM(rows, arguments.width, arguments.backend, device), device),
        Batches({name: column[:cut] for name, column in clicks.items()}, arguments.batch_size, shuffle=True),
        Batches({name: column[cut:] for name, column in clicks.items()}, 4 * arguments.batch_size),
        max_epochs=arguments.epochs,
        callbacks=[TQDMProgressBar(), *([Checkpointer(arguments.checkpoints)] if arguments.checkpoints else [])],
    )
    if rank() == 0:
        print(f"validation AUC {result.metrics['eval/auc']:.4f}, loss {result.metrics['eval/loss']:.4f}")


if __name__ == "__main__":
    main()
