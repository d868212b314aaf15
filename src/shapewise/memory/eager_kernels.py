"""The workspace of torch's CPU kernels: the most that a call holds beside its operands and its results.

Where the processor decides which kernel runs, the figure is that of the hungrier one.
"""

from __future__ import annotations

from collections.abc import Callable
from itertools import zip_longest
from typing import TypeAlias, TypeVar

from shapewise.cost.widths import Widths
from shapewise.dims import Size, ceil_divide, le, maximum, minimum, product, total
from shapewise.graph.dtypes import BFLOAT16, BITS, BOOL, DOUBLE, FLOAT, FLOAT16, INT64
from shapewise.graph.records import Node
from shapewise.opkit.tensor import Tensor
from shapewise.opkit.trace import Step
from shapewise.ops.aten.tensors import ELEMENTWISE

_HALVES = FLOAT16, BFLOAT16
_FLOATS = (*_HALVES, FLOAT, DOUBLE)
_BLOCK = 16  # oneDNN pads channels to whole vectors, and AVX-512 has 16 floats in one
_SMALL_IMAGE = 20480  # elements in the first four axes, up to which torch convolves a single sample itself
_SMALL_RESIZE = 128  # a result's height plus its width
_TENSOR_OBJECT = 512  # bytes, at most, of a small tensor's records and padding
# These allocate their result like their input and then resize it, which frees nothing.
SHRUNK_FROM_INPUT = frozenset({"im2col", "col2im"})


class _Call:
    """A node, in bytes."""

    def __init__(self, node: Node, step: Step, widths: Widths) -> None:
        self.node, self.step, self._widths = node, step, widths
        self._roles = [role.decode() for role in node.attribute("operands", ())]
        self.operands = [each for each in step.inputs[: len(self._roles)] if isinstance(each, Tensor)]
        self.results = [each for each in step.outputs if isinstance(each, Tensor)]
        self.first, self.result = self.operands[0], self.results[0]

    def named(self, *roles: str) -> list[Tensor]:
        return [tensor for role, tensor in zip(self._roles, self.operands) if role in roles]

    def dtype(self, tensor: Tensor) -> int:
        return self._widths.dtype(tensor.dtype)

    def width(self, tensor: Tensor) -> int:
        return BITS.get(self.dtype(tensor), 8) // 8

    def nbytes(self, *tensors: Tensor) -> Size:
        return total(each.size * self.width(each) for each in tensors)

    def as_floats(self, *tensors: Tensor) -> Size:
        """The float32 copies of those that are in half precision."""
        return total(4 * each.size for each in tensors if self.dtype(each) in _HALVES)

    def accumulator(self, size: Size) -> Size:
        """With AVX-512 but no bfloat16 instructions, a product of `size` elements is added up in float32."""
        return 4 * size if self.dtype(self.result) == BFLOAT16 else 0

    @property
    def copies(self) -> Size:
        """Of the operands whose strides the kernel cannot work with."""
        return self.nbytes(*(self.operands[at] for at in self.node.attribute("strided", ())))


_Blocks: TypeAlias = list[Size]  # that are allocated one by one
_Workspace = TypeVar("_Workspace", bound=Callable[[_Call], Size | _Blocks])
_KERNELS: dict[str, Callable[[_Call], Size | _Blocks]] = {}


def workspace(node: Node, step: Step, widths: Widths) -> _Blocks:
    if not (node.attribute("operands") and any(node.outputs)) or node.attribute("buffer") == b"view" or step.bodies:
        return []
    if any(not isinstance(each, Tensor) or each.dims is None for each in (*step.inputs, *step.outputs)):
        return []  # the peak is unknown already
    call = _Call(node, step, widths)
    name = node.op_type if node.op_type.startswith("__") else node.op_type.removesuffix("_")  # add_ is add
    if kernel := _KERNELS.get(name):
        blocks = kernel(call)
        return blocks if isinstance(blocks, list) else [blocks]
    if name in ELEMENTWISE:
        return [_promotions(call)] if len(call.results) == 1 else []
    # Any other operator is allowed a copy of all that it reads and writes.
    return [call.nbytes(each) for each in (*call.operands, *call.results)]


