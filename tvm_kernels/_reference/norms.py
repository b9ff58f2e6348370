"""The normalisations."""

from typing import Any

import numpy as np

from .expected import LARGEST_QUANTIZED, Expected, rounded, step, wide, wider


def _row_mean(values: np.ndarray) -> np.ndarray:
    return values.sum(axis=-1, keepdims=True) / max(values.shape[-1], 1)


@np.errstate(all="ignore")
def fused_rms_norm(
    x: np.ndarray,
    weight: np.ndarray | None = None,
    eps: float = 1e-6,
    *,
    residual: np.ndarray | None = None,
    store_residual: bool = True,
    weight_offset: float = 0.0,
    rounding: str = "once",
    out_dtype: str | None = None,
    quant: str | None = None,
    smooth_scale: np.ndarray | None = None,
    static_scale: Any = None,
    group_size: int | None = None,
    return_inv_rms: bool = False,
    return_unquantized: bool = False,
) -> tuple[Expected | None, ...]:
    dtype = out_dtype or x.dtype.name
    h, total = wide(x), None
    if residual is not None:
        sum_dtype = wider(x.dtype.name, residual.dtype.name)
        h = rounded(h + wide(residual), sum_dtype)
        total = Expected(h, sum_dtype, slack=0.0) if store_residual else None
    inv_rms = 1 / np.sqrt(_row_mean(h * h) + float(np.float32(eps)))
    w = 1.0 if weight is None else wide(weight) + float(np.float32(weight_offset))
    v, tipped = h * inv_rms * w, np.zeros_like(h)
    if rounding == "stepwise":
        v, tipped = rounded(h * inv_rms, dtype) * w, step(h * inv_rms, dtype) * np.abs(w)
    normalized = Expected(v, dtype, tipped=tipped)
    statistic = Expected(inv_rms, "float32") if return_inv_rms else None
    if quant is None:
        return normalized, total, None, statistic, None

    if rounding == "stepwise":
        v, tipped = rounded(v, dtype), tipped + 2 * step(v, dtype)
    smooth = 1.0 if smooth_scale is None else wide(smooth_scale)
    z, tipped = v * smooth, tipped * np.abs(smooth)
    unquantized = normalized if return_unquantized else None
    if static_scale is not None:
        y = Expected(z, quant, tipped=tipped).divided_by(rounded(static_scale, "float32").item())
        return y, total, None, statistic, unquantized

    def scale_of(values: np.ndarray) -> np.ndarray:
        width = x.shape[-1]
        groups = (width // group_size, group_size) if group_size else (1, width)
        largest = np.abs(values).reshape(*x.shape[:-1], *groups).max(axis=-1, initial=0)
        return largest / LARGEST_QUANTIZED[quant]

    least = float(np.finfo(np.float32).smallest_normal)
    scale = Expected(np.maximum(scale_of(z), least), "float32", tipped=scale_of(tipped))
    return Expected(z, quant, tipped=tipped, scales=2), total, scale, statistic, unquantized


def rms_norm(x: np.ndarray, *args: Any, **options: Any) -> Any:
    return fused_rms_norm(x, *args, **options)[0]


def add_rms_norm(x: np.ndarray, residual: np.ndarray, *args: Any, **options: Any) -> Any:
    return fused_rms_norm(x, *args, residual=residual, **options)[:2]
