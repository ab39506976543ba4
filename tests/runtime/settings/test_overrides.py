"""Numbers, floors, files and sites in overrides, and the life of a block."""

import asyncio
import contextvars
import csv
import inspect

import numpy as np
import pytest

import precision_select as ps
from precision_select import caches
from precision_select.policies import op_names, overrides
from precision_select.runtime.settings import scopes, snapshots

from ...policies.test_policies import outcome, select
from ...support import ROOT, error, limit, normal, on_host_and_devices, run_python, wide


@pytest.mark.parametrize(
    ("env", "context", "keywords", "expected"),
    [
        ("5e-3", {}, {}, "f16_f16 env"),
        ("Tolerance = 5e-4", {}, {}, "f16_f32 env"),
        ("1e-6,solver.*=1e-12", {}, {"a": "f64", "op": "solver.step"}, "split_f64 env"),
        ("f32", {"tolerance": 5e-3}, {"a": "f64"}, "f16_f16 context"),
        ("", {"precision": 5e-3}, {"tolerance": 0.5}, "f16_f16 context"),
        ("5e-3", {}, {"tolerance": 5e-4}, "f16_f32 requirement"),
        ("5e-3", {}, {"op": "lm_head"}, "bf16_f32 env"),
        ("1e-9", {}, {"precision": "bf16"}, "bf16_f32 call"),
        ("require=f32", {}, {}, "f32_f32 requirement"),
        ("require=f32", {"precision": "force:f16"}, {}, "f32_f32 requirement"),
        ("require=f32", {"precision": "auto", "require": "f32_accumulate"}, {}, "f32_f32 requirement"),
        ("REQUIRE=f32_accumulate,0.03", {}, {}, "bf16_f32 env"),
        ("", {"require": "f64"}, {"precision": "fastest", "tolerance": 0.1}, "f64_f64 requirement"),
        ("require=f32", {}, {"precision": "f64"}, "f64_f64 call"),
        ("bf16,*.down_proj=f32", {}, {"op": "mlp.down_proj.gradient"}, "f32_f32 env"),
        ("bf16,*.down_proj=f32", {}, {"op": "mlp.down_proj.base_layer.gradient.gradient"}, "f32_f32 env"),
        ("bf16,mlp.down_proj=f32", {}, {"op": "mlp._checkpoint_wrapped_module.down_proj"}, "f32_f32 env"),
        ("bf16,*.down_proj=f32", {}, {"op": "mlp.down_proj.lora_A.default"}, "bf16_f32 env"),
        ("*.gradient=f32,*.down_proj=bf16", {}, {"op": "mlp.down_proj.gradient"}, "f32_f32 env"),
        ("", {}, {"op": "base_model.model.lm_head.modules_to_save.default"}, "bf16_f32 requirement"),
        ("", {}, {"op": "base_model.model.proj_out.base_layer.weight"}, "bf16_f32 requirement"),
        ("", {}, {"op": "mlp.gate.base_layer.gradient"}, "f32_f32 requirement"),
        ("*=f32", {}, {}, "f32_f32 env"),
        ("*test_policies.select:*=f32", {}, {}, "f32_f32 env"),
        ("*test_policies.select*=f32", {}, {}, "f16_f16 class"),
        ("*test_policies.select:*=f32", {}, {"op": "named"}, "f16_f16 class"),
    ],
)
def test_entries(monkeypatch, env, context, keywords, expected):
    monkeypatch.setenv("PRECISION_SELECT", env)
    with ps.override(**context):
        assert outcome(**keywords) == expected


@pytest.mark.parametrize("row", list(csv.DictReader((ROOT / "tests/data/model_layers.csv").read_text().splitlines())))
def test_routers_and_heads_of_public_models_have_floors(row):
    expected = {"f32": "f32_f32", "f32_accumulate": "bf16_f32", "": "f16_f16"}[row["floor"]]
    assert select(op=row["path"]).precision == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("require=bf16", "require in PRECISION_SELECT must be f32_accumulate, f32 or f64"),
        ("tolerance=tight", "tolerance in PRECISION_SELECT must be a number"),
        ("up=-1e-3", "tolerance in PRECISION_SELECT must be positive"),
        ("nan", "must be positive and finite"),
        ("bf16,1e-3", "one bare value"),
        ("@absent.txt", "policy file 'absent.txt' cannot be read: No such file"),
    ],
)
def test_bad_entries(monkeypatch, text, message):
    monkeypatch.setenv("PRECISION_SELECT", text)
    with pytest.raises(ValueError, match=message):
        select()


@on_host_and_devices
def test_an_imposed_floor_lifts_a_named_precision_with_one_warning(place, monkeypatch):
    x, w = place.put(normal(8, 64), normal(8, 64, seed=1))
    weight = ps.prepare(w, precision="bf16")
    monkeypatch.setenv("PRECISION_SELECT", "require=f32")
    with pytest.warns(UserWarning, match="PRECISION_SELECT requires f32, so a call's precision=bf16_f32") as warned:
        for part in (x, x[:3]):
            assert error(ps.linear(part, w, precision="bf16"), wide(part) @ wide(w).T) < limit("f32_f32")
    assert len(warned) == 1
    with pytest.warns(UserWarning, match="prepared for bf16_f32 stays in it"):
        assert error(ps.linear(x, weight), wide(x) @ wide(w).T) > 1e-3


