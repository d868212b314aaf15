"""A context in which torch's exporters keep two dynamic dimensions apart where they broadcast."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TypeVar

from shapewise.errors import ShapewiseError, UsageError, import_extra
from shapewise.torch.patches.internals import stopping_if_static, transformers_patches

T = TypeVar("T")

# onnx-diagnostic's switches for things that shapewise does not do: each is accepted where it is off.
_ABSENT_FEATURES = frozenset(
    {"patch_diffusers", "custom_patches", "rewrite", "dump_rewriting", "patch_details", "profile"}
)


@contextmanager
def torch_export_patches(
    *,
    patch: bool = True,
    patch_torch: bool = True,
    patch_transformers: bool = False,
    stop_if_static: int = 0,
    patch_sympy: bool = True,
    catch_constraints: bool = True,
    verbose: int = 0,
    **options: object,
) -> Iterator[object]:
    """Within this context, and in this thread, dynamic sizes `p` and `q` broadcast to `Max(p, q)`.

    It applies to `torch.export.export`, `run_decompositions`, `torch.onnx.export` and `FakeTensorProp`.

    `patch_transformers` lets a transformers model take and give its cache. `stop_if_static` raises ShapeError at the
    line where a dynamic size turns into a number. Those two act in every thread.

    The other arguments serve programs written for onnx-diagnostic. `patch=False` patches nothing, and
    `patch_torch=False` leaves broadcasting alone. `verbose`, `patch_sympy` and `catch_constraints` are ignored: a
    violated constraint stays an error. Such programs pass their inputs through the context's value, which returns them.
    """
    _refuse_unsupported(options)
    torch = import_extra("torch", "torch")
    with ExitStack() as stack:
        if patch and patch_transformers:
            stack.enter_context(transformers_patches())
        if patch and stop_if_static:
            stack.enter_context(stopping_if_static())
        if patch and patch_torch:
            stack.enter_context(_broadcasting(torch.__version__))
        yield _unchanged


@contextmanager
def _broadcasting(version: str) -> Iterator[None]:
    try:
        from shapewise.torch.patches import hooks, switch

        wanted = hooks.checked()
    except (ImportError, AttributeError) as error:
        raise ShapewiseError(
            f"torch_export_patches is written for torch 2.13, and the internals of torch {version} "
            f"differ, so nothing is patched: {error}"
        ) from error
    with switch.switched_on(wanted), hooks.sizes_may_be_one():
        yield


def _refuse_unsupported(options: dict[str, object]) -> None:
    for name, value in options.items():
        if value or name not in _ABSENT_FEATURES:
            raise UsageError(
                f"torch_export_patches does not support {name}={value!r}: it changes how torch broadcasts "
                "dynamic dimensions, and nothing else"
            )


def _unchanged(inputs: T) -> T:
    return inputs
