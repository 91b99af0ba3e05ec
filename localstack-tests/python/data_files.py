"""Writes the Parquet fixtures of the import tests into the working directory, with pyarrow.

`job/` has the layout of a batch job's output, with one shard for each compression codec. `null.parquet` has a null id.
"""

import datetime
import decimal
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

ROWS_PER_SHARD = 1000
COMPRESSION_CODECS = ["snappy", "zstd", "gzip"]


def build_shard_table(shard_index: int) -> pa.Table:
    first_id = shard_index * ROWS_PER_SHARD
    row_ids = range(first_id, first_id + ROWS_PER_SHARD)
    return pa.table(
        {
            "id": pa.array(row_ids, pa.int64()),
            "name": [f"n{row_id}" for row_id in row_ids],
            "score": pa.array([0.1] * ROWS_PER_SHARD, pa.float32()),
            "price": [decimal.Decimal("1.50")] * ROWS_PER_SHARD,
            "day": [datetime.date(2027, 1, 2)] * ROWS_PER_SHARD,
            "tags": [["a", None]] * ROWS_PER_SHARD,
            "blob": [b"\xff\x00"] * ROWS_PER_SHARD,
            "whole": pa.array([decimal.Decimal(42)] * ROWS_PER_SHARD, pa.decimal128(38, 0)),
            "time": pa.array([1_000_001_000] * ROWS_PER_SHARD, pa.timestamp("ns")),
        }
    )


def main() -> None:
    output_directory = Path("job")
    output_directory.mkdir()
    (output_directory / "_SUCCESS").touch()
    for shard_index, compression in enumerate(COMPRESSION_CODECS):
        shard_directory = output_directory / f"shard={shard_index}"
        shard_directory.mkdir()
        pq.write_table(
            build_shard_table(shard_index),
            shard_directory / "part.parquet",
            compression=compression,
            row_group_size=300,
            use_deprecated_int96_timestamps=shard_index == 0,
        )
    pq.write_table(pa.table({"id": [1, None]}), "null.parquet")


if __name__ == "__main__":
    main()
