"""From a Whisper checkpoint of Transformers' to a model of CTranslate2's, without PyTorch."""

import itertools
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import msgspec
import numpy as np

from voxloom.stream import validation
from voxloom.stream.catalogue.checkpoints import Tensors

T = TypeVar("T")

VERSION = 1  # Raise it when what is written changes, so that cached models are made again.

_Size = Annotated[int, msgspec.Meta(ge=1, le=1024)]
_TIMESTAMPS = 1501  # the last tokens, which older tokenisers leave out


class _Generation(msgspec.Struct, kw_only=True):
    """The keys of `generation_config.json`. Older checkpoints have them in `config.json`."""

    suppress_tokens: list[int] | None = None
    begin_suppress_tokens: list[int] | None = None
    alignment_heads: list[tuple[int, int]] | None = None


class _Config(_Generation, kw_only=True):
    encoder_layers: _Size
    encoder_attention_heads: _Size
    decoder_layers: _Size
    decoder_attention_heads: _Size
    activation_function: Literal["gelu"] = "gelu"
    scale_embedding: bool = False
    max_source_positions: Literal[1500] = 1500
    max_target_positions: Literal[448] = 448


def convert(files: Mapping[str, Path], target: Path) -> None:
    """Write a checkpoint's files, given by name, as an 8-bit model. Raises ValueError."""
    from ctranslate2.specs import WhisperSpec

    if (kind := _read(files["config.json"], dict[str, Any]).get("model_type")) != "whisper":
        raise ValueError(f"not a Whisper model: the model_type in its config.json is {kind!r}")
    config = _read(files["config.json"], _Config)
    if config.scale_embedding:
        raise ValueError("config.json: scale_embedding is set, which CTranslate2's Whisper lacks")
    tokenizer = _tokenizer(files)
    spec = WhisperSpec(
        config.encoder_layers,
        config.encoder_attention_heads,
        config.decoder_layers,
        config.decoder_attention_heads,
    )
    tensors = Tensors(
        [path for name, path in files.items() if not name.endswith((".json", ".txt"))]
    )
    _set_weights(spec, tensors)
    tokens = _vocabulary(tokenizer, len(spec.decoder.embeddings.weight))
    spec.register_vocabulary(tokens)
    own = files.get("generation_config.json")
    _set_config(spec.config, config, _read(own, _Generation) if own else config, tokens)
    spec.validate()
    spec.optimize("int8_float32")
    spec.save(str(target))
    (target / "tokenizer.json").write_text(tokenizer.to_str(), "utf-8")


def _read(path: Path, kind: type[T]) -> T:
    try:
        return validation.checked(json.loads(path.read_bytes()), kind)
    except (OSError, ValueError, RecursionError) as error:
        raise ValueError(f"{path.name}: {error}") from None


def _tokenizer(files: Mapping[str, Path]) -> Any:
    """Many fine-tunes have only the files of Transformers' slow tokeniser."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    try:
        if "tokenizer.json" in files:
            return Tokenizer.from_file(str(files["tokenizer.json"]))
        made = Tokenizer(models.BPE.from_file(str(files["vocab.json"]), str(files["merges.txt"])))
    except Exception as error:  # It raises nothing narrower.
        raise ValueError(f"cannot read its tokeniser: {error}") from None
    made.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    made.decoder = decoders.ByteLevel()
    added = _read(files["added_tokens.json"], dict[str, int])
    made.add_special_tokens(sorted(added, key=added.__getitem__))
    return made


def _vocabulary(tokenizer: Any, size: int) -> list[str]:
    last = tokenizer.token_to_id("<|notimestamps|>")
    tokens = [tokenizer.id_to_token(id) for id in range(size - _TIMESTAMPS)]
    if last != len(tokens) - 1 or None in tokens:
        raise ValueError(f"its tokeniser is not Whisper's for the {size:,} tokens of its weights")
    return tokens + [f"<|{step * 0.02:.2f}|>" for step in range(_TIMESTAMPS)]


def _set_config(written: Any, config: _Config, own: _Generation, tokens: list[str]) -> None:
    written.suppress_ids = own.suppress_tokens or []
    written.suppress_ids_begin = own.begin_suppress_tokens or []
    if any(not 0 <= id < len(tokens) for id in written.suppress_ids + written.suppress_ids_begin):
        raise ValueError("it suppresses a token that it does not have")
    first, last = tokens.index("<|startoftranscript|>"), tokens.index("<|translate|>")
    written.lang_ids = list(range(first + 1, last))
    layers = config.decoder_layers
    heads = list(itertools.product(range(layers), range(config.decoder_attention_heads)))
    # A distilled model may list its teacher's heads. OpenAI's default is the upper layers.
    is_listed = own.alignment_heads and {*own.alignment_heads} <= {*heads}
    upper = [head for head in heads if head[0] >= layers // 2]
    written.alignment_heads = own.alignment_heads if is_listed else upper


def _set_weights(spec: Any, tensors: Tensors) -> None:
    def linear(target: Any, *names: str) -> None:
        """Several are stacked into one. The keys of an attention have no bias."""
        weights = [tensors[f"{name}.weight"] for name in names]
        biases = [
            np.zeros(len(own), own.dtype) if name.endswith("k_proj") else tensors[f"{name}.bias"]
            for name, own in zip(names, weights, strict=True)
        ]
        target.weight, target.bias = np.concatenate(weights), np.concatenate(biases)

    def norm(target: Any, name: str) -> None:
        target.gamma, target.beta = tensors[f"{name}.weight"], tensors[f"{name}.bias"]

    def attention(target: Any, name: str, *groups: Sequence[str]) -> None:
        for own, group in zip(target.linear, [*groups, ["out"]], strict=True):
            linear(own, *(f"{name}.{part}_proj" for part in group))
        norm(target.layer_norm, f"{name}_layer_norm")

    for side, half in ("encoder", spec.encoder), ("decoder", spec.decoder):
        half.position_encodings.encodings = tensors[f"{side}.embed_positions.weight"]
        norm(half.layer_norm, f"{side}.layer_norm")
        if f"{side}.layers.{len(half.layer)}.fc1.weight" in tensors:
            raise ValueError(f"its weights have more {side} layers than config.json says")
        for number, layer in enumerate(half.layer):
            name = f"{side}.layers.{number}"
            attention(layer.self_attention, f"{name}.self_attn", ["q", "k", "v"])
            if side == "decoder":
                attention(layer.attention, f"{name}.encoder_attn", ["q"], ["k", "v"])
            linear(layer.ffn.linear_0, f"{name}.fc1")
            linear(layer.ffn.linear_1, f"{name}.fc2")
            norm(layer.ffn.layer_norm, f"{name}.final_layer_norm")
    linear(spec.encoder.conv1, "encoder.conv1")
    linear(spec.encoder.conv2, "encoder.conv2")
    # The embeddings are also the output layer as a rule, and are then saved under either name.
    names = [x for x in ("decoder.embed_tokens.weight", "proj_out.weight") if x in tensors]
    spec.decoder.embeddings.weight = tensors[names[0] if names else "decoder.embed_tokens.weight"]
    spec.decoder.projection.weight = tensors[names[-1]]
