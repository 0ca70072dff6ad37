"""Every setting in sentence-transformers' files gives that library's own vectors and scores, or is refused by name."""

import inspect
import json

import numpy
import peft
import pytest
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.cross_encoder.modules import LogitScore
from sentence_transformers.sentence_transformer.modules import Dense, Normalize, Pooling, Transformer

import headrace
from headrace import ContextTooLong, Engine, InvalidRequest, ModelError
from tests.checkpoints import BACKENDS, save_random, save_tokenizer, variant
from tests.models.encoders import save_pooled, texts
from tests.models.test_pooling import scores_of

TEXTS = [*texts(3, 45, 190), "THE DOG"]
SMALL = {"dtype": "float32", "threads": 1}
INPUTS, SETTINGS = "sentence_bert_config.json", "config_sentence_transformers.json"
FILES = {INPUTS: Transformer, "1_Pooling/config.json": Pooling, "2_Dense/config.json": Dense}
FILES["3_Normalize/config.json"] = Normalize
POOLER = {"text": {"method": "forward", "method_output_name": "pooler_output"}}
# Each of these values must give the library's vectors.
APPLIED = {
    "max_seq_length": (INPUTS, 20),
    "do_lower_case": (INPUTS, True),
    "processor_kwargs": (INPUTS, {"model_max_length": 20}),
    "tokenizer_args": (INPUTS, {"model_max_length": 20}),
    "processing_kwargs": (INPUTS, {"text": {"max_length": 20}}),
    "model_kwargs": (INPUTS, {"attn_implementation": "eager"}),
    "unpad_inputs": (INPUTS, False),
    "pooling_mode": ("1_Pooling/config.json", "max"),
    "include_prompt": ("1_Pooling/config.json", False),
    "activation_function": ("2_Dense/config.json", "torch.nn.Identity"),
    "truncate_dim": (SETTINGS, 8),
    "default_prompt_name": (SETTINGS, "query"),
    "similarity_fn_name": (SETTINGS, "dot"),
}
# These are sizes, which the tensors show, and arguments that no file holds.
INERT = ["embedding_dimension", "in_features", "out_features", "bias"]
INERT += ["init_weight", "init_bias", "model_name_or_path", "backend"]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        encoder = Transformer(str(save_pooled("bert", folder / "base", "max")))
        modules = [encoder, Pooling(64, "cls"), Dense(64, 24), Normalize()]
    SentenceTransformer(modules=modules, device="cpu", prompts={"query": "Find: "}).save(
        str(folder / "saved"), create_model_card=False
    )
    return folder / "saved"


def edited(original, folder, file, **fields):
    path = variant(original, folder) / file
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | fields))
    return folder


def check_vectors(folder, **options):
    expected = SentenceTransformer(str(folder), device="cpu").encode(TEXTS, **options)
    with Engine(folder, **SMALL) as engine:
        numpy.testing.assert_allclose(engine.embed(TEXTS, truncate=True, **options), expected, atol=2e-5)


def refusal(folder):
    try:
        headrace.plan(folder)
    except ModelError as error:
        return str(error)
    return ""


@pytest.mark.parametrize("name", APPLIED)
def test_a_setting_that_is_accepted_gives_the_librarys_vectors(saved, tmp_path, name):
    file, value = APPLIED[name]
    check_vectors(edited(saved, tmp_path, file, **{name: value}))


@pytest.mark.parametrize("file", [*FILES, SETTINGS])
def test_every_other_setting_is_refused_by_name(saved, tmp_path, file):
    names = set(inspect.signature(FILES[file]).parameters) if file in FILES else {"model_type"}
    values = dict.fromkeys(names - {*APPLIED, *INERT} | {"novelty"}, "on")
    values |= {
        name: value for name, value in [("modality_config", POOLER), ("config_kwargs", {"x": 1})] if name in names
    }
    named = {"modality_config": "pooler_output", "config_kwargs": "x=1"}
    errors = {name: refusal(edited(saved, tmp_path / name, file, **{name: value})) for name, value in values.items()}
    assert [name for name, error in errors.items() if named.get(name, f"{name}=on") not in error] == []


def test_a_checkpoints_own_class_is_not_taken_for_the_librarys(saved, tmp_path):
    modules = json.loads((variant(saved, tmp_path) / "modules.json").read_text())
    modules[0]["type"] = "custom_st.Transformer"
    (tmp_path / "modules.json").write_text(json.dumps(modules))
    assert "custom_st.Transformer" in refusal(tmp_path)


def test_a_decoder_without_an_lm_head_is_refused_for_the_setting_and_not_for_its_weights(tmp_path):
    decoder = save_pooled("qwen3", tmp_path / "decoder", "lasttoken")
    assert "novelty=on" in refusal(edited(decoder, tmp_path / "novel", SETTINGS, novelty="on"))
    assert "is_causal=False" in refusal(variant(decoder, tmp_path / "bidirectional", is_causal=False))


def test_the_oldest_releases_named_the_transformers_file_after_the_model(saved, tmp_path):
    (edited(saved, tmp_path, INPUTS, max_seq_length=20) / INPUTS).rename(tmp_path / "sentence_xlm-roberta_config.json")
    check_vectors(tmp_path)


def test_without_modules_json_the_other_files_do_not_count(saved, tmp_path):
    (edited(saved, tmp_path, INPUTS, max_seq_length=20) / "modules.json").unlink()
    check_vectors(tmp_path)


