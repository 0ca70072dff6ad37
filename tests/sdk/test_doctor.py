"""`headrace doctor` passes a sound engine, and each of its checks fails when its own fault is put in."""

import json
import re

import pytest

import headrace
from headrace.engine.devices.swap import Swap
from headrace.engine.runtime import loading
from headrace.kernels import ops
from headrace.kernels.findings import Finding
from headrace.kernels.native import backend as native
from headrace.kernels.native.backend import NativeBackend, NativeSpec
from headrace.sdk.bench import roofline
from headrace.sdk.cli import main
from headrace.sdk.doctor import invariance, speed
from headrace.sdk.doctor.outcome import Outcome
from tests.checkpoints import SMOL, TRITON, save_random, variant
from tests.models.adapters import save_adapter
from tests.models.draft_heads import save_with_head
from tests.models.encoders import save_pooled

LOAD, PREEMPTION = "bit-identity under load", "bit-identity under preemption"
DRAFT, AGREEMENT = "bit-identity with the draft model", "agreement with the reference"
NAMES = ["versions", "device", "options", "model", "plan", "chat template", "self-test", "speed"]
NAMES += [LOAD, PREEMPTION, AGREEMENT]
NATIVE = ["--backend", "native", "--threads", 1]


@pytest.fixture(autouse=True)
def brief_roofline(monkeypatch):
    """Measuring the machine fills a GiB, which would take longer than all the checks of a tiny model."""
    monkeypatch.setattr(roofline, "PROBE_FLOATS", 2**20)


@pytest.fixture
def untimed(monkeypatch):
    async def skipped(subject):
        return Outcome("skipped", "")

    monkeypatch.setattr(speed, "speed", skipped)


def run(capsys, *arguments):
    try:
        main(["doctor", *map(str, arguments)])
    except SystemExit as ending:
        return ending.code, capsys.readouterr().out
    return 0, capsys.readouterr().out


def examine(capsys, *arguments):
    """The checks by name. Every report is held to the JSON's shape and to the rule for the exit status."""
    status, out = run(capsys, *arguments, "--json")
    report = json.loads(out)
    assert list(report) == ["checks"]
    for check in report["checks"]:
        assert list(check) == ["name", "status", "detail"] and check["status"] in ("passed", "skipped", "failed")
    checks = {check["name"]: Finding(**check) for check in report["checks"]}
    assert status == (1 if named(checks, "failed") else 0)
    return checks


def named(checks, status):
    return [name for name, check in checks.items() if check.status == status]


def assert_sound(checks, skipped=()):
    assert [check for check in checks.values() if check.status == "failed"] == []
    assert sorted(named(checks, "skipped")) == sorted(["self-test", *skipped])


def disturb_logits(monkeypatch, when):
    """Scales the native back end's logits by a few units in the last place, in the steps whose spans `when` picks."""
    forward = NativeBackend.forward

    def disturbed(backend, spans):
        forward(backend, spans)
        if when(spans):
            backend.flush()
            (backend.logits if backend.recording.logits else backend.buffers[backend.recording.pooled]).mul_(1 + 1e-6)

    monkeypatch.setattr(NativeBackend, "forward", disturbed)


def break_attention(monkeypatch):
    """The native kernel gets twice the softmax scale."""
    fields_of = native.fields_of

    def wrong(op, *others):
        return fields_of(op, *others) | ({"scale": 2 * op.scale} if isinstance(op, ops.Attention) else {})

    monkeypatch.setattr(native, "fields_of", wrong)


