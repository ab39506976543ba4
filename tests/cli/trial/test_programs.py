"""Whole programs, in PyTorch by imitation, and on a GPU in both libraries."""

import importlib.util
import re

import numpy as np
import pytest

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="no PyTorch")

# Each is one line, so that the lines of a program count from 2.
PRELUDES = {
    "imitated": "import torch as xp; device = 'cpu'",
    "torch": "import torch as xp; device = 'cuda'",
    "cupy": "import cupy as xp; randn = lambda *shape: xp.random.randn(*shape, dtype='f'); put = xp.asarray"
    "; host = lambda x: x.get()",
}
OF_TORCH = (
    "; randn = lambda *shape: xp.randn(shape, device=device); put = lambda x: xp.as_tensor(x, device=device)"
    "; host = lambda x: x.cpu().numpy()"
)
ON_GPU = [pytest.param(name, marks=pytest.mark.gpu) for name in ("torch", "cupy")]
IMITATED = pytest.param("imitated", marks=pytest.mark.slow)
in_both = pytest.mark.parametrize("library", [IMITATED, *ON_GPU])
in_torch = pytest.mark.parametrize("library", [IMITATED, ON_GPU[0]])
PRODUCT = "a, b = randn(2048, 2048), randn(2048, 2048); c = a @ b\n"


@pytest.fixture
def verdicts(trial, library):
    """Those of the default and of `--fast`."""

    def run(code, *options, card="H100"):
        prelude = PRELUDES[library] + OF_TORCH * (library != "cupy")
        no_gpu = "none" if library == "imitated" else None
        run.data = trial(f"{prelude}\n{code}", "--gpu", card, "--tolerance", "1e-4", *options, no_gpu=no_gpu)
        _, run.default, run.fast = run.data["ways"]
        assert [way["failure"] for way in run.data["ways"]] == [None] * 3
        return run.default["within"], run.fast["within"]

    return run


@pytest.mark.parametrize("library", ["imitated", *ON_GPU])
def test_saved_results_count_and_text_does_not(verdicts, trial, tmp_path, library):
    code = """import numpy, os, time
numpy.save("c.npy", host(c))
numpy.save("inputs.npy", numpy.stack([host(a), host(b)]))
print("elapsed", time.time() % 100, f"max_mem: {os.getpid()}M", c.shape, repr(object()))
"""
    assert verdicts(PRODUCT + code) == (True, False)
    assert 1e-7 < verdicts.default["difference"] < 1e-5 < 1e-4 < verdicts.fast["difference"] < 5e-3
    assert verdicts.data["version"] == 2 and verdicts.data["repeats"]
    assert verdicts.fast["line"] == "script.py:1 from script.py:4"
    c, (a, b) = np.load(tmp_path / "c.npy"), np.load(tmp_path / "inputs.npy")
    assert verdicts.fast["plain_value"] in c and verdicts.fast["value"] != verdicts.fast["plain_value"]
    assert np.linalg.norm(c[:64] - a[:64].astype(float) @ b) < 1.5e-6 * np.linalg.norm(c[:64])  # it is plain
    assert re.search(r"--fast .* NO +script.py:1 from script.py:4: \S+ \(plain: \S+\)", trial.out)
    assert (verdicts.fast["seconds"] is None) == ("imitating" in trial.out) == (library == "imitated")


@in_both
def test_sizes_branches_and_earlier_values_vouch_for_nothing(verdicts, trial):
    code = "x = randn(8)\nprint(x.sum())\n" + PRODUCT + "if xp.isfinite(c).all(): print(len(c), 'rows')"
    assert verdicts(code) == (None, None) and trial.out.count("not compared") == 2
    assert "--fast" not in (verdicts.data["command"] or "")


@in_both
def test_units_and_small_values_hide_nothing(verdicts):
    code = "print('energy', (c * c).sum(), 'frequency', c[0, :100] * 1e-21, 'Hz')"
    assert verdicts(PRODUCT + code, "--tolerance", "3e-5") == (True, False)
    assert abs(verdicts.fast["plain_value"]) < 1e-18 and verdicts.fast["pools"]["compared"] == 2


@in_both
def test_labels_and_indices(verdicts):
    code = """scores = randn(2048, 2048) @ (randn(2048, 1) + 0.02 * randn(2048, 2048))
print(scores.reshape(-1, 4).argmax(1).tolist()[:3], scores[0, :4].argmax().item())
"""
    assert verdicts(code, "--tolerance", "4e-2") == (True, False)
    assert verdicts.fast["value"] in range(4) and verdicts.fast["value"] != verdicts.fast["plain_value"]


