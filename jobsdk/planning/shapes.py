"""A model's sizes, from the shapes of its tensors or else from its config."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

NF4_BYTES = 0.5 + 1 / 64 + 4 / (64 * 256)  # with its doubly quantised scales

_IN_LAYER = re.compile(r"(.*?)\.(\d+)\.(.+)")
_ROUTED = re.compile(r"(?<!shared_)experts\.")
_HEAD = re.compile(r"(lm_head|embed_out|^output)\.weight$")
_FUSED_QKV = re.compile(r"query_key_value|c_attn|qkv|W_pack", re.IGNORECASE)
_CHANGES_LOGITS = re.compile(r"(final_)?logits?_|(lm_head|output)_multiplier|unpadded_vocab_size")
# transformers' defaults for these types, which their config files leave out.
_TIED = {"bloom", "falcon", "gemma", "gemma2", "gpt2", "gpt_bigcode", "mpt", "opt"}
_LEARNT_POSITIONS = {"gpt2", "gpt_bigcode", "gpt_neo", "opt"}
_UNGATED = {
    *_LEARNT_POSITIONS,
    "bloom",
    "codegen",
    "falcon",
    "gpt_neox",
    "gptj",
    "mpt",
    "phi",
    "starcoder2",
}
_NO_FUSED_ATTENTION = {"bloom", "codegen", "gpt_neo", "gpt_oss", "gptj", "mpt"}
_ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}


@dataclass(frozen=True, slots=True)
class Tensor:
    shape: tuple[int, ...]
    bytes_each: float

    @property
    def count(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class Shapes:
    """Counts are of parameters as loaded, so a tied output layer counts once."""

    parameters: int
    stored_bytes: int
    bytes_each: float
    """Of most of the stored weights."""
    tensors: int
    linear: int
    """In the layers' plain matrices, which alone are put in 4 bits."""
    routed: int
    """In a mixture's experts, which transformers fuses and bitsandbytes leaves alone."""
    largest_matrix: int
    adapter_per_rank: int
    adapted_matrices: int

    layers: int
    hidden: int
    vocabulary: int
    heads: int
    attention_width: int
    mlp_width: int
    """Of the dense or shared part."""
    routed_width: int
    """Of the experts that one token goes through."""
    experts: int
    active_experts: int
    gated: bool
    norm_width: int
    """What one layer normalises for each token."""
    tied: bool
    slow_gelu: bool
    attention_dropout: bool
    fused_attention: bool
    """Otherwise every head's scores are held, and memory grows with the length squared."""
    packs: bool
    """Whether documents in one row are expected to stay apart. The job tests it."""
    plain_logits: bool

    @property
    def outside_layers(self) -> int:
        """Embeddings and the output layer, with the norms and biases."""
        return self.parameters - self.linear - self.routed


class Config:
    """A config.json, whose sizes go by other names in each family."""

    def __init__(self, content: Mapping[str, Any]) -> None:
        text = content.get("text_config")
        self.fields = {**content, **(text if isinstance(text, dict) else {})}
        self.kind = str(self.fields.get("model_type"))
        self.hidden = self.size("hidden_size", "n_embd", "n_embed", "d_model")
        self.layers = self.size("num_hidden_layers", "n_layer", "n_layers", "num_layers")
        self.heads = self.size("num_attention_heads", "n_head", "n_heads", "num_heads") or 1
        self.head_size = self.size("head_dim") or self.hidden // self.heads
        self.vocabulary = self.size("vocab_size")
        self.experts = self.size("num_local_experts", "num_experts", "n_routed_experts")
        self.mlp_width = self.size("intermediate_size", "ffn_hidden_size", "ffn_dim", "n_inner")
        self.tied = bool(self.fields.get("tie_word_embeddings", self.kind in _TIED))
        self.quantised = "quantization_config" in self.fields

    def size(self, *names: str) -> int:
        values = (self.fields.get(name) for name in names)
        return next((value for value in values if type(value) is int and value > 0), 0)


