import tracemalloc

import numpy as np
import pytest

from precision_select.cli.trial.answers import compare_outputs


@pytest.fixture
def compared(tmp_path):
    def compare(plain, other, again=None, tolerance=1e-3):
        paths = [tmp_path / name for name in "abc"]
        for path, content in zip(paths, (plain, plain if again is None else again, other), strict=True):
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        counts, (answers,) = compare_outputs(paths[:2], paths[2:], tolerance)
        answers.passes = not answers.failure and not (answers.largest and answers.largest.excess > 1)
        return counts, answers

    return compare


@pytest.mark.parametrize(
    ("plain", "other", "passes"),
    [
        ("loss 1.00000", "loss 1.00090", True),
        ("loss 1.00000", "loss 1.00110", False),
        ("acc 0.97", "acc 0.98", True),
        ("acc 0.97", "acc 0.99", False),
        ("0.5", "0.54321", False),
        ("1.2e+05", "1.3e+05", True),
        ("residual 1e-07", "residual 3.21e-07", True),
        ("residual 0.0", "residual -8e-06", True),
        ("residual 1.0e-07", "residual 3.0e-04", False),
        ("label 7", "label 8", False),
        ("count 100000", "count 100001", True),
        ("total 1,234.50", "total 1,234.90", True),
        ("1,234,5.0", "1,235,5.0", False),
        ("(1.5+1e-09j)", "(1.5-2e-09j)", True),
        ("x=5 s=3", "x=6 s=3", False),
        ("max 3.25 min 0.1", "max 4.25 min 0.1", False),
        ("mean 2.50 std 1", "mean 2.70 std 1", False),
        ("nan inf 1.5", "nan inf 1.5", True),
        ("1e308", "-1e308", False),
        ("\x1b[32m1.000\x1b[0m at 0x7f3a", "\x1b[31m1.001\x1b[0m at 0x55bc", True),
        ("value\t1.5\r\n", "value 1.5\n\n", True),
        ("10%\r50%\rdone 2.5\n", "70%\rdone 2.5\n", True),
        (b"\xff\xfe caf\xe9 1.25", b"\xff\xfe caf\xe9 1.35", False),
        ("x 1.2500\n".encode("utf-16"), "x 1.2501\n".encode("utf-16"), True),
    ],
)
def test_what_counts_as_the_same_answer(compared, plain, other, passes):
    counts, answers = compared(plain, other)
    assert answers.passes == passes and counts.compared and not answers.failure


def test_a_tight_tolerance_is_not_hidden_by_the_floor(compared):
    assert not compared("1.000001000", "1.000002000", tolerance=1e-9)[1].passes
    assert compared("residual 1.0e-07", "residual 3.0e-07", tolerance=1e-9)[1].passes


@pytest.mark.parametrize(
    ("plain", "other"),
    [
        ("1.5 s", "950 ms"),
        ("took 12.31ms.", "took 4.02ms."),
        ("3.1 µs ± 0.2 µs per loop", "1.1 µs ± 9 ns per loop"),
        ("12.3 +/- 0.2 ms", "4.1 +/- 0.1 ms"),
        ("1m 3s", "45s"),
        ("2 min", "1 min"),
        ("1.3 Seconds", "0.2 Seconds"),
        ("00:01:03.5", "00:00:20.1"),
        ("45.1 tokens/s", "90.7 tokens/s"),
        ("1.2s/it", "3.4it/s"),
        ("31 images per second", "77 images per second"),
        ("51.2 TFLOPS", "140.0 TFLOPS"),
        ("51.2 TFLOP/s", "140.0 TFLOP/s"),
        ("30 fps", "61 fps"),
        ("time (s): 3.1", "time (s): 1.2"),
        ("step_ms=31", "step_ms=12"),
        ("tokens/sec: 45", "tokens/sec: 91"),
    ],
)
def test_times_and_rates_are_left_out_though_the_plain_runs_agree(compared, plain, other):
    counts, answers = compared(f"norm 2.500, {plain}\n", f"norm 2.500, {other}\n")
    assert answers.passes and counts.compared == 1 and counts.timings >= 1


@pytest.mark.parametrize(
    ("other", "failure"),
    [
        ("converged\nloss nan, seed 5\n", "nan in place of 0.5"),
        ("converged\nloss 0.5, seed -inf\n", "a new -inf"),
        ("diverged\nloss 0.5, seed 5\n", "it prints other text"),
        ("converged\nloss 0.5, seed 5\nagain\n", "it prints other text"),
        ("converged\n", "its output ends early"),
    ],
)
def test_failures(compared, other, failure):
    counts, answers = compared("converged\nloss 0.5, seed 1\n", other, "converged\nloss 0.5, seed 2\n")
    assert answers.failure == failure and (counts.compared, counts.varying) == (1, 1)


def test_text_that_varies_takes_only_its_own_line_out(compared):
    text = "saved 3 to /tmp/{}\nloss {}\n".format
    counts, answers = compared(text("ab", "0.500"), text("ef", "0.600"), text("cd", "0.500"))
    assert (counts.compared, counts.varying) == (1, 1) and answers.largest.found.line == 2 and not answers.passes


def test_after_plain_runs_of_different_lengths_nothing_is_paired(compared):
    text = "start 1.5\n{}end 2.5\n".format
    counts, answers = compared(text("retry\n"), text("retry\n" * 3), text("retry\n" * 2))
    assert (counts.compared, counts.varying) == (1, 1) and answers.passes


def test_an_array_may_wrap_otherwise(compared):
    values = np.linspace(1, 2, 30)
    counts, answers = compared(np.array2string(values), np.array2string(values + 1e-9, precision=12))
    assert counts.compared == 30 and answers.passes


def test_one_endless_line_takes_little_memory_and_the_difference_is_shown(compared):
    values = [f"v{i % 7}: {1 + i / 7:.{3 + i % 4}f} took {i % 13} ms" for i in range(9000)]
    others = [value.replace(" took", "0 took 1") if i % 3 else value for i, value in enumerate(values)]
    others = [value.replace("took 1 ", "took 1") for value in others]
    others[7000] = others[7000].replace("1001.", "2958.")
    plain, other = (b"x" * 2**23 + " ".join(found).encode() for found in (["", *values], ["", *others]))
    tracemalloc.start()
    counts, answers = compared(plain, other)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (counts.compared, counts.timings, answers.failure) == (9000, 9000, None) and peak < len(plain)
    assert "2958." in answers.largest.found.in_context() and len(answers.largest.found.in_context()) < 120
