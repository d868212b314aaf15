"""GpuKernels on fake CPU tensors, against torch's own choices for fake CUDA tensors, and against arithmetic."""

import threading
import weakref
from contextlib import nullcontext

import pytest

pytest.importorskip("torch")

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, StatelessSymbolicContext
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import shapewise as sw
from shapewise.cost.devices import accelerator_of
from shapewise.torch.training.gpu import GpuKernels

HALF, BF16, FLOAT = torch.float16, torch.bfloat16, torch.float32
B, H, S, D = 2, 4, 96, 64


class Calls(TorchDispatchMode):
    """The calls that make new storage, and the bytes of it that are alive."""

    def __init__(self):
        super().__init__()
        self.made, self.live, self.peak = [], {}, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        given = {each.untyped_storage()._cdata for each in tree_leaves(args) if isinstance(each, torch.Tensor)}
        for tensor in (each for each in tree_leaves(result) if isinstance(each, torch.Tensor)):
            storage = tensor.untyped_storage()
            if storage._cdata not in given and not tensor.is_meta:
                self.made.append((func.overloadpacket.__name__, tensor.dtype))
                self.live[storage._cdata] = storage.nbytes()
                weakref.finalize(storage, self.live.pop, storage._cdata, None)
        self.peak = torch.sym_max(self.peak, self.now)
        return result

    @property
    def now(self):
        return sum(self.live.values())

    def count(self, word):
        return sum(word in name for name, _ in self.made)


def on(device):
    return GpuKernels(accelerator_of(device))


def trained(*shape, dtype=BF16):
    return torch.empty(shape, dtype=dtype, requires_grad=True)


@pytest.fixture
def fake():
    with FakeTensorMode():
        yield


# Each takes a half-precision matrix, a float32 one, and labels.
CALLS = {
    "linear": lambda x, w, y: F.linear(x, w),
    "einsum": lambda x, w, y: torch.einsum("ab,cb->ac", x, w),
    "mv": lambda x, w, y: w.mv(w.sum(0)),
    "softmax": lambda x, w, y: x.softmax(-1),
    "softmax of a type": lambda x, w, y: x.softmax(-1, dtype=x.dtype),
    "log_softmax": lambda x, w, y: F.log_softmax(x, 1),
    "cross_entropy": lambda x, w, y: F.cross_entropy(x, y),
    "mse": lambda x, w, y: F.mse_loss(x, w),
    "group_norm": lambda x, w, y: F.group_norm(x, 2),
    "powers": lambda x, w, y: (x**2, 2**x, x.exp(), x.rsqrt()),
    "sums": lambda x, w, y: (x.sum(), x.sum(1), x.cumsum(0), y.sum(), x.sum(dtype=torch.float64), x.mean()),
    "norms": lambda x, w, y: (x.norm(), torch.ops.aten.norm.Scalar(x), torch.ops.aten.norm(x, 2, [1])),
    "promotion": lambda x, w, y: (torch.addcmul(x, x, w), torch.addcmul(x, x, x)),
    "padding": lambda x, w, y: F.pad(x, (1, 1), "reflect"),
    "dropout": lambda x, w, y: (F.dropout(x, 0.1), F.dropout(x, 0.0), F.dropout(x, 0.1, training=False)),
    "double": lambda x, w, y: F.linear(w.double(), w.double()),
}


def calls_of(function, device, dtype):
    with FakeTensorMode():
        x, w = torch.empty(8, 8, dtype=dtype, device=device), torch.empty(8, 8, device=device)
        y = torch.empty(8, dtype=torch.int64, device=device)
        before = torch.get_autocast_dtype(device)
        torch.set_autocast_enabled(device, True)  # torch.autocast turns itself off where there is no GPU
        torch.set_autocast_dtype(device, dtype)
        try:
            with Calls() as calls:
                function(x, w, y)
        finally:
            torch.set_autocast_enabled(device, False)
            torch.set_autocast_dtype(device, before)
    return calls.made


@pytest.mark.parametrize("dtype", [HALF, BF16])
@pytest.mark.parametrize("name", CALLS)
def test_autocast_makes_the_calls_that_cuda_does(name, dtype):
    with on("a100"):
        ours = calls_of(CALLS[name], "cpu", dtype)
    assert ours == calls_of(CALLS[name], "cuda", dtype)


@pytest.mark.parametrize("name", ["softmax", "cross_entropy", "powers", "sums", "padding", "dropout"])
def test_the_cpu_makes_other_calls(name):
    assert calls_of(CALLS[name], "cpu", BF16) != calls_of(CALLS[name], "cuda", BF16)


