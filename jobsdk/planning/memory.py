"""The tensors on one device, and the RAM of one host, phase by phase.

The terms follow what autograd keeps for transformers' decoder layers, the fused adapters and
the tiled loss. benchmarks/memory.py holds them against torch's own count.
"""

import math

from jobsdk.planning.ledger import Part, between, peak
from jobsdk.planning.recipe import SCORED_LENGTH, Recipe, count, loss_tile_rows, optimiser_bytes
from jobsdk.planning.schedule import WORKER_BYTES
from jobsdk.planning.shapes import NF4_BYTES

MERGED_SHARD_BYTES = 10**9
MARGIN = 1.04  # on working memory, for the small tensors that have no term here
_TILE_TOKENS, _TILE_WORDS = 4096, 32768
_LOADED = between("load", "save")
_TRAINING = between("train", "save")

# None of the three for CUDA is measured.
_CUDA_BYTES = 1.0e9  # its context, and cuBLAS's and cuDNN's work space
_NCCL_BYTES = 0.7e9
_SLACK = 0.15  # of the working memory: blocks that the allocator holds and cannot hand out
_LEADER_BYTES = 0.35e9
_WORD_BYTES = 2000  # for each in a tokenizer that has been loaded and saved
_PREPARE_BYTES = 0.35e9
_WORKER_BYTES = {False: 0.45e9, True: 3e9}  # without and with CUDA's libraries


def tensors(recipe: Recipe) -> list[Part]:
    """On the fullest device."""
    layers = recipe.setup.layers or (recipe.shapes.layers,)
    devices = (_tensors(recipe, held, first=not number) for number, held in enumerate(layers))
    return max(devices, key=lambda parts: peak(parts).size)


def gpu(recipe: Recipe) -> list[Part]:
    if not recipe.on_gpu:
        return []
    parts = tensors(recipe)
    working = sum(part.size for part in parts if part.phases == ("train",))
    fixed = _CUDA_BYTES + _NCCL_BYTES * (recipe.ranks > 1)
    return [*parts, Part("CUDA and slack", int(fixed + _SLACK * working), phases=_LOADED)]