def test_a_site_is_a_line(observed):
    def router(a):
        ps.matmul(a, a)
        return [ps.matmul(x, x) for x in [a]]

    line = router.__code__.co_firstlineno + 2
    with ps.override(f"f16,test_overrides.router:{line}=tf32"):
        router(np.eye(2, dtype="f"))
    assert [seen.decision.precision for seen in observed] == ["f16_f16", "tf32_f32"]
    assert str(observed[1].op) == f"{__name__}.router:{line}"


@pytest.mark.parametrize(
    "content",
    [
        b"tf32\nup=f32\n",
        b"\xef\xbb\xbf# caf\xc3\xa9\r\ntf32, # the rest\r\n\r\n  up = f32;\r\n",
        b"require=f32_accumulate,tf32,up=f32",
        b"'tf32'\rup=f32",
    ],
)
def test_a_policy_file_as_people_save_it(monkeypatch, tmp_path, content):
    (path := tmp_path / "my policy, v2.txt").write_bytes(content)
    with ps.override(f"@{path}"):
        assert [outcome(), outcome(op="up")] == ["tf32_f32 context", "f32_f32 context"]
    monkeypatch.setenv("PRECISION_SELECT", f'"@{path}"')
    assert outcome() == "tf32_f32 env"
    path.unlink()  # it is read once, and its entries are what travels
    with snapshots.restored(snapshots.portable(snapshots.snapshot())):
        assert (
            outcome(op="up") == "f32_f32 env"
            and "@" not in snapshots.variables_in(snapshots.snapshot())["PRECISION_SELECT"]
        )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"tf32\n\nup=fast\n", "each value in line 3 of"),
        (b"tf32\nup=f32\n1e-3\n", "up to line 3, must be one bare value"),
        (b"\r\n", "is empty"),
        (b"tf32\n# caf\xe9\n", "line 2 of the policy file .* is not UTF-8"),
        ("tf32".encode("utf-16"), "line 1 of the policy file .* is not UTF-8"),
    ],
)
def test_a_bad_policy_file_names_the_line(tmp_path, content, message):
    (path := tmp_path / "policy.txt").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        ps.override(f"@{path}")


def chosen():
    return select().precision


def test_a_block_can_be_entered_again_and_within_itself():
    block = ps.override("f32")
    for _ in range(2):
        with block, ps.override("tf32"):
            with block:
                assert chosen() == "f32_f32"
            assert chosen() == "tf32_f32"
        assert chosen() == "f16_f16"


def test_it_decorates_functions_and_coroutines():
    @ps.override("f32")
    async def later():
        await asyncio.sleep(0)
        return chosen()

    async def together():
        return [*await asyncio.gather(later(), later()), chosen()]

    assert inspect.iscoroutinefunction(later) and asyncio.run(together()) == ["f32_f32", "f32_f32", "f16_f16"]
    assert ps.override("tf32")(chosen)() == "tf32_f32"


def test_a_decorated_generator_keeps_its_blocks_to_itself():
    ended = []

    @ps.override("f32")
    def steps():
        with ps.override((yield chosen())):
            yield chosen()
            try:
                yield chosen()
            except KeyError:
                yield "caught"
        try:
            yield chosen()
        finally:
            ended.append(chosen())

    running = steps()
    seen = [next(running), running.send("tf32"), chosen(), next(running), running.throw(KeyError()), next(running)]
    running.close()
    assert [*seen, *ended] == ["f32_f32", "tf32_f32", "f16_f16", "tf32_f32", "caught", "f32_f32", "f32_f32"]
    assert chosen() == "f16_f16"


def test_it_decorates_asynchronous_generators():
    @ps.override("f32")
    async def steps():
        for _ in range(2):
            await asyncio.sleep(0)
            yield chosen()

    async def gather():
        return [(inside, chosen()) async for inside in steps()]

    assert asyncio.run(gather()) == [("f32_f32", "f16_f16")] * 2


@pytest.mark.parametrize("closer", [contextvars.Context().run, lambda close: close()])
def test_nothing_is_left_of_a_block_that_a_generator_held(closer):
    def holder():
        with ps.override("tf32"):
            yield

    with ps.override("f32"):
        next(held := holder())
    with ps.override("f64"):
        closer(held.close)
        assert chosen() == "f64_f64"
    assert chosen() == "f16_f16"


