"""A plan as a C header, which C++ takes too."""

from __future__ import annotations

import re

from onnx import TensorProto

from shapewise.errors import UsageError
from shapewise.memory.plan import Plan

_TEMPLATE = """\
/* A memory plan, written by shapewise. */
#ifndef {macro}_H
#define {macro}_H

#include <stddef.h>
#include <stdint.h>

#define {macro}_ARENA_SIZE {size}u
#define {macro}_ALIGNMENT {alignment}u
#define {macro}_TENSOR_COUNT {tensor_count}
#define {macro}_STEP_COUNT {step_count}
#define {macro}_MAX_RANK {rank}

typedef struct {{
    const char *name;
    size_t offset;
    size_t nbytes;
    int dtype;       /* as in onnx.TensorProto */
    int rank;        /* -1 for a sequence */
    int64_t shape[{macro}_MAX_RANK];
    int first, last; /* the steps between which it must be kept, both included */
    int shares;      /* the tensor that it is a view of or overwrites, or -1 */
}} {prefix}_tensor;

/* Each list ends in an entry whose name is NULL. */
static const {prefix}_tensor {prefix}_tensors[] = {{
{tensors}    {{NULL, 0, 0, 0, 0, {{0}}, 0, 0, -1}},
}};

static const char *const {prefix}_steps[] = {{
{steps}    NULL,
}};

#endif
"""


def header_of(plan: Plan, stem: str) -> str:
    if plan.offsets and not plan.tensors:
        raise UsageError("this plan was saved without the types and shapes that a header needs: make it again")
    prefix = re.sub("^(?=[^a-z]|$)", "plan_", re.sub("[^a-z0-9]+", "_", stem.lower()).strip("_"))
    places, rows = {name: at for at, name in enumerate(plan.tensors)}, []
    for name, each in plan.tensors.items():
        cells = [_literal(name), f"{plan.offsets[name]}u", f"{plan.nbytes[name]}u"]
        cells += [
            str(TensorProto.DataType.Value(each.dtype.upper())),
            str(-1 if each.shape is None else len(each.shape)),
        ]
        cells += [f"{{{', '.join(map(str, each.shape or [0]))}}}", str(each.first), str(each.last)]
        rows.append(f"    {{{', '.join(cells)}, {-1 if each.shares is None else places[each.shares]}}},\n")
    return _TEMPLATE.format(
        macro=prefix.upper(),
        prefix=prefix,
        size=plan.size,
        alignment=plan.alignment,
        tensor_count=len(rows),
        step_count=len(plan.order),
        rank=max([1, *(len(each.shape or ()) for each in plan.tensors.values())]),
        tensors="".join(rows),
        steps="".join(f"    {_literal(name)},\n" for name in plan.order),
    )


def _literal(text: str) -> str:
    """Any byte that could end the string, start an escape or be part of a trigraph is written in octal."""
    data = text.encode(errors="replace")
    return '"' + "".join(chr(x) if 32 <= x < 127 and x not in b'"\\?' else f"\\{x:03o}" for x in data) + '"'
