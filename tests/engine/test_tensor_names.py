"""A trainer's tensors reach the right place. The oracle is the checkpoint that transformers loaded them from."""

import contextlib
import hashlib

import peft
import pytest
import sentence_transformers
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp._common_utils import FSDP_WRAPPED_MODULE

from headrace import InvalidRequest, ModelError
from headrace.engine.weights.spool import Spool
from headrace.engine.weights.updates import Stager
from headrace.models.builder import Shard
from headrace.models.source import ModelSource
from tests.checkpoints import save_random, save_random_model, variant
from tests.models.adapters import base_model
from tests.models.encoders import save_pooled
from tests.models.families import MODELS, save_family
from tests.small_configs import small_config

EMBEDDINGS, HEAD = "model.embed_tokens.weight", "lm_head.weight"


@contextlib.contextmanager
def staging(folder):
    """Yields the checkpoint's tensors that the model reads, and a function that gives an update's."""
    source = ModelSource(str(folder))
    recording = source.record(torch.float32, None, 64, Shard())
    with contextlib.closing(Spool(None)) as spool:
        stager = Stager(source, [recording], spool)

        def stage(pairs):
            return {name: each.tensor.read() for name, each in stager.stage(pairs, lambda: None).given.items()}

        yield {name: source.tensors[name].read() for name in source.used}, stage


def check_one_at_a_time(folder, pairs):
    with staging(folder) as (expected, stage):
        found = {name: tensor for pair in pairs for name, tensor in stage([pair]).items()}
    torch.testing.assert_close(found, expected, atol=0, rtol=0, check_dtype=False)


def transpose_experts(weights):
    weights.update({name: tensor.mT for name, tensor in weights.items() if ".experts." in name})


FAMILIES = [
    "gpt2",
    "mixtral",
    "gpt_oss",
    "granite4",
    "lfm2_moe",
    "nemotron_h",
    "gemma4 with experts and keys as values",
]
WRAPPERS = ["gemma3", "llava_next", "smolvlm", "qwen2_5_vl", "qwen3_5_moe", "qwen3_vl_moe"]


@pytest.mark.parametrize("family", FAMILIES + WRAPPERS)
def test_each_tensor_of_a_state_dict_is_placed_by_itself(family, tmp_path):
    if family in WRAPPERS:
        folder = save_random_model(small_config(family), tmp_path)
    else:
        folder = (save_family if family in MODELS else save_random)(family, tmp_path)
    check_one_at_a_time(folder, base_model(folder).state_dict().items())


def test_experts_that_were_published_transposed_take_transformers_layout(tmp_path):
    config = small_config("qwen3_vl_moe")
    config.text_config.moe_intermediate_size = 24
    plain = save_random_model(config, tmp_path / "plain")
    check_one_at_a_time(variant(plain, tmp_path / "turned", transpose_experts), base_model(plain).state_dict().items())


@pytest.mark.parametrize("model_type", ["bert", "qwen3"])
def test_a_sentence_transformers_modules_are_placed(model_type, tmp_path):
    folder = save_pooled(model_type, tmp_path, mode="lasttoken" if model_type == "qwen3" else "mean", dense=24)
    check_one_at_a_time(
        folder, sentence_transformers.SentenceTransformer(str(folder), device="cpu").state_dict().items()
    )


def as_fsdp_names_it(module):
    """FSDP itself needs an accelerator."""
    return torch.nn.ModuleDict({FSDP_WRAPPED_MODULE: module})


def compiled(module):
    return torch.compile(module, backend="eager")


@pytest.mark.parametrize("wrap", [compiled, checkpoint_wrapper, as_fsdp_names_it, torch.nn.DataParallel])
def test_the_model_and_each_of_its_layers_may_be_wrapped(tiny, wrap):
    model = base_model(tiny)
    model.model.layers = torch.nn.ModuleList(map(wrap, model.model.layers))
    pairs = list(torch.nn.Module.named_parameters(wrap(model)))  # as a parent module lists them
    assert not {name for name, _ in pairs} & base_model(tiny).state_dict().keys()
    check_one_at_a_time(tiny, pairs)


def test_a_merged_peft_model_gives_what_unloading_it_would(tmp_path):
    base = save_random("mixtral", tmp_path / "base")
    targets = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
    settings = peft.LoraConfig(**targets, modules_to_save=["lm_head"], init_lora_weights=False)
    policy = peft.get_peft_model(base_model(base), settings)
    policy.base_model.model.lm_head.modules_to_save.default.weight.data *= 2
    policy.merge_adapter()
    pairs = [(name, tensor.clone()) for name, tensor in policy.named_parameters()]
    with staging(base) as (_, stage), pytest.raises(ModelError, match=r"lora_A.*merge_adapter"):
        stage(pairs)
    policy.merge_and_unload().save_pretrained(tmp_path / "merged")
    check_one_at_a_time(tmp_path / "merged", [pair for pair in pairs if "lora_" not in pair[0]])