def _kernel(names: str) -> Callable[[_Workspace], _Workspace]:
    def register(kernel: _Workspace) -> _Workspace:
        _KERNELS.update(dict.fromkeys(names.split(), kernel))
        return kernel

    return register


@_kernel("""
    reshape reshape_as flatten ravel contiguous to type_as _to_copy clone copy repeat tile flip pad constant_pad_nd
    index index_put embedding tril triu zeros_like ones_like full_like empty_like new_zeros new_ones new_full new_empty
    fill zero amax amin argmax argmin any all masked_fill glu
""")
def _in_one_pass(call: _Call) -> Size:
    """These follow any strides and convert as they go."""
    return 0


@_kernel("""
    batch_norm native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_no_training _batch_norm_no_update
    group_norm native_group_norm instance_norm prelu _prelu_kernel avg_pool1d avg_pool2d avg_pool3d adaptive_avg_pool1d
    adaptive_avg_pool2d adaptive_avg_pool3d _adaptive_avg_pool2d _adaptive_avg_pool3d adaptive_max_pool1d
    adaptive_max_pool2d adaptive_max_pool3d max_pool1d_with_indices max_pool2d_with_indices max_pool3d_with_indices
    upsample_nearest1d upsample_nearest3d _upsample_nearest_exact1d _upsample_nearest_exact3d upsample_linear1d
    upsample_bicubic2d upsample_trilinear3d grid_sampler grid_sampler_2d grid_sampler_3d pixel_shuffle pixel_unshuffle
    channel_shuffle reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d
    replication_pad3d gather index_select scatter scatter_add index_add index_copy index_fill slice_scatter
    select_scatter repeat_interleave one_hot topk sort cummax cummin outer mv dot complex polar lift_fresh_copy
""")
def _without_temporaries(call: _Call) -> Size:
    return call.copies


@_kernel("cat concat concatenate stack hstack vstack sum nansum prod cumsum cumprod")
def _promotions(call: _Call) -> Size:
    """An element-wise kernel first converts each operand to the type that it computes in."""
    is_test = call.dtype(call.result) == BOOL
    operands = [each for each in call.operands if each.rank and each not in call.named("condition")]
    common = max(operands, key=lambda x: (x.dtype in _FLOATS, call.width(x))) if is_test and operands else call.result
    return total(each.size * call.width(common) for each in operands if call.dtype(each) != call.dtype(common))


@_kernel("abs absolute angle")
def _of_complex_numbers(call: _Call) -> Size:
    """A real result is computed as a complex one first."""
    return call.nbytes(call.first) if call.width(call.first) > call.width(call.result) else _promotions(call)


