"""Random checkpoints with draft heads under their published names, and those heads in transformers or plain torch."""

import copy
import json

import torch
import transformers
from safetensors.torch import load_file
from transformers.modeling_layers import MtpModel

from tests.checkpoints import SIZES, oracle, save_random_model, variant
from tests.models import families
from tests.models.hybrids import save_hybrid

WIDTH = SIZES["hidden_size"]
HEADS = ["qwen3_5_text", "qwen3_5_moe_text", "qwen4", "qwen4_moe", "deepseek_v3", "deepseek_v32", "glm4_moe"]
HEADS += ["glm_moe_dsa", "deepseek_v4", "glm5_next"]
ASSISTED = {"gemma4": next(iter(families.MODELS)), "gemma4_unified": "gemma4_unified"}


def _parts(name):
    """Returns the prefix of a layer like the head's, the head's prefix, and its other parts' shapes or sources."""
    square, joining = (WIDTH, WIDTH), (WIDTH, 2 * WIDTH)
    qwen = {"mtp.pre_fc_norm_embedding.weight": (WIDTH,), "mtp.pre_fc_norm_hidden.weight": (WIDTH,)}
    if name.startswith("qwen3"):
        return "layers.1.", "mtp.layers.0.", qwen | {"mtp.fc.weight": joining, "mtp.norm.weight": (WIDTH,)}
    if name.startswith("qwen4"):
        others = qwen | {"mtp.fc_embedding.weight": square, "mtp.fc_hidden.weight": square}
        shapes = {
            "hc_norm": (3 * WIDTH,),
            "input_mix_weight_down": (32, 3 * WIDTH),
            "input_mix_weight_up": (3 * WIDTH, 32),
        }
        others |= {f"mtp.hyper_connection_mixer.{part}.weight": shape for part, shape in shapes.items()}
        return "layers.1.", "mtp.layers.0.", others | {"mtp.pre_fc_norm_hidden.weight": (3 * WIDTH,)}
    if name == "deepseek_v4":
        others = {f"{part}.weight": (WIDTH,) for part in ("enorm", "hnorm", "norm")}
        others |= {"e_proj.weight": square, "h_proj.weight": square}
        others |= {"hc_head_fn": (4, 4 * WIDTH), "hc_head_base": (4,), "hc_head_scale": (1,)}
        return "layers.2.", "mtp.0.", {f"mtp.0.{part}": shape for part, shape in others.items()}
    prefix = "model.language_model.layers.2." if name == "glm5_next" else "model.layers.2."
    norms = {f"{prefix}{part}.weight": (WIDTH,) for part in ("enorm", "hnorm", "shared_head.norm")}
    return "layers.1.", prefix, norms | {f"{prefix}eh_proj.weight": joining}


def save_with_head(name, folder):
    if name.startswith("qwen3"):
        plain = save_hybrid(name, folder, num_hidden_layers=2, layer_types=["linear_attention", "full_attention"])
    else:
        plain = families.save_family(name, folder, **{"index_topk_pattern": "FF"} if name == "glm_moe_dsa" else {})
    (like, prefix, others), generator = _parts(name), torch.Generator().manual_seed(1)

    def add_head(weights):
        for key, tensor in list(weights.items()):
            if (
                like in key
                and "visual" not in key
                and "compressor" not in key
                and not (name == "glm5_next" and ".hc_" in key)
            ):
                order = torch.randperm(tensor.numel(), generator=generator)
                weights[prefix + key.partition(like)[2]] = tensor.flatten()[order].view(tensor.shape)
        for key, shape in others.items():
            values = torch.randn(shape, generator=generator)
            weights[key] = 1 + 0.3 * values if len(shape) == 1 else 1.5 * values * shape[1] ** -0.5

    counts = {"mtp_num_hidden_layers" if "qwen" in name else "num_nextn_predict_layers": 1}
    if name == "glm5_next":
        counts = {"text_config": json.loads((plain / "config.json").read_text())["text_config"] | counts}
    return variant(plain, folder / "with a head", add_head, **counts)