@pytest.mark.parametrize(
    ("text", "number"),
    [("solver=1,5e-3", "1,5e-3"), ("0,001", "0,001"), ("f32;tolerance = 2,5E-4 ,up=bf16", "2,5E-4"), ("'1,0'", "1,0")],
)
def test_a_decimal_comma_is_refused(monkeypatch, tmp_path, text, number):
    (path := tmp_path / "policy.txt").write_text(text)
    monkeypatch.setenv("PRECISION_SELECT", text)
    for use in (lambda: ps.override(text), lambda: ps.override(f"@{path}"), outcome):
        with pytest.raises(ValueError, match=f"'{number}' in .* decimal comma.* write {number.replace(',', '.')}"):
            use()


@pytest.mark.parametrize(
    "text", ["up=1e-12,5e-3", "up=1e-12,down=1, 5e-3", "up=1e-12,down=1\n5e-3", "up=1e-12,1=1,2=1;5e-3"]
)
def test_numbers_in_entries_that_follow_each_other(tmp_path, text):
    (path := tmp_path / "policy.txt").write_text(text)
    with ps.override(f"@{path}"):
        assert [outcome(), outcome(op="up", a="f64")] == ["f16_f16 context", "split_f64 context"]


@pytest.fixture
def folders(tmp_path):
    """Each has a policy.txt with its own name in it."""
    for name in ("f32", "tf32"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "policy.txt").write_text(name)
    return tmp_path / "f32", tmp_path / "tf32"


def test_a_policy_file_is_that_of_the_folder_in_which_it_was_named(monkeypatch, folders):
    for folder in folders:
        monkeypatch.chdir(folder)
        block = ps.override("@policy.txt")
        monkeypatch.setenv("PRECISION_SELECT", "@policy.txt")
        assert outcome() == f"{folder.name}_f32 env"
        monkeypatch.chdir(folder.parent)
        caches.clear()
        assert outcome(op="up") == f"{folder.name}_f32 env"
        with block:
            assert outcome() == f"{folder.name}_f32 context"


def test_a_program_may_change_its_folder_before_its_first_product(monkeypatch, folders):
    monkeypatch.chdir(folders[1])
    code = "import os, precision_select as ps; os.chdir('../f32'); "
    code += "print(ps.select(*[ps.Spec((9, 9), 'f32')] * 2).precision)"
    assert run_python(code, PRECISION_SELECT="@policy.txt", PRECISION_SELECT_GPU="h100").strip() == "tf32_f32"


def test_an_override_reads_its_file_as_it_is_now(tmp_path):
    for name in ("f32", "tf32"):
        (path := tmp_path / "policy.txt").write_text(name)
        assert ps.override(f"@{path}")(chosen)() == f"{name}_f32"


def test_the_home_of_an_unknown_user():
    with pytest.raises(ps.PrecisionSelectError, match=r"~no_such_user/policy.txt' cannot be read"):
        ps.override("@~no_such_user/policy.txt")


@pytest.mark.parametrize("line", ["model.layers.{}.up=f32", "*.{}.up=f32", "tf32,layers.{}.u?=f32"])
def test_the_work_on_a_policy_grows_with_its_length(monkeypatch, tmp_path, line):
    calls = []
    for module, name in ((overrides, "_parse_entry"), (op_names, "matches")):
        own = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *given, own=own: calls.append(1) or own(*given))
    (path := tmp_path / "policy.txt").write_text("\n".join(map(line.format, range(300))))
    with ps.override(f"@{path}"), ps.record() as recording:
        assert {select(op=f"model.layers.{index}.up").precision for index in range(300)} == {"f32_f32"}
    assert len(recording.unmatched) == 300 and len(calls) < 20 * 300


def test_filed_patterns_match_what_each_would_alone():
    parts, random = ["a", "b", "ab", "*", "?", "a*", "[ab]", "[.a]", "[", "weight", "f:1", ""], np.random.default_rng(0)
    patterns = {".".join(random.choice(parts, random.integers(1, 4))) for _ in range(400)}
    filed = op_names.Patterns(patterns)
    for _ in range(200):
        name = ".".join(random.choice(["a", "b", "ab", "[", "f:1"], random.integers(0, 5)))
        for op in (name or None, op_names.Site(name)):
            assert sorted(filed.matching(op)) == sorted(one for one in patterns if op_names.matches(one, op))


@pytest.mark.parametrize("elsewhere", [False, True])
def test_leaving_a_block_takes_no_look_at_other_tasks(monkeypatch, elsewhere):
    block, looks = ps.override("f32"), []

    def holder():
        with block:
            yield

    tasks = [(contextvars.Context(), holder()) for _ in range(200)]
    for context, held in tasks:
        context.run(next, held)
    without = scopes.Stack.without
    monkeypatch.setattr(scopes.Stack, "without", lambda *given: looks.append(1) or without(*given))
    monkeypatch.setattr(scopes.Entry, "__eq__", lambda one, other: looks.append(1) or one is other, raising=False)
    for context, held in tasks[::-1]:
        (contextvars.Context() if elsewhere else context).run(held.close)
    assert len(looks) < 5 * 200 and {context.run(chosen) for context, _ in tasks} == {"f16_f16"}