@_kernel("count_nonzero")
def _count(call: _Call) -> _Blocks:
    """It sums a mask, as int64."""
    return [call.first.size, call.first.size * BITS[INT64] // 8]


@_kernel("mean nanmean var std var_mean std_mean norm linalg_norm linalg_vector_norm")
def _statistic(call: _Call) -> Size:
    return call.as_floats(call.first, call.result) or _promotions(call)


@_kernel("softmax _softmax log_softmax _log_softmax special_softmax")
def _softmax(call: _Call) -> Size:
    return call.copies + _promotions(call)


@_kernel("layer_norm native_layer_norm")
def _layer_norm(call: _Call) -> Size:
    """A mean and a deviation for each row."""
    axes = len(call.node.attribute("normalized_shape", [0]))
    return call.copies + 2 * max(call.width(call.first), 4) * product(call.first.shape[:-axes])


@_kernel("rms_norm _fused_rms_norm")
def _rms_norm(call: _Call) -> Size:
    """It is composed of element-wise operators, which work in float32."""
    rows = 8 * product(call.first.shape[:-1])
    if call.dtype(call.first) in _HALVES:
        return rows + 3 * call.as_floats(call.first) - call.nbytes(call.result)
    return rows + call.nbytes(call.first)


@_kernel("""
    logsumexp log_sigmoid roll argsort isfinite cross_entropy_loss mse_loss l1_loss smooth_l1_loss huber_loss median
    kthvalue im2col col2im
""")
def _through_a_temporary(call: _Call) -> Size:
    return call.copies + call.nbytes(call.first)


@_kernel("cosine_similarity pairwise_distance isclose kl_div binary_cross_entropy_with_logits quantile nanquantile")
def _through_several_temporaries(call: _Call) -> _Blocks:
    """Each is as large as the operands once they are broadcast, which may be far more than they and the result are."""
    shapes = [each.shape[::-1] for each in call.operands]
    size = product(maximum(*sizes, 1) for sizes in zip_longest(*shapes, fillvalue=1))
    return [size * call.width(call.first)] * (4 if call.node.op_type == "isclose" else 3)


@_kernel("cdist _cdist_forward")
def _distances(call: _Call) -> _Blocks:
    """It is a product of the operands, each with two more columns. The first is scaled beforehand."""
    widened = [product(x.shape[:-1]) * (x.shape[-1] + 2) * call.width(x) for x in call.operands]
    return [*widened, maximum(call.nbytes(call.first) - call.nbytes(call.result), 0), call.copies]


@_kernel("upsample_nearest2d _upsample_nearest_exact2d upsample_bilinear2d")
def _resize(call: _Call) -> _Blocks:
    """Small images go through channels last and back. On one thread, so does a bilinear picture of any size."""
    is_picture = "bilinear" in call.node.op_type and call.first.shape[1] == 3
    is_copied = 1 if is_picture else le(total(call.result.shape[2:]), _SMALL_RESIZE).indicator()
    return [maximum(call.copies, is_copied * call.nbytes(call.first)), is_copied * call.nbytes(call.result)]


@_kernel("max_pool1d max_pool2d max_pool3d")
def _max_pool(call: _Call) -> Size:
    """The indices of the maxima are made, and thrown away."""
    return call.copies + call.result.size * BITS[INT64] // 8


@_kernel("linear")
def _linear(call: _Call) -> _Blocks:
    """After a copy of its input, it adds the bias in a second step."""
    has_two_steps = call.copies != 0 and call.named("bias")
    copies = maximum(call.copies, call.nbytes(call.result)) if has_two_steps else call.copies
    return [copies, call.accumulator(call.result.size)]


@_kernel("mm bmm addmm baddbmm")
def _product(call: _Call) -> _Blocks:
    return [call.copies, call.accumulator(call.result.size)]


@_kernel("matmul linalg_matmul")
def _matmul(call: _Call) -> _Blocks:
    """An operand that is broadcast over the batch is copied out in full. A lone matrix on the right is not."""
    left, right = call.operands
    if left.rank < 2 or right.rank < 3:
        return _product(call)
    batch, strided = product(call.result.shape[:-2]), call.node.attribute("strided", ())
    copied = [x for at, x in enumerate(call.operands) if at in strided or product(x.shape[:-2]) not in (1, batch)]
    copies = total(batch * product(each.shape[-2:]) * call.width(each) for each in copied)
    return [copies, call.accumulator(call.result.size)]


@_kernel("tensordot bilinear")
def _contraction(call: _Call) -> _Blocks:
    """The operands are permuted into matrices. With more than two, there are partial results."""
    copies = call.nbytes(*call.operands) + (len(call.operands) > 2) * call.nbytes(call.result)
    return [copies, call.accumulator(call.result.size)]


@_kernel("einsum")
def _einsum(call: _Call) -> _Blocks:
    """Operands are contracted in pairs, and each partial result may be permuted into a matrix in its turn."""
    given, arrow, kept = call.node.attribute("equation").decode().replace(" ", "").partition("->")
    terms = [_axes(term, each) for term, each in zip(given.split(","), call.operands)]
    labels = {label for term in terms for label in term}
    sizes = {label: maximum(*(term.get(label, 1) for term in terms), 1) for label in labels}
    wanted = {label for label in labels if label[0] == "." or (label in kept if arrow else given.count(label) == 1)}
    pending, path = [set(term) for term in terms], list(call.node.attribute("path", ()))
    blocks = [call.nbytes(*call.operands), call.accumulator(call.result.size)]
    while len(pending) > 2:
        first, second = sorted(path[:2]) if path else (0, 1)
        joined = pending.pop(second) | pending.pop(first)
        joined &= wanted.union(*pending)
        pending.insert(len(pending) if path else 0, joined)
        del path[:2]
        blocks += [product(sizes[label] for label in sorted(joined)) * call.width(call.result)] * 2
    return blocks


def _axes(term: str, tensor: Tensor) -> dict[str, Size]:
    """An operand's sizes by their letters. Those of an ellipsis are .0, .1 and so on, from the right."""
    before, _, after = term.partition("...")
    hidden = [f".{at}" for at in reversed(range(tensor.rank - len(before) - len(after)))]
    return dict(zip([*before, *hidden, *after], tensor.shape))


@_kernel("conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d convolution _convolution")
def _convolution(call: _Call) -> _Blocks:
    x, (weight,), node = call.first, call.named("weight"), call.node
    is_transposed = "transpose" in node.op_type or bool(node.attribute("transposed"))
    image, result = (
        each if each.rank == weight.rank else each.with_shape([1, *each.shape]) for each in (x, call.result)
    )
    groups, kernel = int(node.attribute("groups", 1)), weight.shape[2:]
    # Padding that is uneven, as "same" is for an even kernel, is a copy.
    is_uneven = node.attribute("padding") == b"same" and any(size % 2 == 0 for size in kernel)
    before = call.nbytes(x) if is_uneven else call.copies
    # torch's own kernel unfolds every window into a column, for one group at a time, and then joins the groups.
    positions = (image if is_transposed else result).shape
    is_pointwise = not is_transposed and product(kernel) == 1 and image.shape[2:] == result.shape[2:]
    columns = 0 if is_pointwise else product([positions[0], *positions[2:], *weight.shape[1:]]) * call.width(x)
    native = columns + (groups > 1) * (call.nbytes(result) + call.nbytes(x) // groups)
    if call.dtype(x) == DOUBLE:
        return [before, native]
    if call.dtype(x) == FLOAT:  # in half precision, oneDNN runs only on some processors
        is_single = le(image.shape[0], 1).indicator() * le(product(image.shape[1:4]), _SMALL_IMAGE).indicator()
        native = is_single * native if groups == 1 else 0
    in_onednn = _in_onednn(call, image, weight, result, is_transposed)
    return [before, call.accumulator(call.result.size), *_at_least(native, in_onednn)]


def _at_least(nbytes: Size, blocks: _Blocks) -> _Blocks:
    return [*blocks, maximum(nbytes - total(blocks), 0)]


def _in_onednn(call: _Call, image: Tensor, weight: Tensor, result: Tensor, is_transposed: bool) -> _Blocks:
    """The input and the weights are reordered into blocks of channels, and the result is reordered back."""

    def blocked(tensor: Tensor) -> Size:
        batch, channels, *rest = tensor.shape
        return product([batch, _BLOCK * ceil_divide(channels, _BLOCK), *rest]) * call.width(tensor)

    weights, made = call.nbytes(weight), call.nbytes(result)
    if is_transposed:  # the kernel has a scratchpad as large as its input, and the result is copied once more
        return [blocked(result), maximum(2 * blocked(image) + weights - made, made)]
    if call.node.attribute("channels_last"):
        return [weights, weights]
    is_pointwise = product(weight.shape[2:]) == 1
    source = 0 if image.shape[1] in (1, 2, 3) and not is_pointwise else blocked(image)  # a picture is read as it is
    if is_pointwise and image.shape[2:] != result.shape[2:]:  # the pixels that a stride picks are gathered first
        source += blocked(image.with_shape([*image.shape[:2], *result.shape[2:]]))
    # The copies of the input and the weights are freed before the result is made.
    return [source, blocked(result) + maximum(weights - made, -source)]


@_kernel("scaled_dot_product_attention _scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_attention_math")
def _attention(call: _Call) -> _Blocks:
    query, key, value = call.operands[:3]
    masks, result = call.named("attn_mask"), call.result
    rows = product(result.shape[:-1])
    scores = rows * key.shape[-2]
    added = total(each.size * call.width(query) for each in masks if each.dtype == BOOL)  # as numbers to add
    if call.node.attribute("fast_path"):
        # nn.MultiheadAttention runs a fused kernel that no trace shows. It holds all the scores, twice under a mask.
        return [scores * call.width(query)] * 2 + [scores] if masks else [scores * call.width(query)]
    is_blockwise = (
        {each.rank for each in (query, key, value)} == {4}
        and query.shape[-1] == value.shape[-1]
        and query.shape[0] == key.shape[0]
        and (query.shape[1] == key.shape[1] or bool(call.node.attribute("enable_gqa")))
        and all(each.rank in (2, 4) for each in masks)
        and not (call.node.attribute("dropout_p") or call.node.attribute("strided") or "math" in call.node.op_type)
    )
    if is_blockwise:
        return [added, 4 * rows]
    # The plain form works in float32 at least. It holds the scores, their softmax and a flag for each.
    width = max(call.width(query), 4)
    if call.node.attribute("is_causal"):
        added += query.shape[-2] * key.shape[-2] * width
    each_head = product(result.shape[:-2]) * key.shape[-2] * (key.shape[-1] + value.shape[-1])
    scaled = width * (query.size + each_head)
    return [added, scaled, call.as_floats(query, key, value, result), scores * width, scores * width, scores]


@_kernel("lstm gru rnn_tanh rnn_relu")
def _recurrence(call: _Call) -> _Blocks:
    x, result, node = call.first, call.result, call.node
    width, steps = call.width(x), product(x.shape[:-1])  # of all the sequences
    directions, layers = 1 + int(node.attribute("bidirectional", 0)), int(node.attribute("num_layers", 1))
    matrices = [each for each in call.named("params") if each.rank == 2]
    gates, hidden = matrices[0].shape[0], matrices[1].shape[1]
    length, batch = x.shape[1::-1] if node.attribute("batch_first") else x.shape[:2]
    # The input is copied to put time first, and each later layer reads the result of the one before.
    copy = call.nbytes(x) if node.attribute("batch_first") else call.copies
    below = (layers > 1) * call.nbytes(result)
    # torch's own loop projects all the inputs at once, keeps a tensor for each step, and stacks those.
    each_step = call.nbytes(result) + 2 * length * _TENSOR_OBJECT
    native = [maximum(copy, below), steps * gates * width, call.accumulator(steps * gates), *[each_step] * directions]
    if directions > 1:  # the heap keeps the pages of the forward direction's steps
        native.append(call.nbytes(result) // 2)
    if node.op_type != "lstm" or len(matrices) > 2 * layers * directions or call.dtype(x) == DOUBLE:
        return native
    # oneDNN reorders the weights, and keeps the cell state of every step. It reserves room for each step's input and
    # output too, but only the backward direction writes there, and pages that are never written are not resident.
    widest = maximum(x.shape[-1], hidden, (layers > 1) * result.shape[-1])
    row = directions * 4 * _padded_row(hidden) + (directions - 1) * 2 * width * _padded_row(widest)
    states = [(steps + batch) * row]
    if directions > 1:  # each has a result of its own, and the two are joined once the states are freed
        states = [*[call.nbytes(result) // 2] * 2, maximum(states[0] - call.nbytes(result), 0)]
    in_onednn = [copy, below, *states, gates * (widest + hidden) * width]
    return in_onednn if call.dtype(x) == FLOAT else _at_least(total(native), in_onednn)


@_kernel("lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell")
def _cell(call: _Call) -> _Blocks:
    """The input and the state are each projected to all the gates."""
    gates = product(call.first.shape[:-1]) * call.named("w_ih")[0].shape[0]
    return [*[gates * call.width(call.first)] * 2, call.accumulator(gates), call.nbytes(call.result), call.copies]


def _padded_row(length: Size) -> Size:
    """Whole vectors, and one more where the rows would otherwise collide in the processor's cache."""
    padded = _BLOCK * ceil_divide(length, _BLOCK)
    return padded + _BLOCK * (1 - minimum(padded % 256, 1))