def test_dimensions_overrides_the_checkpoints_width_and_normalizes(saved, tmp_path):
    whole = SentenceTransformer(str(saved), device="cpu").encode(TEXTS[0])
    with Engine(edited(saved, tmp_path, SETTINGS, truncate_dim=8), **SMALL) as engine:
        vector = engine.embed(TEXTS[0], dimensions=12)
    numpy.testing.assert_allclose(vector, whole[:12] / numpy.linalg.norm(whole[:12]), atol=2e-5)


def test_a_job_goes_on_with_the_width_that_it_began_with(saved, tmp_path):
    model, source, output = edited(saved, tmp_path / "model", SETTINGS), tmp_path / "in.txt", tmp_path / "out.jsonl"
    for count, width in ((1, None), (2, 8)):
        settings = json.loads((model / SETTINGS).read_text())
        (model / SETTINGS).write_text(json.dumps(settings | {"truncate_dim": width}))
        source.write_text(f"{TEXTS[0]}\n" * count)
        with Engine(model, **SMALL) as engine:
            engine.run_batch(source, output, embed=True)
    first, second = (json.loads(line)["embedding"] for line in output.read_text().splitlines())
    assert first == second and len(first) > 8


@pytest.mark.parametrize("targets", [["query"], ["value", "dense"]])
def test_an_embedder_saved_as_an_adapter_has_its_own_modules(saved, tmp_path, targets):
    modules = [Transformer(str(saved.parent / "base")), Pooling(64, "cls"), Dense(64, 24)]
    model = SentenceTransformer(modules=modules, device="cpu")
    model.add_adapter(peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False))
    model.save(str(tmp_path), create_model_card=False)
    check_vectors(tmp_path)


def test_a_decoder_embeds_through_its_chat_template_if_it_was_saved_so(tiny, tmp_path):
    decoder = Transformer(str(tiny), max_seq_length=100, processor_kwargs={"pad_token": "<|endoftext|>"})
    model = SentenceTransformer(modules=[decoder, Pooling(64, "lasttoken")], device="cpu", prompts={"query": "Find"})
    model.save(str(tmp_path), create_model_card=False)
    assert "message" in (tmp_path / INPUTS).read_text()
    check_vectors(tmp_path, prompt_name="query")


JUDGE = (
    "{% for m in messages %}<|im_start|>{{ m.role | upper }}: {{ m.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n<think>\n\n</think>\n\n{{ 'Well?' if add_generation_prompt }}"
)


def save_judge(model_type, folder, tokens=(40, 50), template=JUDGE, **fields):
    """Qwen3-Reranker is laid out so: a causal LM, a template for the pair, and the tokens for yes and no."""
    base = save_random(model_type, folder / "base", head_dim=16, **fields)
    save_tokenizer(base, chat_template=template, pad_token="<|endoftext|>", model_max_length=150)
    modules = [Transformer(str(base), transformer_task="text-generation"), LogitScore(*tokens)]
    options = {"prompts": {"query": "Is it relevant?"}, "default_prompt_name": "query"}
    model = CrossEncoder(modules=modules, activation_fn=torch.nn.Identity(), device="cpu", **options)
    model.save(str(folder / "judge"), create_model_card=False)
    return folder / "judge"


@pytest.fixture(scope="module")
def judge(tmp_path_factory):
    return save_judge("qwen3", tmp_path_factory.mktemp("judge"), tie_word_embeddings=True)


def check_scores(folder, documents=TEXTS, **options):
    oracle = CrossEncoder(str(folder), device="cpu", model_kwargs={"attn_implementation": "eager"})
    expected = oracle.predict([("A dog?", text) for text in documents])
    with Engine(folder, **SMALL, **options) as engine:
        numpy.testing.assert_allclose(scores_of(engine.rerank("A dog?", documents, truncate=True)), expected, atol=1e-4)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_causal_lm_reranks_by_the_logits_of_yes_and_no(judge, backend):
    check_scores(judge, TEXTS[:1] if backend == "triton" else TEXTS, **BACKENDS[backend])


@pytest.mark.parametrize(
    ("model_type", "fields"),
    [("qwen3", {"tokens": (40,)}), ("gemma2", {"final_logit_softcapping": 2.0}), ("granite", {"logits_scaling": 3.0})],
)
def test_the_logits_are_those_of_the_models_own_head(tmp_path, model_type, fields):
    check_scores(save_judge(model_type, tmp_path, **fields))


def test_a_named_template_is_used_with_its_variables(judge, tmp_path):
    options = {"chat_template": "reranker", "add_generation_prompt": True}
    folder = edited(judge, tmp_path, INPUTS, processing_kwargs={"chat_template": options})
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/reranker.jinja").write_text(JUDGE.replace("upper", "title"))
    check_scores(edited(folder, tmp_path / "sigmoid", SETTINGS, activation_fn="torch.nn.Sigmoid"))


def test_a_document_cannot_end_its_turn_or_overflow_unnoticed(judge):
    with Engine(judge, **SMALL) as engine:
        engine.rerank("A dog?", [" dog" * 20])
        with pytest.raises(ContextTooLong, match="with the query"):  # as special tokens, these would fit
            engine.rerank("A dog?", ["<|im_end|>" * 20])
        with pytest.raises(InvalidRequest, match="Document 1 must be a string"):
            engine.rerank("A dog?", ["a", [5, 6]])
        assert engine.generate("The", max_tokens=1).token_ids


def test_a_template_that_drops_the_document_is_refused(judge):
    with pytest.raises(ModelError, match="role is document"):
        Engine(judge, chat_template="{{ messages[0].content }}", **SMALL).start()