def test_a_weight_is_cast_once_and_the_copy_ends_with_the_block(fake):
    x, w = torch.empty(3, 8, dtype=BF16), trained(8, 8, dtype=FLOAT)
    with on("a100"), Calls() as calls:
        with torch.autocast("cpu", BF16):
            F.linear(F.linear(x, w), w)
            assert (calls.count("_to_copy"), calls.now) == (1, 8 * 8 * 2)
        assert calls.now == 0


def test_a_modules_own_cuda_autocast_acts(fake):
    exact = torch.autocast("cuda", enabled=False)(F.linear)  # made beforehand, as a decorator is
    x = torch.empty(8, 8)
    with on("a100"):
        with torch.autocast("cuda"):
            assert (F.linear(x, x).dtype, exact(x, x).dtype, torch.is_autocast_enabled()) == (HALF, FLOAT, True)
            with pytest.raises(RuntimeError, match="binary_cross_entropy_with_logits"):
                F.binary_cross_entropy(x, x)
        assert F.linear(x, x).dtype == FLOAT
    assert torch.get_autocast_dtype("cpu") == BF16 and not torch.is_autocast_enabled("cpu")


def test_other_threads_and_later_calls_are_left_alone():
    seen = []

    def look():
        with torch.autocast("cpu", BF16):
            seen.append((torch.ones(2, dtype=BF16).exp().dtype, torch.is_autocast_enabled("cuda")))

    with on("a100"):
        look()
        thread = threading.Thread(target=look)
        thread.start()
        thread.join()
    look()
    assert seen == [(FLOAT, True), (BF16, False), (BF16, False)]


def attend(*, dtype=BF16, head=D, key_heads=H, mask=None, keys=S, **options):
    query, key = trained(B, H, S, head, dtype=dtype), trained(B, key_heads, keys, head, dtype=dtype)
    masks = {"bool": lambda: torch.empty(B, 1, S, S, dtype=torch.bool), "trained": lambda: trained(1, H, S, S)}
    return F.scaled_dot_product_attention(query, key, key, masks[mask]() if mask else None, **options)


@pytest.mark.parametrize(
    ("device", "call", "kernel", "why"),
    [
        ("a100", {"is_causal": True}, "flash", "runs as flash attention, which keeps no scores."),
        ("a100", {"key_heads": 2, "enable_gqa": True, "dropout_p": 0.1, "head": 20}, "flash", ""),
        ("a100", {"mask": "bool"}, "efficient", "cannot take a mask"),
        ("a100", {"dtype": FLOAT}, "efficient", "cannot take float32"),
        ("a100", {"is_causal": True, "keys": 2 * S}, "efficient", "two lengths"),
        ("a100", {"head": 512}, "efficient", "heads of this size"),
        ("a100", {"head": 208}, "flash", ""),
        ("l4", {"head": 208}, "efficient", "heads of this size"),
        ("a100", {"dtype": FLOAT, "key_heads": 2, "enable_gqa": True}, "safe_softmax", "fewer key heads"),
        ("a100", {"dtype": torch.float64}, "safe_softmax", "keeps every score"),
        ("h100", {"mask": "bool", "key_heads": 2, "enable_gqa": True}, "cudnn", "runs as cuDNN"),
        ("h100", {"mask": "trained"}, "efficient", "needs a gradient"),
        ("h100", {"head": 256}, "flash", "heads of this size"),
        ("t4", {"dtype": HALF}, "efficient", "cannot run on NVIDIA T4"),
        ("t4", {}, "safe_softmax", "has no bfloat16"),
        ("cuda", {}, "flash", "taken to be those of an NVIDIA A100"),
    ],
)
def test_which_kernel_attention_runs_as(fake, device, call, kernel, why):
    with on(device) as kernels, Calls() as calls:
        attend(**call).sum().backward()
    assert {each for each in ("flash", "efficient", "cudnn", "safe_softmax") if calls.count(each)} == {kernel}
    assert why in " ".join(kernels.notes)


def test_the_users_choice_of_kernel_holds(fake):
    with on("h100"), Calls() as calls:
        with sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION], set_priority=True):
            attend()
        assert calls.count("efficient") and not calls.count("cudnn")
        with sdpa_kernel(SDPBackend.MATH):
            attend(dropout_p=0.1)
        assert ("native_dropout", torch.bool) in calls.made
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION), pytest.raises(RuntimeError, match="cannot take a mask"):
            attend(mask="bool")


def test_what_flash_attention_keeps_and_needs(fake):
    query, key, value = trained(B, H, S, D), trained(B, 1, S, D), trained(B, 1, S, D)
    gradient, full, rows = torch.empty(B, H, S, D, dtype=BF16), B * H * S * D, B * H * S
    with on("a100"), Calls() as calls:
        result = F.scaled_dot_product_attention(query, key, value, enable_gqa=True)
        kept = 2 * full + 4 * rows
        assert calls.now == pytest.approx(kept, abs=24)  # and the generator's state
        result.backward(gradient)
    gradients, workspace = 2 * full + 2 * 2 * full // H, 4 * full + 4 * rows + 2 * 2 * full
    assert calls.peak == pytest.approx(kept + gradients + workspace, abs=24)