@in_both
def test_a_residual_is_noise_and_fails_a_way_only_if_it_grows_much(verdicts, trial):
    code = """x = randn(2048)
print(f"residual {float(abs(c @ x - a @ (b @ x)).mean()):.1e}")
print(float((c * c).mean()))
"""
    assert verdicts(PRODUCT + code) == (True, False)
    assert verdicts.fast["difference"] < 1e-3 and verdicts.fast["noise"]["line"] == "script.py:4"
    assert verdicts.default["noise"]["times_control"] < 3 and verdicts.fast["noise"]["times_control"] > 30
    assert "noise at script.py:4" in trial.out


@in_both
def test_a_solver_may_take_more_cycles(verdicts, tmp_path):
    code = """a, b = randn(2048, 2048) / 450, randn(2048, 2048)
x, history = b, []
while not history or history[-1] > 2e-6 and len(history) < 9:
    x, before = b + a @ x, x
    history.append(float(xp.linalg.norm(x - before) / xp.linalg.norm(x)))
print(put(history), float(xp.linalg.norm(x)))
print(len(history), file=open("cycles", "a"))
"""
    assert verdicts(code, "--tolerance", "1e-3") == (True, True)
    control, _, fast, plain = map(int, (tmp_path / "cycles").read_text().split())
    assert control == plain < fast


@in_both
def test_the_global_generators_are_seeded_before_the_program_starts(verdicts):
    code = """import numpy, random
a = randn(2048, 2048) * random.random() + put(numpy.random.rand(2048).astype("f"))
print((a @ a).sum())
"""
    assert verdicts(code, "--tolerance", "1e-2") == (True, True) and verdicts.data["repeats"]


@in_both
def test_a_program_that_cannot_be_seeded_gets_no_verdict(verdicts, trial):
    code = """import numpy
a = put(numpy.random.default_rng().random((2048, 2048), "f"))
print((a @ a).mean())
"""
    assert verdicts(code, "--tolerance", "0.1") == (None, None)
    assert verdicts.data["repeats"] is False and "does not repeat" in trial.out


@in_both
def test_a_program_that_rounding_alone_breaks(verdicts, trial):
    code = """a, b = put([[0.5]]) + 0 * randn(2048, 2048), put([[1.0]]) + 0 * randn(2048, 2048)
c = a.astype("f") @ b.astype("f") if xp.__name__ == "cupy" else a @ b
assert (c == 1024).all()
print(c[0, 0])
"""
    assert verdicts(code) == (True, True)
    assert "AssertionError" in verdicts.data["control_failure"] and "that sensitive" in trial.out


@in_both
def test_the_values_of_workers_count(verdicts):
    code = """import multiprocessing, numpy

def work(task):
    a = xp.sin(put(numpy.arange(2048 * 2048)) * (task + 0.37)).reshape(2048, 2048)
    a = a.astype("f") if xp.__name__ == "cupy" else a
    return host((a @ xp.cos(a * 1e3))[:4])

if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(2) as pool:
        print(len(pool.map(work, range(3), 1)))
"""
    assert verdicts(code) == (True, False) and verdicts.data["repeats"]


# Its inputs have a mean that only the first layer's result is rid of, which 16 bits cannot bear.
TRAINING = """
torch = xp
model = torch.nn.Sequential(torch.nn.Linear(2048, 2048), torch.nn.Linear(2048, 8)).to(device)
optimizer, x, y = torch.optim.SGD(model.parameters(), 2), randn(2048, 2048) + 3000, randn(2048, 8)

def step():
    optimizer.zero_grad()
    loss = (model[1]((model[0](x) - 3000 * model[0].weight.sum(1)).tanh()) - y).square().mean()
    loss.backward()
    optimizer.step()
    return loss
"""
REPORTS = {
    "tqdm": "import tqdm\nfor _ in (bar := tqdm.trange(2)): bar.set_postfix(loss=step().item())",
    "logging": "import logging\nfor n in range(2): logging.warning('step %d: %.3f', n, step())",
    "grad_fn": "for _ in range(2): print(step())",
    "pt": "step()\ntorch.save(model.state_dict(), 'model.pt')",
    "safetensors": "from safetensors.torch import save_file\nstep()\nsave_file(model.state_dict(), 'a.safetensors')",
}


