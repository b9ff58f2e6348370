"""The usual attention module, in the steps that the host bounds: decoding and `generate_batch`.

Between its projections it takes two calls. One normalises and rotates q and k and writes the cache,
and the other attends.
"""

import dataclasses
import inspect
import types
from typing import Any

import torch

from ... import append_kv, paged_attention, rope, rope_append_kv
from .._guards import are_plain, is_autocast, is_result_watched, serves
from .._rebind import family_of, with_globals
from .._swap import fast_of, host_class
from . import attention, batching, growth, masks, static
from .feed_forward import projector
from .norms import Norm, norm_of
from .probe import Recorder, agree, noise, probe, run, stand_in, wide_noise
from .rotation import Rotation

_NORMS = ("q_norm", "k_norm")
_PARAMETERS = {
    "self",
    "hidden_states",
    "position_embeddings",
    "attention_mask",
    "position_ids",
    "kwargs",
}
_OPTIONS = {"scaling", "dropout", "softcap", "s_aux", "sliding_window", "position_ids"}


@dataclasses.dataclass(frozen=True)
class Fused:
    attentions: attention.Attentions
    #: The keyword by which it gets the cache.
    cache_name: str
    #: Of q, k and v. With a single projection they say where to cut.
    heads: tuple[int, int, int]
    #: The names of its linear layers.
    layers: tuple[str, ...]
    #: The classes of its norms, if it has any.
    norms: dict[str, type]
    #: What they compute, if `rope_append_kv` can do it for them.
    norm: Norm | None
    is_normed_across_heads: bool
    #: None in a layer without positions.
    rotation: Rotation | None
    #: The modelling file, and the name and the function that `rotation` stands for.
    rotates_by: tuple[Any, str, Any]
    has_softcap: bool

    def forward(self, module: Any, x: Any, step: dict[str, Any]) -> Any:
        """`step` holds the keywords of the call."""
        if module.training or torch.is_grad_enabled() or not torch.is_tensor(x) or x.ndim != 3:
            return NotImplemented
        cache = step.get(self.cache_name)
        if growth.may_grow(cache) and x.shape[1] == 1:
            return self._decode(module, x, growth.next_place, step)
        if static.may_write(cache) and x.shape[1] == 1:
            return self._decode(module, x, static.next_place, step)
        if "write_index" in step and not torch.compiler.is_compiling():
            return self._batch(module, x, step)
        return NotImplemented

    def _takes(self, module: Any, x: Any, step: dict[str, Any]) -> bool:
        if is_autocast(x) or not are_plain(module, self.norms):
            return False
        if self.rotation is None:
            return serves(x)
        (family, name, function), tables = self.rotates_by, step.get("position_embeddings")
        is_theirs = getattr(family, name) is function
        return is_theirs and tables is not None and self.rotation.serves(x, *tables)

    def _decode(self, module: Any, x: Any, next_place: Any, step: dict[str, Any]) -> Any:
        if not self._takes(module, x, step):
            return NotImplemented
        interface = self.attentions.of(module.config)
        mask, options = step.get("attention_mask"), {"scale": module.scaling}
        softcap = module.attn_logit_softcapping if self.has_softcap else None
        if isinstance(interface, attention.Eager) and attention.are_weights_unread(module, step):
            options["softcap"] = softcap if interface.has_softcap else None
            options["sinks"] = module.sinks if interface.has_sinks else None
        elif interface is not attention.sdpa or softcap is not None:
            return NotImplemented
        place, mark = next_place(step[self.cache_name], module.layer_idx, x), masks.mark_of(mask)
        if place is None:
            return NotImplemented
        # "eager" would add a boolean mask to the logits.
        is_foreign = mask is not None and mark is None
        if is_foreign and not (
            interface is attention.sdpa and attention.is_mask_for(mask, place.length)
        ):
            return NotImplemented
        if not attention.only_hides_keys(mask, mark):
            return NotImplemented
        project = projector(module, self.layers, x)
        q = self._write(module, x, project, step, place.keys, place.values, place.slots, "HND")
        keys, values = place.commit()
        result = attention.decode(q, keys, values, mask, mark, place.lengths, **options)
        return project(module._modules["o_proj"], result.view(x.shape[0], 1, -1)), None

    def _batch(self, module: Any, x: Any, step: dict[str, Any]) -> Any:
        implementation, cache = module.config._attn_implementation, step.get("cache")
        if implementation not in batching.IMPLEMENTATIONS or not self._takes(module, x, step):
            return NotImplemented
        if implementation == "sdpa" and self.attentions.get_interface("sdpa") is not attention.sdpa:
            return NotImplemented
        pages = batching.pages_of(cache, module.layer_idx)
        if pages is None or step.get("block_table") is not None or is_result_watched(module):
            return NotImplemented
        # Like transformers' paged functions, it applies no softcap.
        sinks = getattr(module, "sinks", None) if implementation == "paged|eager" else None
        options = {"scale": module.scaling, "sinks": sinks}
        project = projector(module, self.layers, x)
        result: Any
        if pages.window is None:
            slots, *plan = batching.plan_for(pages, step)
            q = self._write(module, x, project, step, pages.keys, pages.values, slots, "NHD")
            result = paged_attention(q, pages.keys, pages.values, *plan, **options)
        else:
            q, k, v = self._project(module, x, project, with_norms=True)
            if self.rotation is not None:
                angles = [*map(self.rotation.rows_of, step["position_embeddings"])]
                style = self._style(self.rotation)
                q, k = rope(q, *angles, **style), rope(k, *angles, **style)
            result = batching.attend_to_ring(
                q, k, v, cache, module.layer_idx, pages, step, **options
            )
        return project(module._modules["o_proj"], result.view(*x.shape[:2], -1)), None

    def _project(self, module: Any, x: Any, project: Any, with_norms: bool) -> list[Any]:
        """q, k and v, as `[tokens, H, D]`."""
        (batch, length, _), children = x.shape, module._modules
        shape = batch * length, -1, module.head_dim
        if "qkv_proj" in children:
            parts = [*project(children["qkv_proj"], x).view(*shape).split(self.heads, 1)]
        else:
            parts = [
                project(children[name], x).view(*shape) for name in ("q_proj", "k_proj", "v_proj")
            ]
        for i, name in enumerate(self.norms if with_norms else ()):
            rows = parts[i].flatten(1) if self.is_normed_across_heads else parts[i]
            parts[i] = children[name].forward(rows).view(*shape)
        return parts

    def _write(
        self,
        module: Any,
        x: Any,
        project: Any,
        step: dict[str, Any],
        keys: Any,
        values: Any,
        slots: Any,
        layout: str,
    ) -> Any:
        """Puts k and v into the cache, and returns q."""
        norm, rotation, options = self.norm, self.rotation, {}
        if norm is not None and rotation is not None:
            of_q, of_k = module._modules["q_norm"], module._modules["k_norm"]
            eps = getattr(of_q, norm.eps_name)
            if eps == getattr(of_k, norm.eps_name) and fast_of(of_q) is not None:
                options = {"q_norm_weight": of_q.weight, "k_norm_weight": of_k.weight}
                options |= {"eps": eps, "norm_rounding": norm.rounding}
        q, k, v = self._project(module, x, project, with_norms=not options)
        if rotation is None:
            append_kv(keys, values, k, v, slots, layout=layout)
            return q
        cos, sin = step["position_embeddings"]
        cos, sin = rotation.rows_of(cos), rotation.rows_of(sin)
        options |= self._style(rotation)
        return rope_append_kv(
            q, k, v, cos, sin, None, keys, values, slots, layout=layout, **options
        )[0]

    @staticmethod
    def _style(rotation: Rotation) -> dict[str, Any]:
        return {"interleaved": rotation.is_interleaved, "rounding": rotation.rounding}


