"""`embed` and `rerank`, against sentence-transformers."""

import asyncio
import gc
import json
import tracemalloc

import numpy
import pytest
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer

import headrace
from headrace import AsyncEngine, ContextTooLong, Engine, InvalidRequest, ModelError, RequestFailed
from tests.checkpoints import BACKENDS, oracle, variant
from tests.models.encoders import FIELDS, save_pooled, texts
from tests.support import before_forward, emptied, slowed, until

TEXTS = texts(3, 190, 1, 45, 900)
MODES = {"bert": "cls", "xlm-roberta": "max", "mpnet": "mean", "modernbert": "mean", "qwen3": "lasttoken"}
REAL = [
    "How do I reset my password?",
    "",
    "  Ça coûte 20 €, 東京では高い。 [SEP] 🙂\n",
    "A headrace is the channel that carries water to a mill wheel or a turbine. " * 50,
]


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return save_pooled("bert", tmp_path_factory.mktemp("bert"))


def scores_of(ranking):
    return [each.score for each in sorted(ranking, key=lambda each: each.index)]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("family", FIELDS)
def test_vectors_match_sentence_transformers(family, backend, tmp_path):
    folder = save_pooled(family, tmp_path, MODES[family], dense=24 if family == "bert" else 0)
    expected = SentenceTransformer(str(folder), device="cpu").encode(TEXTS, prompt_name="query")
    with Engine(folder, dtype="float32", **BACKENDS[backend]) as engine:
        vectors = engine.embed(TEXTS, prompt_name="query", truncate=True)
    assert vectors.dtype == numpy.float32
    numpy.testing.assert_allclose(vectors, expected, atol=2e-5)


@pytest.mark.parametrize(
    ("family", "backend", "fields"),
    [
        *((family, "native", {}) for family in FIELDS),
        ("bert", "triton", {}),
        ("bert", "reference", {}),
        ("modernbert", "triton", {"classifier_pooling": "mean", "norm_bias": True, "mlp_bias": True}),
    ],
)
def test_scores_match_the_cross_encoder(family, backend, fields, tmp_path):
    folder = save_pooled(family, tmp_path, reranks=True, **fields)
    oracle = CrossEncoder(str(folder), device="cpu")
    with Engine(folder, dtype="float32", **BACKENDS[backend]) as engine:
        for query in texts(6, 210, seed=1) if backend == "native" else texts(6, seed=1):
            ranking = engine.rerank(query, TEXTS, truncate=True)
            expected = oracle.predict([(query, text) for text in TEXTS])
            numpy.testing.assert_allclose(scores_of(ranking), expected, atol=2e-5)
            assert [each.score for each in ranking] == sorted(scores_of(ranking), reverse=True)
        best = engine.rerank(query, [TEXTS[0], TEXTS[2], TEXTS[3]], top_n=2, truncate=True)
    assert [each.index for each in best] == list(numpy.argsort(-expected[[0, 2, 3]])[:2])


@pytest.mark.hub
@pytest.mark.parametrize(
    "name",
    ["sentence-transformers/all-MiniLM-L6-v2", "sentence-transformers/all-mpnet-base-v2", "intfloat/e5-small-v2"],
)
def test_real_embedders(name):
    expected = SentenceTransformer(name, device="cpu").encode(REAL)
    with Engine(name, dtype="float32") as engine:
        numpy.testing.assert_allclose(engine.embed(REAL, truncate=True), expected, atol=1e-4)
    with Engine(name) as engine:
        assert engine.plan.dtype == "float16"
        assert (engine.embed(REAL, truncate=True) * expected).sum(1).min() > 0.999


@pytest.mark.hub
def test_a_real_reranker():
    name, query = "cross-encoder/ms-marco-MiniLM-L6-v2", "What is a headrace?"
    expected = CrossEncoder(name, device="cpu").predict([(query, text) for text in REAL])
    with Engine(name, dtype="float32") as engine:
        numpy.testing.assert_allclose(scores_of(engine.rerank(query, REAL, truncate=True)), expected, atol=1e-4)
    with Engine(name) as engine:
        assert [each.index for each in engine.rerank(query, REAL, truncate=True)] == list(numpy.argsort(-expected))


@pytest.mark.parametrize(
    ("family", "backend"), [*((family, "native") for family in ("mpnet", "modernbert", "qwen3")), ("mpnet", "triton")]
)
def test_a_vectors_bits_do_not_depend_on_its_batch(family, backend, tmp_path, dot_as_on_a_gpu):
    folder, some = save_pooled(family, tmp_path, MODES[family]), texts(2, 40, 9, 130, 20, 40)
    options = BACKENDS[backend] | ({"dtype": "float16"} if backend == "native" else {})
    with Engine(folder, threads=3, **options) as engine:
        together = engine.embed(some)
    with Engine(folder, threads=1, kv_cache_tokens=256, max_step_tokens=50, **options) as engine:
        assert numpy.array_equal(together, [engine.embed(text) for text in some])
        assert numpy.array_equal(together[::-1], engine.embed(some[::-1]))


@pytest.mark.parametrize("options", [{"tensor_parallel": 2, "dtype": "float32"}, {"quantization": "int8"}])
def test_an_encoder_is_sharded_or_quantized_like_any_model(options, tmp_path):
    folder = save_pooled("mpnet", tmp_path)
    expected = SentenceTransformer(str(folder), device="cpu").encode(TEXTS)
    with Engine(folder, device="cpu", **options) as engine:
        engine.sleep()
        engine.wake()
        assert (engine.embed(TEXTS, truncate=True) * expected).sum(1).min() > (
            0.999999 if "dtype" in options else 0.995
        )


