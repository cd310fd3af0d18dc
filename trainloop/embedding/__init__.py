"""Embedding tables whose lookup and update run as fused kernels, yet behave like ``nn.EmbeddingBag``."""

from trainloop.embedding.buckets import Bucketized, bucketize
from trainloop.embedding.optimizer import FusedOptimizer
from trainloop.embedding.output import Embeddings
from trainloop.embedding.rules import SGD, Adagrad, Adam, RowwiseAdagrad
from trainloop.embedding.sparse_batch import SparseBatch
from trainloop.embedding.table import Table
from trainloop.embedding.tables import EmbeddingTables

__all__ = [
    "SGD",
    "Adagrad",
    "Adam",
    "Bucketized",
    "EmbeddingTables",
    "Embeddings",
    "FusedOptimizer",
    "RowwiseAdagrad",
    "SparseBatch",
    "Table",
    "bucketize",
]