def test_the_native_back_end_passes_with_one_engine_at_a_time_and_no_prefix_hits(tiny, capsys, monkeypatch):
    engines, start = [], headrace.AsyncEngine.start

    async def start_alone(engine):
        assert all(each.session.finished for each in engines)
        engines.append(engine)
        await start(engine)

    monkeypatch.setattr(headrace.AsyncEngine, "start", start_alone)
    checks = examine(capsys, tiny, *NATIVE)
    assert list(checks) == NAMES
    assert_sound(checks)
    assert headrace.__version__ in checks["versions"].detail and "native" in checks["plan"].detail
    assert len(re.findall(r"tokens/s, [\d,]+% of the bound", checks["speed"].detail)) == 2
    own, swapping, recomputing, reference = (engine.stats() for engine in engines)
    assert swapping.swap_outs > 0 and recomputing.recomputed_tokens > 0 and reference.finished > 0
    assert own.cached_tokens < 16 and engines[-1].plan.backend == "reference" and engines[-1].session.finished


def test_triton_passes(tiny, capsys):
    checks = examine(capsys, tiny, "--backend", "triton", "--device", TRITON["device"])
    assert named(checks, "failed") == [] and {LOAD, PREEMPTION, AGREEMENT} <= set(named(checks, "passed"))
    assert (checks["speed"].status == "skipped") == (TRITON["device"] == "cpu")


@pytest.mark.parametrize(
    ("model_type", "options", "skipped", "reason"),
    [
        ("llama", ["--backend", "reference"], [LOAD, PREEMPTION, AGREEMENT], "reference back end"),
        ("gpt_neox", [], [LOAD, PREEMPTION, AGREEMENT], "transformers"),
        ("llama", ["--no-deterministic"], [LOAD, PREEMPTION], "deterministic=False"),
    ],
)
def test_a_check_that_does_not_apply_says_why(tmp_path, capsys, model_type, options, skipped, reason):
    checks = examine(capsys, save_random(model_type, tmp_path), "--device", "cpu", "--max-context", 64, *options)
    assert_sound(checks, skipped)
    assert all(reason in checks[name].detail for name in skipped)


@pytest.mark.usefixtures("untimed")
@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("tiny", ["--quantization", "int4", "--kv-dtype", "int8"]),
        ("tiny", ["--kv-cache-tokens", 64, "--max-queued", 1, "--when-full", "reject", "--dtype", "bfloat16"]),
        ("tiny", ["--tensor-parallel", 2, "--preemption", "swap", "--max-running", 8]),
        ("hybrid", ["--max-context", 2048]),
        ("windowed", []),
    ],
)
def test_other_models_and_options_get_every_check(request, capsys, model, options):
    assert_sound(examine(capsys, request.getfixturevalue(model), *NATIVE, *options), ["speed"])


@pytest.mark.usefixtures("untimed")
def test_an_adapter_is_compared_too(tiny, tmp_path, capsys, monkeypatch):
    adapters = json.dumps({"one": str(save_adapter(tiny, tmp_path))})
    assert_sound(examine(capsys, tiny, *NATIVE, "--adapters", adapters), ["speed"])
    pack = NativeSpec.pack_update
    monkeypatch.setattr(
        NativeSpec,
        "pack_update",
        lambda self, matrix, update: pack(self, matrix, type(update)(*(2 * each for each in update))),
    )
    assert named(examine(capsys, tiny, *NATIVE, "--adapters", adapters), "failed") == [AGREEMENT]


@pytest.mark.parametrize(
    ("model_type", "fields", "skipped"),
    [("bert", {}, [PREEMPTION]), ("bert", {"reranks": True}, [PREEMPTION]), ("qwen3", {"mode": "lasttoken"}, [])],
)
def test_embedding_models_and_rerankers_get_real_checks(tmp_path, capsys, monkeypatch, model_type, fields, skipped):
    model = save_pooled(model_type, tmp_path, **fields)
    assert_sound(examine(capsys, model, *NATIVE), ["chat template", *skipped])
    break_attention(monkeypatch)
    disturb_logits(monkeypatch, lambda spans: len(spans) > 1)
    assert {LOAD, AGREEMENT} <= set(named(examine(capsys, model, *NATIVE), "failed"))