def _has_the_usual_parts(module: Any, cache_name: str) -> bool:
    forward = inspect.unwrap(host_class(module).forward)
    layers = {*module._modules} - {*_NORMS, "o_proj"}
    return (
        layers in ({"q_proj", "k_proj", "v_proj"}, {"qkv_proj"})
        and {*inspect.signature(forward).parameters} <= {*_PARAMETERS, cache_name}
        and not {"get", "pop"} & {*forward.__code__.co_names}  # It would read other keywords.
        and attention.is_head_size(module.head_dim)
    )


@probe
def fused_of(
    module: Any, attentions: attention.Attentions, rotations: dict[str, Any], cache_name: str
) -> Fused | None:
    """Follows random values from its projections, through a cache and attention, to its result."""
    if not _has_the_usual_parts(module, cache_name):
        return None
    ((rotation_name, rotation),) = rotations.items()
    if not isinstance(rotation, Rotation) or rotation.rank != 4 or rotation.regroups:
        return None
    size, count = module.head_dim, module.config.num_attention_heads
    heads = (count, *[count // module.num_key_value_groups] * 2)
    x, parts = noise(2, 1, 8), [wide_noise(2, 1, h * size) for h in heads]
    names = ("qkv_proj",) if "qkv_proj" in module._modules else ("q_proj", "k_proj", "v_proj")
    given = parts if len(names) == 3 else [torch.cat(parts, -1)]
    layers = {name: Recorder(part) for name, part in zip(names, given, strict=True)}
    members: dict[str, Any] = {
        name: noise(*p.shape) for name, p in module.named_parameters(recurse=False)
    }

    norms = {name: module._modules[name] for name in _NORMS if name in module._modules}
    forms = {norm_of(child) for child in norms.values()}
    if None in forms or len(forms) > 1 or len(norms) == 1:
        return None
    is_across = any(child.weight.shape == (count * size,) for child in norms.values())
    for i, (name, child) in enumerate(norms.items()):
        tensors = {n: noise(*p.shape) for n, p in child.named_parameters()}
        members[name] = lambda y, child=child, tensors=tensors: run(child, y, **tensors)
        parts[i] = members[name](parts[i] if is_across else parts[i].view(2, -1, size))
    q, k, v = (part.view(2, -1, 1, size) for part in parts)

    update, attend = Recorder((noise(1), noise(1))), Recorder((wide_noise(2, 1, count, size), None))
    output, mask = Recorder(wide_noise(2, 1, 8)), noise(1)
    interfaces = types.SimpleNamespace(get_interface=lambda *_: attend)
    family = family_of(host_class(module).forward)
    function = getattr(family, rotation_name)
    scope = {
        "ALL_ATTENTION_FUNCTIONS": interfaces,
        rotation_name: getattr(function, "forward", function),
    }
    forward = with_globals(host_class(module).forward, scope)
    angles = noise(2, 2, 1, size // 2)
    step = {"position_embeddings": rotation.tables(*angles), "attention_mask": mask}
    step[cache_name] = types.SimpleNamespace(update=update)
    if "position_ids" in inspect.signature(forward).parameters:
        step["position_ids"] = torch.full((2, 1), 2**24)
    result, _ = forward(stand_in(module, **layers, **members, o_proj=output), x.clone(), **step)

    rotates = not agree(attend.args[1], q)
    q, k = (rotation.formula(y, *angles) if rotates else y for y in (q, k))
    softcap = attend.kwargs.get("softcap")
    if not (
        all(torch.equal(layer.args[0], x) for layer in layers.values())
        and all(map(agree, (attend.args[1], *update.args[:2]), (q, k, v)))
        and update.args[2] == module.layer_idx
        and all(a is b for a, b in zip(attend.args[2:], (*update.result, mask), strict=True))
        and {*attend.kwargs} <= _OPTIONS
        and (attend.kwargs["scaling"], attend.kwargs["dropout"]) == (module.scaling, 0)
        and (softcap is None or softcap == module.attn_logit_softcapping)
        and torch.equal(output.args[0], attend.result[0].flatten(2))
        and torch.equal(result, output.result)
    ):
        return None
    norm = next(iter(forms), None)
    return Fused(
        attentions,
        cache_name,
        (heads[0], heads[1], heads[2]),
        (*names, "o_proj"),
        {name: type(child) for name, child in norms.items()},
        None if norm is None or norm.is_centered or norm.offset else norm,
        is_across,
        rotation if rotates else None,
        (family, rotation_name, function),
        softcap is not None,
    )
