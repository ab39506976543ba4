"""Ten calibrations: how long they take and how well they agree."""

import os
import tempfile
import time
from unittest import mock

import precision_select as ps

from .harness import print_table


def main() -> None:
    records, seconds = [], []
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, PRECISION_SELECT_CACHE=folder):
        for _ in range(10):
            start = time.perf_counter()
            records.append(ps.calibrate())
            seconds.append(time.perf_counter() - start)
    figures = {name: [record["rates"][name] for record in records] for name in records[0]["rates"]}
    figures["f16_f16 over f16_f32"] = [record["rates"]["f16_f16"] / record["rates"]["f16_f32"] for record in records]
    figures["seconds"] = seconds
    rows = [[f"`{name}`", f"{min(values):.4g}", f"{max(values):.4g}"] for name, values in figures.items()]
    penalties = sum(record["f32_accumulate_penalty"] for record in records)
    print_table(f"Calibration: {penalties} runs of 10 found a penalty", ["Figure", "Least", "Most"], rows)


if __name__ == "__main__":
    main()