def ram(recipe: Recipe, data_tokens: int, preparers: int) -> list[Part]:
    """Without the page cache, which the system takes back when it needs to."""
    job, shapes, processes = recipe.job, recipe.shapes, recipe.setup.processes
    loaders = count(job, "dataloader_num_workers") or 0
    worker = _WORKER_BYTES[recipe.on_gpu] + loaders * _WORKER_BYTES[False] / 4
    # The job's own process prepares small data, and Python keeps what it has taken for that.
    preparing = _PREPARE_BYTES * min(1, data_tokens / 5e5)
    in_workers = preparers * WORKER_BYTES * (data_tokens > 2**21)
    words = _WORD_BYTES * shapes.vocabulary
    parts = [
        Part("the job's process", int(_LEADER_BYTES + words)),
        Part("preparing", int(preparing), phases=between("prepare")),
        Part("processes that prepare", in_workers, phases=("prepare",)),
        Part("workers", int(processes * (worker + words)), phases=_LOADED),
    ]
    if recipe.on_gpu:
        # transformers reads four tensors at a time, and fuses a layer's experts in RAM.
        tables = shapes.vocabulary * shapes.hidden * (1 if shapes.tied else 2)
        largest = tables + 3 * shapes.largest_matrix + 2 * shapes.routed / shapes.layers
        in_flight = largest * max(4 if recipe.full else recipe.width, shapes.bytes_each)
        parked = processes * optimiser_bytes(job) * recipe.trained * recipe.setup.parked
        parts.append(Part("optimiser", parked, phases=_TRAINING))
        parts.append(Part("tensors in flight", int(processes * in_flight), phases=("load",)))
    else:
        parts += [Part(p.what, processes * p.size, phases=p.phases) for p in tensors(recipe)]
        working = sum(part.size for part in parts if part.phases == ("train",))
        parts.append(Part("slack", int(2 * _SLACK * working), phases=_TRAINING))
    sharded = recipe.setup.placement == "fsdp"
    if sharded and job.method != "qlora":
        # Each process maps the files, and takes its share. Only fusing experts makes a copy.
        copy = shapes.bytes_each * shapes.routed
        parts.append(Part("experts, unsharded", int(processes * copy), phases=("load",)))
    if job.from_scratch:
        size = _WORKER_BYTES[False] + shapes.stored_bytes
        parts.append(Part("random weights", int(size), phases=("fetch",)))
    if sharded and recipe.full:
        state = max(4, optimiser_bytes(job)) * recipe.trained
        parts.append(Part("the gathered checkpoint", state, phases=("save",)))
    elif recipe.on_gpu:
        parts.append(Part("the weights being saved", 4 * recipe.trained, phases=("save",)))
    if job.merge:
        largest = max(shapes.largest_matrix, shapes.routed // shapes.layers)
        size = (
            _WORKER_BYTES[False]
            + 2
            * min(
                shapes.stored_bytes, max(MERGED_SHARD_BYTES, 4 * shapes.vocabulary * shapes.hidden)
            )
            + 8 * recipe.trained
            + 12 * largest
        )
        parts.append(Part("the part being merged", int(size), phases=("merge",)))
    return parts


def spread_layers(recipe: Recipe, gpus: int) -> tuple[int, ...]:
    """How many layers each GPU gets. The first also has the embeddings and the loss."""

    def share(first: int) -> tuple[int, ...]:
        each, more = divmod(recipe.shapes.layers - first, gpus - 1)
        return (first, *(each + (number < more) for number in range(gpus - 1)))

    def fullest(layers: tuple[int, ...]) -> int:
        return max(peak(_tensors(recipe, layers[n], first=not n)).size for n in (0, 1))

    return min(map(share, range(recipe.shapes.layers // gpus + 1)), key=fullest)


def _tensors(recipe: Recipe, layers: int, *, first: bool) -> list[Part]:
    """On a device that has so many layers and, if it is the first, all that lies outside them."""
    job, shapes, width = recipe.job, recipe.shapes, recipe.width
    share = layers / shapes.layers
    linear, routed = shapes.linear * share, shapes.routed * share
    outside = shapes.outside_layers * first
    sharded = recipe.setup.placement == "fsdp"
    shards = recipe.ranks if sharded else 1
    trained = (linear + routed + outside) / shards if recipe.full else recipe.trained * share

    sizes = {"weights": 4 * trained}
    if not recipe.full:
        sizes = {"weights": width * linear / shards}
        if job.method == "qlora":  # FSDP leaves the scales whole
            sizes = {"4-bit weights": linear * (0.5 / shards + NF4_BYTES - 0.5)}
            sizes["their 16-bit copy"] = width * linear * recipe.setup.dequantised
        sizes |= {"experts": width * routed / shards, "embeddings": width * outside}
        sizes["adapters"] = 4 * trained
    parts = [Part(what, math.ceil(size), phases=_LOADED) for what, size in sizes.items()]

    loading = 2.0 * shapes.routed / shapes.layers * (4 if recipe.full else width)  # being fused
    if job.method == "qlora":
        loading += shapes.largest_matrix * (shapes.bytes_each + width)
        if sharded:  # each process quantises the whole model before it gives up a part
            loading += (0.5 * linear + width * routed) * (1 - 1 / shards)
    elif sharded:
        loading += 4 * max(outside * recipe.full, (linear + routed) / layers)
    parts.append(Part("loading", int(loading), phases=("load",)))
    if not recipe.setup.parked:
        parts.append(Part("optimiser", int(optimiser_bytes(job) * trained), phases=_TRAINING))
    if recipe.setup.placement == "ddp":
        parts.append(Part("DDP's buckets", int(4 * trained), phases=_TRAINING))

    step = _Step(recipe, layers, trained, first=first)
    moment = max(step.moments(), key=lambda sizes: sum(sizes.values()))
    parts += [Part(what, int(size * MARGIN), phases=("train",)) for what, size in moment.items()]
    if job.eval_data or job.eval_share:
        parts.append(Part("a forward pass", int(step.evaluation() * MARGIN), phases=("evaluate",)))
    return parts


def kept_per_token(recipe: Recipe) -> float:
    """Bytes that one layer keeps for its backward pass, without those that grow with the row."""
    shapes, width = recipe.shapes, recipe.width
    hidden, attention, mlp = shapes.hidden, shapes.attention_width, shapes.mlp_width
    stream = 4 if recipe.full else width
    # RMSNorm works in fp32. A trained one keeps its output too.
    norms = shapes.norm_width * (4 + 4 * recipe.full if shapes.gated else stream)
    # Where autocast must cast its input, each matrix keeps a copy of its own.
    readers = shapes.adapted_matrices / shapes.layers - 2 if stream != width else 2
    inputs = readers * hidden + attention + mlp
    if recipe.job.lora_dropout:
        inputs += (shapes.adapted_matrices / shapes.layers * hidden + mlp) * (1 + 4 / width)
    ranks = recipe.job.lora_r * shapes.adapted_matrices / shapes.layers * (not recipe.full)
    gelu = 4 * mlp * shapes.slow_gelu
    dense = inputs + ranks + 4 * attention + (3 if shapes.gated else 1) * mlp + gelu
    # The experts' grouped product is outside autocast.
    routed = 4 * shapes.routed_width + 4 * shapes.active_experts * hidden
    return norms + width * dense + stream * routed


class _Step:
    """The working memory of one micro-batch."""

    def __init__(self, recipe: Recipe, layers: int, trained: float, *, first: bool) -> None:
        self._recipe, self._layers, self._trained, self._first = recipe, layers, trained, first
        self._shapes = recipe.shapes
        self._tokens = recipe.sequences * recipe.length
        self._stream = 4 if recipe.full else recipe.width
        self._sharded = recipe.setup.placement == "fsdp"

    def moments(self) -> list[dict[str, float]]:
        """What is held at each of the moments that can be the step's peak."""
        recipe, shapes, tokens = self._recipe, self._shapes, self._tokens
        kept = tokens * (kept_per_token(recipe) + self._scores(kept=True)) + self._layer_copy()
        inputs = tokens * shapes.hidden * self._stream
        again = math.ceil(round(recipe.setup.recomputed * self._layers, 6))
        held = again * inputs + (self._layers - again) * kept
        held += tokens * recipe.length * (not recipe.by_document)
        layer = self._transient() + kept * bool(again)
        # Autocast keeps its 16-bit copy of every trained matrix until the forward pass ends.
        cached = self._cached() * recipe.setup.recomputed
        gradients = {"gradients": 4 * self._trained / MARGIN}
        earlier = gradients if recipe.accumulation > 1 else {}
        # A table's gradient, as it is made. If it is tied, the output's waits for the input's.
        table = shapes.vocabulary * shapes.hidden * (recipe.full and self._first)
        table *= recipe.width if self._sharded else 4
        waiting = table * (shapes.tied and not recipe.job.classifies)
        moments: list[dict[str, float]] = [
            earlier | {"activations": held + 0.6 * layer, "16-bit copies": cached},
            earlier | {"activations": held + layer + waiting},
            gradients | {"activations": layer + inputs + waiting},
            gradients | {"activations": inputs + table * bool(earlier) + 2 * waiting},
        ]
        if self._first:
            loss = self._loss(tokens)
            forward = {"16-bit copies": cached, "loss": loss + table * recipe.own_loss}
            moments.append(earlier | {"activations": held} | forward)
            moments.append(earlier | {"activations": held, "loss": loss + table})
        if self._sharded and recipe.full:  # their gradients, and the fp32 copy that is sent
            outside = (recipe.width + 4 + 4 / recipe.ranks) * shapes.outside_layers
            moments.append(gradients | {"the embeddings' gradients": outside})
        if recipe.setup.parked:
            moments.append(gradients | {"optimiser": optimiser_bytes(recipe.job) * self._trained})
        if "fused" not in str(recipe.job.trainer_args.get("optim", "fused")):
            moments.append(gradients | {"the update": 4 * self._trained})
        return [moment | {"gathered layers": self._gathered()} for moment in moments]

    def evaluation(self) -> float:
        recipe = self._recipe
        rows = count(recipe.job, "per_device_eval_batch_size") or recipe.setup.micro_batch
        tokens = rows * self._tokens // recipe.setup.micro_batch
        layer = 0.6 * tokens / self._tokens * self._transient() + self._layer_copy()
        layer += tokens * kept_per_token(recipe) / 3
        return self._cached() + self._gathered() + max(layer, self._loss(tokens) * self._first)

    def _cached(self) -> float:
        if self._recipe.width == 4 or not self._recipe.full or self._sharded:
            return 0
        return 2 * self._shapes.linear * self._layers / self._shapes.layers

    def _layer_copy(self) -> float:
        """The weights that a layer keeps in another form: cast, or with its adapters added."""
        recipe, shapes = self._recipe, self._shapes
        if recipe.full:
            return 2 * shapes.linear / shapes.layers * (recipe.width == 2 and not self._sharded)
        return (recipe.width * shapes.routed + 2 * recipe.trained) / shapes.layers

    def _transient(self) -> float:
        """What comes and goes within a layer's backward pass."""
        recipe, shapes, width = self._recipe, self._shapes, self._recipe.width
        wide = shapes.mlp_width * 2 * width
        wide += shapes.routed_width * 2 * self._stream
        per_token = max(wide, 8 * shapes.attention_width) + 4 * shapes.hidden
        matrix = (
            shapes.largest_matrix * {"qlora": width + 0.2, "lora": 0, "full": 6}[recipe.job.method]
        )
        experts = shapes.routed / shapes.layers * self._stream * 2 / 3
        return self._tokens * (per_token + self._scores(kept=False)) + max(matrix, experts)

    def _scores(self, *, kept: bool) -> float:
        """Bytes a token for the mask or, without a fused kernel, for every head's scores."""
        recipe, shapes = self._recipe, self._shapes
        is_fused = shapes.fused_attention and (recipe.on_gpu or not shapes.attention_dropout)
        each = 4 + 2 * recipe.width if kept else 8
        if not recipe.by_document:
            return recipe.length * (recipe.width * kept if is_fused else shapes.heads * each)
        seen = min(recipe.length, recipe.longest_document)
        if is_fused:
            seen, each = (
                min(seen, SCORED_LENGTH * (not recipe.on_gpu)),
                recipe.width if kept else 12,
            )
        return shapes.heads * seen * each * (1 if kept else seen / self._tokens)  # one at a time

    def _loss(self, tokens: int) -> float:
        recipe, shapes, width = self._recipe, self._shapes, self._recipe.width
        if recipe.job.classifies:
            return tokens * shapes.hidden * 3 * self._stream
        if recipe.own_loss:
            large = recipe.full or (recipe.on_gpu and not recipe.setup.parked)
            rows = loss_tile_rows(shapes.vocabulary, large=large)
            # A trained output layer is cast, and has each tile's gradient and their sum.
            head = shapes.hidden * (2 * width + 4 * (not recipe.on_gpu)) * recipe.full
            tile = shapes.vocabulary * (min(tokens, rows) * (width + 8) + head)
            return tile + tokens * shapes.hidden * (8 + 3 * self._stream)
        rows, words = min(tokens, _TILE_TOKENS), min(shapes.vocabulary, _TILE_WORDS)
        size = rows * _TILE_WORDS * width + tokens * shapes.hidden * (8 + 3 * self._stream)
        size += words * shapes.hidden * 2 * 2 * (recipe.full and width == 2)
        if not recipe.on_gpu:  # without Triton's kernels, a tile is worked on in copies
            size += words * max(rows * 29, rows * 12 + shapes.hidden * 4 * (width == 2))
        if recipe.job.trainer_args.get("label_smoothing_factor"):  # it needs all of the logits
            size += tokens * shapes.vocabulary * 16
        return size

    def _gathered(self) -> float:
        """FSDP holds the layer at work, the next one, and the buffer that it arrives in."""
        recipe, shapes, width = self._recipe, self._shapes, self._recipe.width
        if not self._sharded:
            return 0
        each = 0.5 if recipe.job.method == "qlora" else width
        layer = (each * shapes.linear + width * shapes.routed) / shapes.layers
        if not recipe.full:
            return 3 * layer
        # Whole gradients too, and their fp32 copy on its way to the shards.
        return (4 + 2 * 4 / width) * layer + 1.5 * width * shapes.outside_layers