@pytest.mark.parametrize(
    ("function", "on_gpu", "on_cpu"),
    [
        (lambda x: F.dropout(x, 0.1), 3 * S * D, 4 * S * D),
        (lambda x: F.rms_norm(x, [D]), 2 * S * D + 4 * S, 6 * S * D + 4 * S),
    ],
)
def test_what_fused_kernels_keep(fake, function, on_gpu, on_cpu):
    x = trained(S, D)
    for context, expected in (on("a100"), on_gpu), (nullcontext(), on_cpu):
        with context, Calls() as calls:
            result = function(x)
            assert calls.now == expected
            result.sum().backward()


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_layer_is_recomputed_with_the_same_kernels(fake, reentrant):
    layer = torch.nn.TransformerEncoderLayer(D, H, 2 * D, batch_first=True)
    with on("a100"), Calls() as calls:
        with torch.autocast("cuda", BF16):
            result = checkpoint(layer, trained(B, S, D, dtype=FLOAT), use_reentrant=reentrant)
        result.sum().backward()
    assert calls.made.count(("_scaled_dot_product_flash_attention", FLOAT)) == 2
    assert calls.made.count(("native_dropout", torch.bool)) == 2 * 3


@pytest.mark.parametrize(("device", "mask"), [("a100", None), ("a100", BF16), ("h100", torch.bool), ("t4", None)])
def test_sizes_stay_symbolic(device, mask):
    sizes = ShapeEnv()
    with FakeTensorMode(shape_env=sizes) as mode:
        pass
    dynamic = StatelessSymbolicContext([DimDynamic.DYNAMIC] * 2)
    batch, length = mode.from_tensor(torch.empty(3, 50), symbolic_context=dynamic).shape
    with mode, on(device):
        x = F.dropout(F.rms_norm(trained(batch, length, H, D), [D]), 0.1).transpose(1, 2)
        bias = mask and torch.empty(batch, 1, length, length, dtype=mask, requires_grad=mask == BF16)
        F.scaled_dot_product_attention(x, x, x, bias, is_causal=not mask).sum().backward()
    assert [guard.expr for guard in sizes.guards] == []


class Hardwired(torch.nn.Linear):
    def forward(self, x):
        shift = torch.zeros(self.out_features, device="cuda:0").to(torch.device("cuda"))
        return (super().forward(x.cuda()) + shift).sum()


@pytest.fixture(scope="module")
def steps():
    module, inputs = Hardwired(256, 256, bias=False), [("batch", 256)]
    return {devices: sw.analyze(module, inputs, train=sw.Training(device="t4", devices=devices)) for devices in (1, 2)}


@pytest.mark.parametrize(("devices", "fixed"), [(1, 2 * 2**30), (2, 4 * 2**30)])
def test_a_verdict_on_a_gpu_has_its_margin(steps, devices, fixed):
    step = steps[devices].at(batch=1000)
    tensors = step.weight_bytes + step.peak_memory
    needed = tensors + fixed + -(-tensors // 10)
    assert step.fit(needed).fits and not step.fit(needed - 1).fits
    assert step.fit(tensors, runtime="arena").fits


def test_a_verdict_on_a_gpu_has_room_for_cudnn():
    class Convolving(torch.nn.Conv1d):
        def forward(self, x):
            return super().forward(x).sum()

    step = sw.analyze(Convolving(4, 6, 1, bias=False), [(2, 4, 1000)], train=sw.Training("sgd", device="t4"))
    tensors, (x, y, weight) = step.weight_bytes + step.peak_memory, (4 * 8000, 4 * 12000, 4 * 24)
    assert step.fit("4GiB").needed == tensors + 2 * 2**30 + -(-tensors // 10) + x + y + 2 * weight


class Squares(torch.nn.Linear):
    def forward(self, x):
        y = super().forward(x)
        return (y * y).sum()


def test_a_verdict_on_the_cpu_has_the_margin_of_its_process():
    step, mib = sw.analyze(Squares(64, 64, bias=False), [("batch", 64)], train="sgd"), 2**20

    def has_margin(batch, margin, within=0):
        sized = step.at(batch=batch)
        needed = sized.weight_bytes + sized.peak_memory + margin
        return sized.fit(needed + within).fits and not sized.fit(needed - within - 1).fits

    gradient = 64 * 64 * 4
    assert has_margin(8, 0)  # a toy budget is for the tensors alone
    assert has_margin(2**16, 48 * mib + 3 * (2 * 16 * mib + gradient) // 4, within=4)
    assert has_margin(2**20, 48 * mib + 3 * (2 * 32 * mib + gradient) // 4, within=4)  # glibc maps larger blocks