async def test_texts_are_packed_whole_and_without_padding(bert):
    some, steps = texts(*range(1, 120, 3)), []
    async with AsyncEngine(bert, device="cpu") as engine:
        with before_forward(engine, steps.append), slowed(engine):
            await engine.embed(some)
        lengths = [len(await engine.tokenize(text)) for text in some]
    assert sorted(len(span.tokens) for step in steps for span in step) == sorted(lengths)
    assert len(steps) < len(some) / 3


async def test_a_long_feed_takes_no_more_memory_than_its_vectors(bert):
    """Memory is read while nothing runs, after a collection. Garbage and free lists outweigh the vectors otherwise."""
    held, leads = [], set()

    async def feed():
        for number in range(1501):
            leads.add(number - engine.stats().finished)
            if number in (300, 1500):
                await until(lambda: engine.stats().finished == number)  # noqa: B023
                await asyncio.sleep(0.05)  # for the last results to be taken
                gc.collect()
                held.append(tracemalloc.get_traced_memory()[0])
            yield f"{number} " + "dog " * 20

    async with AsyncEngine(bert, device="cpu", max_running=4) as engine:
        tracemalloc.start()
        try:
            assert (await engine.embed(feed(), dimensions=2)).shape == (1501, 2)
        finally:
            tracemalloc.stop()
    assert (held[1] - held[0]) / 1200 < 32  # bytes for each text, of which its vector is 8
    assert max(leads) < 100


async def test_shapes_and_shortened_vectors(bert):
    async with AsyncEngine(bert, device="cpu") as engine:
        whole, short = await engine.embed("The dog"), await engine.embed(iter(["The dog"]), dimensions=8)
        assert (whole.shape, (await engine.embed([])).shape, whole.flags.writeable) == ((64,), (0, 64), True)
    numpy.testing.assert_allclose(short[0], whole[:8] / numpy.linalg.norm(whole[:8]), atol=1e-6)


@pytest.mark.parametrize(
    ("given", "options", "kind", "message"),
    [
        (["a", "dog " * 400], {}, ContextTooLong, "Text 1 has 40. tokens.*takes 300.*truncate=True"),
        (["dog " * 4_000_000], {}, ContextTooLong, "takes 300"),
        (["a", None], {}, InvalidRequest, "Text 1 must be a string, not NoneType"),
        (["\ud800"], {}, InvalidRequest, "surrogate"),
        ([[5, 6]], {}, InvalidRequest, "check_embedding_ctx_length"),
        (7, {}, InvalidRequest, "iterable of strings"),
        ("a", {"dimensions": 65}, InvalidRequest, "from 1 to 64"),
        ("a", {"prompt_name": "passage"}, InvalidRequest, "Its prompts are 'query'"),
    ],
)
async def test_a_bad_text_is_named_and_harms_no_other_call(bert, given, options, kind, message):
    async with AsyncEngine(bert, device="cpu") as engine:
        other = asyncio.ensure_future(engine.embed(TEXTS[:4]))
        with pytest.raises(kind, match=message):
            await engine.embed(given, **options)
        assert (await other).shape == (4, 64)


async def test_cancelling_frees_the_texts(bert):
    async with AsyncEngine(bert, device="cpu") as engine:
        with slowed(engine, 0.02):
            task = asyncio.ensure_future(engine.embed(iter(lambda: TEXTS[1], None)))
            await until(lambda: engine.stats().finished)
            task.cancel()
            await emptied(engine)
        assert engine.stats().cancelled


async def test_a_text_that_runs_out_of_memory_fails_by_itself(bert):
    def starve(spans):
        if any(len(span.tokens) > 100 for span in spans):
            raise MemoryError

    async with AsyncEngine(bert, device="cpu") as engine:
        with before_forward(engine, starve):
            results = await asyncio.gather(*map(engine.embed, TEXTS[:4]), return_exceptions=True)
    assert [type(each) for each in results] == [numpy.ndarray, RequestFailed, numpy.ndarray, numpy.ndarray]


async def test_the_wrong_call_says_which_to_use(bert, engine, tmp_path):
    with pytest.raises(InvalidRequest, match=r"no modules.json.*Use generate\(\)"):
        await engine.embed("a")
    async with AsyncEngine(bert, device="cpu") as encoder:
        for call in (encoder.generate("a"), encoder.score("a", ["b"]), encoder.rerank("a", ["b"])):
            with pytest.raises(InvalidRequest, match=r"Use embed\(\)"):
                await call
    async with AsyncEngine(save_pooled("bert", tmp_path, reranks=True), device="cpu") as reranker:
        with pytest.raises(InvalidRequest, match=r"Use rerank\(\)"):
            await reranker.embed("a")


async def test_a_decoder_with_a_head_embeds_and_generates_at_once(tiny, engine, tmp_path):
    pooled = save_pooled("qwen3", tmp_path / "pooled", "lasttoken")
    (pooled / "model.safetensors").unlink()
    async with AsyncEngine(variant(tiny, pooled), device="cpu") as both:
        reply, vector = await asyncio.gather(both.generate("The", temperature=0, max_tokens=40), both.embed(TEXTS[3]))
        ids = await both.tokenize(TEXTS[3])
    assert reply.token_ids == (await engine.generate("The", temperature=0, max_tokens=40)).token_ids
    expected = oracle(tiny).model(torch.tensor([ids])).last_hidden_state[0, -1].detach()
    numpy.testing.assert_allclose(vector, expected / expected.norm(), atol=1e-5)


def test_pooling_that_we_lack_is_named(bert, tmp_path):
    folder = variant(bert, tmp_path)
    (folder / "Pooling/config.json").write_text(json.dumps({"pooling_mode_weightedmean_tokens": True}))
    with pytest.raises(ModelError, match="pools by weightedmean"):
        headrace.plan(folder)