@pytest.mark.usefixtures("untimed")
def test_a_draft_model_is_checked(tiny, capsys, monkeypatch):
    options = [*NATIVE, "--draft-model", tiny, "--preemption", "swap"]
    checks = examine(capsys, tiny, *options)
    assert_sound(checks, ["speed"])
    assert re.search(r"\([1-9]\d* of \d+ drafted", checks[DRAFT].detail)
    with monkeypatch.context() as patch:
        disturb_logits(patch, lambda spans: any(span.drafts for span in spans))
        assert examine(capsys, tiny, *options)[DRAFT].status == "failed"


@pytest.mark.usefixtures("untimed")
def test_an_mtp_head_is_checked(tmp_path, capsys):
    checks = examine(capsys, save_with_head("deepseek_v3", tmp_path), *NATIVE)
    assert checks[DRAFT].status == "passed" and re.search(r"of [1-9]\d* drafted", checks[DRAFT].detail)


def test_a_broken_draft_model_or_chat_template_fails_its_own_check(tiny, tmp_path, capsys):
    draft = variant(tiny, tmp_path / "draft", lambda weights: weights["model.norm.weight"].fill_(float("nan")))
    penalized = variant(tiny, tmp_path / "penalized", lambda weights: None)
    (penalized / "generation_config.json").write_text('{"repetition_penalty": 1.05}')
    checks = examine(capsys, penalized, *NATIVE, "--draft-model", draft, "--chat-template", "{{ bad")
    assert named(checks, "failed") == ["chat template", DRAFT]


@pytest.mark.usefixtures("untimed")
@pytest.mark.parametrize("options", [[], ["--dtype", "bfloat16"], ["--quantization", "int4", "--kv-dtype", "int8"]])
def test_a_wrong_kernel_fails_agreement(tiny, capsys, monkeypatch, options):
    break_attention(monkeypatch)
    assert named(examine(capsys, tiny, *NATIVE, "--no-deterministic", *options), "failed") == [AGREEMENT]


@pytest.mark.usefixtures("untimed")
def test_a_model_that_rounding_moves_far_gets_a_wider_tolerance(tiny, tmp_path, capsys):
    sharp = variant(tiny, tmp_path, lambda weights: weights["lm_head.weight"].mul_(16))
    check = examine(capsys, sharp, *NATIVE, "--no-deterministic", "--dtype", "bfloat16")[AGREEMENT]
    assert check.status == "passed" and float(re.search(r"Mean error: (\S+)", check.detail)[1]) > 0.05


@pytest.mark.usefixtures("untimed")
@pytest.mark.parametrize(("refused", "status"), [(["float32"], "passed"), (["float32", "bfloat16"], "skipped")])
def test_a_reference_that_does_not_fit_is_narrowed_or_skipped(tiny, capsys, monkeypatch, refused, status):
    make_blueprint = loading.make_blueprint

    def refusing(source, draft, config, **options):
        if config.backend == "reference" and config.dtype in refused:
            raise headrace.InsufficientMemory("It does not fit.")
        return make_blueprint(source, draft, config, **options)

    monkeypatch.setattr(loading, "make_blueprint", refusing)
    check = examine(capsys, tiny, *NATIVE, "--no-deterministic", "--dtype", "bfloat16")[AGREEMENT]
    assert check.status == status and ("in bfloat16" if status == "passed" else "memory") in check.detail


@pytest.mark.usefixtures("untimed")
def test_a_kernel_that_depends_on_the_batch_fails_under_load(tiny, capsys, monkeypatch):
    disturb_logits(monkeypatch, lambda spans: len(spans) > 8)
    assert named(examine(capsys, tiny, *NATIVE), "failed") == [LOAD]


@pytest.mark.usefixtures("untimed")
def test_a_swap_that_loses_the_kv_cache_fails_under_preemption(tiny, capsys, monkeypatch):
    monkeypatch.setattr(Swap, "start", lambda swap, work: lambda: None)
    assert named(examine(capsys, tiny, *NATIVE), "failed") == [PREEMPTION]