@in_torch
@pytest.mark.parametrize("report", REPORTS)
def test_training(verdicts, report):
    assert verdicts(TRAINING + REPORTS[report], "--tolerance", "2e-3") == (True, False)
    assert verdicts.fast["line"] == f"script.py:{len((TRAINING + REPORTS[report]).splitlines()) + 1}"


@in_torch
def test_the_trainer_of_transformers(verdicts):
    pytest.importorskip("accelerate")
    code = """import transformers
config = transformers.GPT2Config(vocab_size=64, n_positions=64, n_embd=1024, n_layer=1, n_head=8)
data = [{"input_ids": ids, "labels": ids} for ids in xp.randint(64, (64, 64))]
arguments = transformers.TrainingArguments(
    "out", per_device_train_batch_size=32, max_steps=2, logging_steps=1, report_to=[], use_cpu=device == "cpu"
)
transformers.Trainer(transformers.GPT2LMHeadModel(config), arguments, train_dataset=data).train()
"""
    assert verdicts(code, "--tolerance", "2e-2") == (True, True)
    assert verdicts.fast["line"] == "script.py:8" and verdicts.fast["difference"] > 1e-5


@in_torch
def test_compiled_code_is_shaken_and_watched(verdicts):
    code = """@xp.compile(backend="aot_eager", fullgraph=True)
def products(a, b):
    c, x = (a.to(xp.float32) @ b).clone(), b[0]
    c[0] = c[1]
    return c, (c @ x - a @ (b @ x))[1:].abs().mean()

c, residual = products(randn(2048, 2048), randn(2048, 2048))
print(residual.item())
print(xp.compile(lambda c: (c * c).mean().item() + 1, backend="aot_eager")(c))
xp._dynamo.config.capture_scalar_outputs = True
xp.compile(lambda x: x * x.argmax().item(), backend="aot_eager", fullgraph=True)(c[0])
"""
    assert verdicts(code) == (True, False) and verdicts.fast["noise"]["times_control"] > 30
    assert verdicts.fast["line"] == "script.py:10"


@in_torch
def test_a_16_bit_layer_is_shaken_in_its_result(verdicts):
    code = """a, b = randn(4096, 8192).half(), randn(4096 if device == "cuda" else 2048, 8192).half()
y = xp.nn.functional.linear(a, b)
print(y[:64].tolist()[0][0])
"""
    assert verdicts(code, "--tolerance", "1e-4", card="RTX 3060") == (None, None)
    assert 3e-4 < verdicts.fast["noise"]["difference"] / verdicts.fast["noise"]["times_control"] < 6e-4


@in_torch
def test_a_flag_that_cancels_fast_is_named(verdicts, trial):
    verdicts("xp.set_float32_matmul_precision('highest')\n" + PRODUCT + "print(c[0])")
    assert verdicts.fast["difference"] < 1e-5 and not verdicts.default["notes"]
    assert re.search("--fast: .*allow_tf32 = False.*PRECISION_SELECT=class", trial.out)


@pytest.mark.parametrize("library", ON_GPU[:1])
def test_every_way_off_the_gpu_counts_and_no_other_tensor(verdicts):
    ways = [
        "c.to('cpu')",
        "c.to('cpu', non_blocking=True)",
        "c.type(xp.FloatTensor)",
        "c.numpy(force=True)",
        "xp.empty(c.shape).copy_(c)",
        "xp.empty(c.shape)[:] = c",
        "xp.tensor([c[0, 0], c[0, 1]])",
        "c.bfloat16().cpu()",
        "f'{c[0, 0]:.1f}'",
        "__import__('pickle').dumps(c)",
    ]
    others = [
        "c.to(xp.float64)",
        "xp.rand(3).to(c.device)",
        "xp.tensor(__import__('time').time()).item()",
        "xp.rand(3).numpy()",
    ]
    assert verdicts(PRODUCT + "\n".join(ways + others))[1] is False
    assert sum(verdicts.fast["pools"].values()) == len(ways)


@pytest.mark.parametrize("library", ON_GPU[1:])
def test_every_way_out_of_cupy_counts(verdicts):
    ways = [
        "c.get()",
        "c.get(blocking=False)",
        "c.get(out=__import__('numpy').empty(c.shape, 'f'))",
        "c[0].tolist()",
        "c[0].tobytes()",
        "str(c)",
        "xp.save('c.npy', c)",
        "__import__('pickle').dumps(c)",
    ]
    assert verdicts(PRODUCT + "\n".join([*ways, "bool(c[0, 0] > 0)", "xp.linalg.inv(a)"])) == (True, False)
    assert sum(verdicts.fast["pools"].values()) == len(ways)