def test_a_tied_head_must_equal_the_embeddings_or_stands_for_them(tmp_path):
    folder = save_random("llama", tmp_path / "tied", tie_word_embeddings=True)
    tensors = {name: 2 * tensor for name, tensor in base_model(folder).state_dict().items()}
    differing = torch.cat([tensors[HEAD][:-1], -tensors[HEAD][-1:]])
    with staging(folder) as (_, stage):
        for wrong in (tensors | {HEAD: differing}, {HEAD: tensors[HEAD]}):
            with pytest.raises(ModelError, match="tied"):
                stage(wrong)
        assert stage({HEAD: tensors[HEAD] / 2}) == {}
        assert stage({name: tensors[name] for name in tensors.keys() - {EMBEDDINGS}})[EMBEDDINGS].equal(tensors[HEAD])
        assert stage({HEAD: tensors[HEAD]}) == {}
    as_head = variant(folder, tmp_path / "as head", lambda weights: weights.update({HEAD: weights.pop(EMBEDDINGS)}))
    check_one_at_a_time(as_head, base_model(folder).named_parameters())


@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
@pytest.mark.parametrize("listing", ["named_parameters", "state_dict"])
@pytest.mark.parametrize(
    ("settings", "accepted"),
    [
        ({"modules_to_save": ["embed_tokens"]}, ""),
        ({"modules_to_save": ["lm_head"]}, ""),
        ({"modules_to_save": ["embed_tokens", "lm_head"]}, ""),
        ({"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}, "state_dict"),
        ({"trainable_token_indices": [3, 5]}, "named_parameters state_dict"),
    ],
)
def test_a_tied_model_takes_pefts_embeddings_only_if_its_head_follows_them(tmp_path, settings, accepted, listing):
    folder = save_random("llama", tmp_path, tie_word_embeddings=True)
    policy = peft.get_peft_model(base_model(folder), peft.LoraConfig(target_modules=["o_proj"], **settings))
    for weight in (each for each in policy.parameters() if each.requires_grad):
        weight.data += torch.randn_like(weight)
    table = policy.get_input_embeddings()(torch.arange(policy.config.vocab_size))
    head = policy.get_output_embeddings()(torch.eye(policy.config.hidden_size)).T
    policy.merge_adapter()
    tensors = {name: each for name, each in dict(getattr(policy, listing)()).items() if "lora_" not in name}
    with staging(folder) as (_, stage):
        if "trainable_token_indices" in settings:
            with pytest.raises(ModelError, match="leave out those with trainable_tokens_"):
                stage(tensors)
            tensors = {name: each for name, each in tensors.items() if "trainable_tokens_" not in name}
        if listing in accepted:
            assert stage(tensors)[EMBEDDINGS].equal(table) and table.equal(head)
        else:
            with pytest.raises(ModelError, match="tied"):
                stage(tensors)


def test_lightnings_and_trls_names_and_numpy_values_are_taken(tiny):
    tensors = base_model(tiny).state_dict()
    check_one_at_a_time(tiny, [(f"_forward_module.{name}", each.numpy()) for name, each in tensors.items()])
    value_head = [("v_head.summary.weight", torch.ones(1, 64))]
    check_one_at_a_time(tiny, [(f"pretrained_model.{name}", each) for name, each in tensors.items()] + value_head)


class Sharded(torch.Tensor):
    def full_tensor(self):
        raise AssertionError("this would wait for the trainer's other ranks")


def test_what_would_be_lost_is_refused_by_name(tmp_path):
    folder = save_random("mixtral", tmp_path, tie_word_embeddings=True)
    name = "model.layers.0.mlp.experts.down_proj"
    stacked = base_model(folder).state_dict()[name]
    with staging(folder) as (_, stage):
        for pair, error, named in (
            ((f"policy.{name}", stacked), ModelError, "has no policy"),
            (("lm_head.bias", torch.ones(333)), ModelError, "has no lm_head.bias"),
            (("model.layers.0.visual_gate.weight", stacked), ModelError, "has no"),
            (("model.layers.0._flat_param", stacked), ModelError, "summon_full_params"),
            ((name, stacked[1:]), ModelError, "shape"),
            ((name, stacked[0]), ModelError, "shape"),
            ((name, stacked.flatten()), ModelError, "gather"),
            ((name, stacked.as_subclass(Sharded)), InvalidRequest, "full_tensor"),
            ((name, stacked.tolist()), InvalidRequest, "a str and a list"),
        ):
            with pytest.raises(error, match=named):
                stage([pair])


def test_a_batch_jobs_stamp_has_the_names_that_transformers_gave(tmp_path):
    folder = save_random("mixtral", tmp_path)
    source, tensors = ModelSource(str(folder)), base_model(folder).state_dict()
    with contextlib.closing(Spool(None)) as spool:
        new = Stager(source, [source.record(torch.float32, None, 64, Shard())], spool).stage(tensors, lambda: None)
    expected = {name: hashlib.sha256(tensor.numpy().tobytes()).hexdigest() for name, tensor in tensors.items()}
    assert dict(each.stamp for each in new.given.values()) == expected