@pytest.mark.usefixtures("untimed")
def test_preemption_that_never_happened_is_not_a_pass(tiny, capsys, monkeypatch):
    monkeypatch.setattr(invariance, "_preempted", lambda engine, subject: subject.one_by_one(engine))
    monkeypatch.setattr(invariance, "_PREEMPTION_ATTEMPTS", 1)
    check = examine(capsys, tiny, *NATIVE)[PREEMPTION]
    assert check.status == "skipped" and "No request was preempted" in check.detail


@pytest.mark.usefixtures("untimed")
def test_each_finding_of_the_self_test_is_a_check(tiny, capsys, monkeypatch):
    findings = [Finding("tall tiles", "passed", "They match."), Finding("graphs", "failed", "A replay differs.")]
    monkeypatch.setattr(NativeBackend, "findings", findings)
    checks = examine(capsys, tiny, *NATIVE, "--no-deterministic")
    assert [check for name, check in checks.items() if "self-test" in name] == [
        finding._replace(name=f"self-test: {finding.name}") for finding in findings
    ]


def test_a_check_that_breaks_the_engine_does_not_stop_the_others(tiny, capsys, monkeypatch):
    async def breaking(engine, *_, **__):
        print("a library's noise")
        await engine.aclose()
        raise OSError("the timer broke") from KeyError("its cause")

    monkeypatch.setattr(speed, "measure", breaking)
    checks = examine(capsys, tiny, *NATIVE)
    assert named(checks, "failed") == ["speed"] and named(checks, "skipped") == ["self-test"]
    assert checks["speed"].detail == "OSError: the timer broke\nCaused by KeyError: 'its cause'"


def test_a_model_that_does_not_load_still_gives_a_report(tmp_path, capsys):
    checks = examine(capsys, tmp_path)
    assert (named(checks, "passed"), named(checks, "failed")) == (NAMES[:3], ["model"])
    assert named(checks, "skipped") == NAMES[4:] and "config.json is missing" in checks["model"].detail


def test_a_wrong_option_is_a_usage_error(tiny, capsys):
    assert run(capsys, tiny, "--max-running", 0) == (2, "")


def test_the_text_has_no_control_characters(capsys):
    status, out = run(capsys, "./no\x1b[2Jwhere\udcff")
    assert status == 1 and "./no\\x1b[2Jwhere\\udcff with defaults" in out and "\x1b" not in out
    assert re.findall(r"^\S.*", out, re.MULTILINE) == [*NAMES, "3 passed, 7 skipped, 1 failed"]
    assert "\nmodel\n  FAILED   ModelError: There is no folder" in out


@pytest.mark.parametrize("form", [[], ["--json"]])
def test_secrets_in_an_error_are_left_out(tiny, capsys, monkeypatch, form):
    secrets = ["from-the-environment", "hf_" + "a" * 34, "in-a-header", "a-password", "a-signature"]
    monkeypatch.setenv("HEADRACE_API_KEY", secrets[0])

    def leaking(*_):
        raise OSError("{} {} 'Bearer {}' https://me:{}@hub.invalid/file?sig={} refused".format(*secrets))

    monkeypatch.setattr(loading, "load", leaking)
    status, out = run(capsys, tiny, *form)
    assert status == 1 and "hub.invalid/file" in out and "refused" in out
    assert [secret for secret in secrets if secret in out] == []


@pytest.mark.hub
@pytest.mark.thorough
@pytest.mark.parametrize("options", [[], ["--quantization", "int8", "--kv-dtype", "int8"]])
def test_the_tolerance_parts_a_real_model_from_a_wrong_kernel(capsys, monkeypatch, untimed, options):
    arguments = [SMOL, "--backend", "native", "--no-deterministic", *options]
    assert examine(capsys, *arguments)[AGREEMENT].status == "passed"
    break_attention(monkeypatch)
    assert examine(capsys, *arguments)[AGREEMENT].status == "failed"