def save_assistant(target, folder, **fields):
    config = transformers.AutoConfig.from_pretrained(target)
    own = {"hidden_size": 32, "num_hidden_layers": 2, "layer_types": config.layer_types[-2:], "num_kv_shared_layers": 2}
    text = SIZES | families.GEMMA4 | own | {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
    kind = config.model_type.replace("_text", "_assistant")
    fields = {"text_config": text | {"model_type": config.model_type}, "backbone_hidden_size": WIDTH} | fields
    config = transformers.AutoConfig.for_model(kind, **fields)
    return save_random_model(config, folder, transformers.AutoModelForCausalLM)


def _rms_norm(x, weight, eps):
    return torch.nn.functional.rms_norm(x, weight.shape, weight, eps)


def _input_of(module, run):
    """Returns what `module` is called with during `run`, and the result of that."""
    seen = []
    with module.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
        result = run()
    return seen[-1], result


def _transformers_head(name, folder):
    """Returns the model's hidden states as a function of tokens, and one pass of the head."""
    main = copy.deepcopy(oracle(folder))
    config, mixer = main.config, getattr(main.model, "hyper_connection_mixer", None)
    config.num_mtp_layers, config.mtp_mlp_layer_types = 1, ["sparse"]
    config.mtp_layer_types = ["indexed_attention" if mixer or hasattr(config, "index_topk") else "full_attention"]
    if "qwen" not in name:
        main._keys_to_ignore_on_load_unexpected = [r"model\.layers\.2\."]
    head = MtpModel.from_pretrained(main).eval()
    if name == "glm_moe_dsa":  # its layer also returns the indexer's choice
        head.layers[0].mtp_block.register_forward_hook(lambda _, inputs, outputs: outputs[0])

    def hidden_states(ids):
        run = lambda: main.model(input_ids=ids, use_cache=False).last_hidden_state  # noqa: E731
        return _input_of(mixer, run)[0] if mixer else run()

    def forward(ids, hidden):
        # With no cache, the indexer groups the head's own tokens. With an MtpCache, it counts one before the first too.
        positions = torch.arange(1, ids.shape[1] + 1)[None]
        run = lambda: head.forward_layer(0, hidden, positions, None, input_ids=ids)  # noqa: E731
        carried, out = _input_of(head.layers[0].hyper_connection_mixer, run) if mixer else 2 * [run()]
        return main.lm_head(out), carried

    return hidden_states, forward


def _one_layer_model(folder, prefix, scratch, **fields):
    """Has transformers load the head's decoder layer as the only layer of a model."""
    config = json.loads((folder / "config.json").read_text())
    fields["num_hidden_layers"] = 1

    def keep(weights):
        root = next(key for key in weights if "layers.0." in key and "visual" not in key).partition("layers.0.")[0]
        layer = {
            f"{root}layers.0.{key.removeprefix(prefix)}": each
            for key, each in weights.items()
            if key.startswith(prefix)
        }
        for key in [key for key in weights if "layers." in key or key.startswith("mtp.")]:
            del weights[key]
        weights.update(layer)

    changes = {"text_config": config["text_config"] | fields} if "text_config" in config else fields
    return oracle(variant(folder, scratch, keep, **changes)).get_decoder()


def _deepseek_v4_head(folder, scratch):
    """As the model's own inference code has it: the projected embedding is added to each projected stream."""
    main, weights = (
        oracle(folder),
        {key.removeprefix("mtp.0."): each for key, each in load_file(folder / "model.safetensors").items()},
    )
    block = _one_layer_model(folder, "mtp.0.", scratch, layer_types=["sliding_attention"], mlp_layer_types=["moe"])
    block.hc_head.load_state_dict({f"hc_{part}": weights[f"hc_head_{part}"] for part in ("fn", "base", "scale")})
    block.norm.load_state_dict({"weight": weights["norm.weight"]})

    def forward(ids, hidden):
        embedded = _rms_norm(main.model.embed_tokens(ids), weights["enorm.weight"], 1e-6) @ weights["e_proj.weight"].T
        streams = _rms_norm(hidden, weights["hnorm.weight"], 1e-6) @ weights["h_proj.weight"].T + embedded[:, :, None]
        with block.layers[0].register_forward_pre_hook(lambda _, inputs: (streams,)):
            carried, out = _input_of(block.hc_head, lambda: block(input_ids=ids, use_cache=False).last_hidden_state)
        return main.lm_head(out), carried

    return lambda ids: _input_of(main.model.hc_head, lambda: main.model(input_ids=ids, use_cache=False))[0], forward


def _glm5_next_head(folder, scratch):
    """This is DeepSeek V3's head around GLM's sparse attention, with one residual stream."""
    main, prefix = oracle(folder), "model.language_model.layers.2."
    weights = {key.removeprefix(prefix): each for key, each in load_file(folder / "model.safetensors").items()}
    kinds = {"layer_types": ["indexed_attention"], "mlp_layer_types": ["sparse"], "indexer_types": ["full"]}
    layer, decoder = _one_layer_model(folder, prefix, scratch, **kinds).layers[0], main.get_decoder()

    def forward(ids, hidden):
        parts = (decoder.embed_tokens(ids), weights["enorm.weight"]), (hidden, weights["hnorm.weight"])
        x = torch.cat([_rms_norm(*part, 1e-5) for part in parts], dim=-1) @ weights["eh_proj.weight"].T
        x = x + layer.self_attn(layer.input_layernorm(x), attention_mask=torch.arange(ids.shape[1] + 1)[None])[0]
        x = _rms_norm(x + layer.mlp(layer.post_attention_layernorm(x)), weights["shared_head.norm.weight"], 1e-5)
        return main.lm_head(x), x

    return lambda ids: decoder(input_ids=ids, use_cache=False).last_hidden_state, forward


def head_oracle(name, folder, scratch):
    """Returns a function of the known tokens and the drafts, which gives the logits that each draft came from."""
    written = {"deepseek_v4": _deepseek_v4_head, "glm5_next": _glm5_next_head}
    hidden_states, forward = written[name](folder, scratch) if name in written else _transformers_head(name, folder)

    @torch.no_grad()
    def logits(tokens, drafts):
        hidden, rows = hidden_states(torch.tensor([tokens[:-1]])), []
        for count in range(len(drafts)):
            out, carried = forward(torch.tensor([tokens[1:] + drafts[:count]]), hidden)
            hidden = torch.cat([hidden, carried[:, -1:]], dim=1)
            rows.append(out[0, -1])
        return torch.stack(rows)

    return logits


def assistant_oracle(target, folder):
    main = oracle(target)
    assistant = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager").eval()

    @torch.no_grad()
    def logits(tokens, drafts):
        out = main.model(input_ids=torch.tensor([tokens[:-1]]), use_cache=False, return_shared_kv_states=True)
        hidden, shared, rows = out.last_hidden_state[:, -1:], dict(out.shared_kv_states), []
        shared["sliding_attention"] = [
            each[:, :, -main.config.sliding_window :] for each in shared["sliding_attention"]
        ]
        for token in [tokens[-1], *drafts[:-1]]:
            inputs = torch.cat([main.get_input_embeddings()(torch.tensor([[token]])), hidden], dim=-1)
            out = assistant(
                inputs_embeds=inputs, position_ids=torch.tensor([[len(tokens) - 1]]), shared_kv_states=shared
            )
            hidden = out.last_hidden_state
            rows.append(out.logits[0, 0])
        return torch.stack(rows)

    return logits