def from_tensors(config: Config, tensors: Mapping[str, Tensor]) -> Shapes:
    heads = [name for name in tensors if _HEAD.search(name)]
    tied = config.tied or not heads
    tensors = {
        name: tensor
        for name, tensor in tensors.items()
        # Old checkpoints hold their causal masks, which are not loaded.
        if not (tied and name in heads) and not (name.endswith("bias") and len(tensor.shape) == 4)
    }
    stacks: defaultdict[str, dict[int, dict[str, Tensor]]] = defaultdict(dict)
    matrices, routed = [], 0
    for name, tensor in tensors.items():
        if found := _IN_LAYER.fullmatch(name):
            stacks[found[1]].setdefault(int(found[2]), {})[found[3]] = tensor
            if _ROUTED.search(name):
                routed += tensor.count
            elif len(tensor.shape) == 2:
                matrices.append(tensor)
    # A model that also sees has a second, smaller stack of layers.
    stacks[""][0] = {}
    stack = max(stacks.values(), key=lambda layers: sum(map(_count, layers.values())))
    layer = max(stack.values(), key=_count)
    hidden = config.hidden or max((min(t.shape) for t in matrices), default=1)
    attention_width = config.heads * config.head_size or hidden

    mlp = [
        tensor.count // hidden
        for name, tensor in layer.items()
        if len(tensor.shape) == 2 and not re.search(r"att(n|ention)|gate\.|router", name)
        if not _ROUTED.search(name)
    ]
    gated = len(mlp) != 2 or mlp[0] != mlp[1]
    experts = config.experts or 1
    active = min(experts, config.size("num_experts_per_tok", "moe_top_k") or experts) * bool(routed)
    routed_layers = sum(any(map(_ROUTED.search, each)) for each in stack.values())
    expert_width = routed // (3 * hidden * experts * routed_layers) if routed_layers else 0
    norms = [
        attention_width if "q_norm" in name or "k_norm" in name else hidden
        for name, tensor in layer.items()
        if len(tensor.shape) == 1 and re.search(r"(norm|ln_)\w*\.weight", name)
    ]
    widths: Counter[float] = Counter()
    for tensor in tensors.values():
        widths[tensor.bytes_each] += tensor.count
    fields = config.fields
    return Shapes(
        parameters=widths.total(),
        stored_bytes=int(sum(width * count for width, count in widths.items())),
        bytes_each=max(widths, key=widths.__getitem__, default=4),
        tensors=len(tensors),
        linear=sum(tensor.count for tensor in matrices),
        routed=routed,
        largest_matrix=max((tensor.count for tensor in matrices), default=0),
        # PEFT doubles the rank of an expert's two matrices that are fused into one.
        adapter_per_rank=sum(sum(tensor.shape) for tensor in matrices)
        + routed_layers * experts * (3 * hidden + 5 * expert_width),
        adapted_matrices=len(matrices) + 2 * routed_layers,
        layers=len(stack),
        hidden=hidden,
        vocabulary=config.vocabulary,
        heads=config.heads,
        attention_width=attention_width,
        mlp_width=sum(mlp) // (3 if gated else 2),
        routed_width=active * expert_width,
        experts=experts,
        active_experts=active,
        gated=gated,
        norm_width=sum(norms) or 2 * hidden,
        tied=tied,
        slow_gelu="gelu_new" in (fields.get("activation_function"), fields.get("hidden_act")),
        attention_dropout=any(
            map(fields.get, ("attn_pdrop", "attention_dropout", "attention_probs_dropout_prob"))
        ),
        fused_attention=not (
            config.kind in _NO_FUSED_ATTENTION or fields.get("attn_logit_softcapping")
        ),
        packs=not (config.kind in ("bloom", "mpt") or fields.get("alibi"))
        and set(map(str, fields.get("layer_types") or ())) <= _ATTENTION_LAYERS,
        plain_logits=has_plain_logits(fields),
    )


def has_plain_logits(config: Mapping[str, Any]) -> bool:
    """Whether they are the output layer's, with no scale or cap."""
    return all(value is None for name, value in config.items() if _CHANGES_LOGITS.match(name))


def from_config(config: Config, names: Collection[str], file_bytes: int) -> Shapes:
    """For files that do not tell their shapes. Of the usual layouts of a decoder, this takes the
    one that explains the files' size best, since a config names neither its layout nor, reliably,
    its precision. `names` are the tensors in the index, if there is one."""
    fused = any(map(_FUSED_QKV.search, names)) if names else config.kind in _TIED - {"opt"}
    layouts = [
        _decoder(config, width, fused=fused, gated=gated, head=head)
        for width in (2, 4)
        for gated in (True, False)
        for head in ((False, True) if config.tied else (True,))
    ]

    def unexplained(tensors: Mapping[str, Tensor]) -> float:
        return file_bytes - sum(tensor.count * tensor.bytes_each for tensor in tensors.values())

    tensors = min(layouts, key=lambda tensors: abs(unexplained(tensors)))
    if (rest := unexplained(tensors)) > 0.05 * file_bytes:  # taken not to shrink in 4 bits
        tensors["unexplained"] = Tensor((int(rest // 2),), 2)
    return from_tensors(config, tensors)


def from_config_alone(config: Config) -> Shapes:
    """With room for biases, which a config does not tell of, and for learnt positions."""
    fields, gated = config.fields, config.kind not in _UNGATED
    width = 2 if "16" in str(fields.get("dtype") or fields.get("torch_dtype")) else 4
    tensors = _decoder(
        config, width, fused=config.kind in _TIED - {"opt"}, gated=gated, head=not config.tied
    )
    positions = config.size("n_positions", "max_position_embeddings") * (
        config.kind in _LEARNT_POSITIONS
    )
    tensors["positions"] = Tensor((positions + 12 * config.layers, config.hidden), width)
    return from_tensors(config, tensors)


def _decoder(
    config: Config, width: int, *, fused: bool, gated: bool, head: bool
) -> dict[str, Tensor]:
    hidden, fields = config.hidden, config.fields
    kv_heads = config.size("num_key_value_heads", "num_kv_heads", "n_head_kv") or config.heads
    if fields.get("multi_query") and not fields.get("new_decoder_architecture"):
        kv_heads = 1
    query, key = config.heads * config.head_size, kv_heads * config.head_size
    sides = {"attn.q": query, "attn.k": key, "attn.v": key}
    sides = ({"attn.qkv": query + 2 * key} if fused else sides) | {"attn.o": query}
    inner = config.size("moe_intermediate_size") or config.mlp_width or 4 * hidden
    for owner in [f"experts.{number}" for number in range(config.experts)][:1024] or ["mlp"]:
        sides |= {f"{owner}.{number}": inner for number in range(3 if gated else 2)}
    tensors = {
        f"layers.{layer}.{name}": Tensor(
            (side, hidden), NF4_BYTES if config.quantised and "experts" not in name else width
        )
        for layer in range(min(config.layers, 1024))
        for name, side in sides.items()
    }
    tensors["norms"] = Tensor(((2 * config.layers + 1) * hidden,), width)
    for name in ("embedding", "lm_head.weight")[: 1 + head]:
        tensors[name] = Tensor((config.vocabulary, hidden), width)
    return tensors


def _count(tensors: Mapping[str, Tensor]) -> int:
    return sum(tensor.count for tensor in tensors.values())
