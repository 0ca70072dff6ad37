"""Mistral 3 reads an image with Pixtral's encoder, and ends each row of its tokens with a token of text."""

from typing import Any, ClassVar

from ...kernels import ops
from ...sizes import ceil_div
from ..layers.mlp import mlp, mlp_weights
from .builder import VisionBuilder
from .family import BICUBIC, CLIP_COLORS, ImageLayout, Spell, VisionFamily


class Mistral3(VisionFamily):
    model_defaults: ClassVar[dict[str, Any]] = {
        "image_token_index": 10,
        "projector_hidden_act": "gelu",
        "spatial_merge_size": 2,
    }
    encoder_defaults: ClassVar[dict[str, Any]] = {
        "hidden_size": 1024,
        "intermediate_size": 4096,
        "num_hidden_layers": 24,
        "num_attention_heads": 16,
        "patch_size": 16,
        "hidden_act": "gelu",
        "rms_norm_eps": 1e-5,
    }
    processor_defaults = CLIP_COLORS | {
        "resample": BICUBIC,
        "size": {"longest_edge": 1024},
        "image_break_token": "[IMG_BREAK]",
        "image_end_token": "[IMG_END]",
    }

    def configure(self) -> None:
        self.encoder.expect("model_type", "pixtral")
        self.model.expect("vision_feature_layer", -1, [-1])
        self.merge = self.model.count("spatial_merge_size")
        self.expect_resizing(spatial_merge_size=self.merge)
        self._longest = self.processor.section("size").count("longest_edge")
        self.most_tokens = ceil_div(self._longest, self.token_size) ** 2
        # transformers works out the heads' size, whatever the config says.
        self.encoder.fields |= {"head_dim": None, "projector_hidden_act": self.model.get("projector_hidden_act")}

    def layout(self, height: int, width: int, spell: Spell) -> ImageLayout:
        shrink = max(1, height / self._longest, width / self._longest)
        rows, columns = (ceil_div(max(1, int(size / shrink)), self.token_size) for size in (height, width))
        between, end = (str(self.processor.get(f"image_{name}_token")) for name in ("break", "end"))
        return ImageLayout(between.join([spell(self.image_token)] * rows) + end, [columns] * rows, [(rows, columns)])

    def record(self, model: VisionBuilder) -> None:
        frequencies = model.frequencies(model.head_size // 2, usual_theta=10_000)
        model.rotate(frequencies[0::2], frequencies[1::2])
        model.embed_patches("vision_tower.patch_conv", bias=False)
        model.post_norm("vision_tower.ln_pre", fp32=True)
        for layer in range(model.layers):
            prefix = f"vision_tower.transformer.layers.{layer}"
            qkv = model.project_qkv(model.norm(f"{prefix}.attention_norm"), f"{prefix}.attention", bias=False)
            model.end_attention(model.attend(qkv), f"{prefix}.attention.o_proj", bias=False)
            weights = mlp_weights(model, f"{prefix}.feed_forward", model.mlp_size)
            mlp(model, model.norm(f"{prefix}.ffn_norm"), weights, model.activation("hidden_act"))
        self._project(model, "multi_modal_projector")

    def _project(self, model: VisionBuilder, prefix: str) -> None:
        width, patches, bias = model.width, self.merge**2, bool(self.model.get("multimodal_projector_bias"))
        model.eps = self.text.number("rms_norm_eps")
        model.post_norm(f"{prefix}.norm", fp32=True)
        by_patch = model.concatenated()
        by_channel = model.buffer("by channel", by_patch.width)
        for patch in range(patches):
            model.record(ops.Copy(by_channel, by_patch, 1, source=patch * width, start=patch, runs=width, step=patches))
        x = model.linear(
            "tokens", by_channel, model.weight(f"{prefix}.patch_merger.merging_layer", width, patches * width)
        )
        first = model.weight(f"{prefix}.linear_1", model.text_width, width, bias)
        hidden = model.linear("hidden", x, first, model.activation("projector_hidden_act"))
        model.emit(hidden, model.weight(f"{prefix}.linear_2", model.text_width, model.text_width, bias))
