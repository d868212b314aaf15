"""Families of made-up graphs for growth.py. Each function takes a count, and its graph grows in proportion."""

import numpy as np
import onnx
import onnx.parser


def parsed(text, **weights):
    """A model in ONNX's text form, with random weights of the given shapes."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 18]> g {text}')
    rng = np.random.default_rng(0)
    for name, shape in weights.items():
        values = rng.standard_normal(shape, np.float32) / np.float32(np.sqrt(np.prod(shape)))
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    for at, node in enumerate(model.graph.node):
        node.name = f"{node.op_type}_{at}"
    return model


def repeated(text, count, between=" "):
    """The text once for each n, in which `{m}` stands for n+1."""
    return between.join(text.format(n=n, m=n + 1) for n in range(count))


def listed(text, count):
    return repeated(text, count, ", ")


def weights(count, **shapes):
    return {f"{name}{n}": shape for n in range(count) for name, shape in shapes.items()}


# Many nodes


def chain(count):
    body = repeated("p{n} = MatMul(t{n}, w{n}) r{n} = Tanh(p{n}) t{m} = Add(r{n}, t{n})", count)
    text = f"(float[batch,seq,32] t0) => (float[batch,seq,32] y) {{ {body} y = Neg(t{count}) }}"
    return parsed(text, **weights(count, w=(32, 32)))


def fan(count):
    body = repeated("p{n} = MatMul(x, w{n}) r{n} = Tanh(p{n})", count)
    text = f"(float[batch,seq,32] x) => (float[batch,seq,32] y) {{ {body} y = Sum({listed('r{n}', count)}) }}"
    return parsed(text, **weights(count, w=(32, 32)))


def interface(count):
    """Many inputs, outputs and initializers, and two symbols."""
    inputs, outputs = listed("float[batch,seq,4] x{n}", count), listed("float[batch,seq,4] y{n}", count)
    body = repeated("y{n} = Mul(x{n}, w{n})", count)
    return parsed(f"({inputs}) => ({outputs}) {{ {body} }}".replace("y0", "y"), **weights(count, w=(4,)))


def concats(count):
    body = repeated("t{m} = Concat<axis = 1>(t{n}, t0)", count)
    return parsed(f"(float[batch,seq,4] t0) => (float[batch,?,4] y) {{ {body} y = Neg(t{count}) }}")


def branches(count):
    choice = """t{m} = If(flag) <then_branch = a () => (float[batch,seq,4] a{n}) {{ a{n} = Tanh(t{n}) }},
        else_branch = b () => (float[batch,seq,4] b{n}) {{ b{n} = Neg(t{n}) }}>"""
    body = f"{repeated(choice, count)} y = Neg(t{count})"
    return parsed(f"(float[batch,seq,4] t0, bool flag) => (float[batch,seq,4] y) {{ {body} }}")


def loops(count):
    """Nests of Loops side by side, each 4 deep."""

    def nested(x, y, level):
        if not level:
            return f"{y} = Tanh({x})"
        i, go, x_in, more, y_out = (f"{y}_{name}" for name in "igxmy")
        inner = f"{more} = Identity({go}) {nested(x_in, y_out, level - 1)}"
        ends = f"(int64 {i}, bool {go}, float[batch,seq] {x_in}) => (bool {more}, float[batch,seq] {y_out})"
        return f"{y} = Loop<body = b {ends} {{ {inner} }}>(turns, , {x})"

    body = " ".join(nested(f"t{n}", f"t{n + 1}", 4) for n in range(count))
    return parsed(f"(float[batch,seq] t0) => (float[batch,seq] y) <int64 turns = {{2}}> {{ {body} y = Neg(t{count}) }}")


_HEADS = """
    x{n} = LayerNormalization(t{n}, gain{n})
    q{n} = MatMul(x{n}, wq{n})  qs{n} = Reshape(q{n}, split)  qh{n} = Transpose<perm = [0,2,1,3]>(qs{n})
    k{n} = MatMul(x{n}, wk{n})  ks{n} = Reshape(k{n}, split)  kh{n} = Transpose<perm = [0,2,1,3]>(ks{n})
    v{n} = MatMul(x{n}, wv{n})  vs{n} = Reshape(v{n}, split)  vh{n} = Transpose<perm = [0,2,1,3]>(vs{n})"""
_CACHE = " keys{n} = Concat<axis = 2>(past_k{n}, kh{n})  values{n} = Concat<axis = 2>(past_v{n}, vh{n})"
_REST = """
    kt{n} = Transpose<perm = [0,1,3,2]>(keys{n})  scores{n} = MatMul(qh{n}, kt{n})  scaled{n} = Div(scores{n}, four)
    masked{n} = Add(scaled{n}, bias)  odds{n} = Softmax<axis = 3>(masked{n})  mixed{n} = MatMul(odds{n}, values{n})
    back{n} = Transpose<perm = [0,2,1,3]>(mixed{n})  merged{n} = Reshape(back{n}, merge)
    out{n} = MatMul(merged{n}, wo{n})  h{n} = Add(out{n}, t{n})
    up{n} = MatMul(h{n}, wu{n})  active{n} = Relu(up{n})  down{n} = MatMul(active{n}, wd{n})  t{m} = Add(down{n}, h{n})
"""
_EMBEDDING = "t0 = Gather(words, input_ids)  wide = Unsqueeze(attention_mask, middle)  real = Cast<to = 9>(wide)"
_CAUSAL = """
    past = Shape<start = 2, end = 3>(past_k0)  seq = Shape<start = 1>(input_ids)  total = Add(past, seq)
    first = Squeeze(past)  end = Squeeze(total)  columns = Range(origin, end, step)  places = Range(first, end, step)
    rows = Unsqueeze(places, last)  earlier = LessOrEqual(columns, rows)  seen = And(real, earlier)"""


def _transformer(count, ends, body, lead="0, 0"):
    constants = f"""float four = {{4}}, float zero = {{0}}, float lowest = {{-3.4028235e38}},
        int64[2] middle = {{1, 2}}, int64 origin = {{0}}, int64 step = {{1}}, int64[1] last = {{-1}},
        int64[4] split = {{{lead}, 2, 16}}, int64[3] merge = {{{lead}, 32}}"""
    squares = dict.fromkeys(["wq", "wk", "wv", "wo"], (32, 32))
    layers = weights(count, gain=(32,), wu=(32, 128), wd=(128, 32), **squares)
    text = f"{ends} <{constants}> {{ {_EMBEDDING} {body} y = MatMul(t{count}, head) }}"
    return parsed(text, words=(64, 32), head=(32, 64), **layers)


def encoder(count, sizes="batch,seq", lead="0, 0"):
    ends = f"(int64[{sizes}] input_ids, int64[{sizes}] attention_mask) => (float[{sizes},64] y)"
    layer = _HEADS + _REST.replace("keys", "kh").replace("values", "vh")
    return _transformer(count, ends, f"bias = Where(real, zero, lowest) {repeated(layer, count)}", lead)


def frozen(count):
    """An encoder that was exported at one size."""
    return encoder(count, "1,7", "1, 7")


def baked(count):
    """An encoder that claims to take any size, with one in its Reshapes."""
    return encoder(count, lead="-1, 7")


def decoder(count):
    pasts = listed("float[batch,2,past,16] past_k{n}, float[batch,2,past,16] past_v{n}", count)
    presents = listed("float[batch,2,?,16] keys{n}, float[batch,2,?,16] values{n}", count)
    inputs = f"int64[batch,seq] input_ids, int64[batch,total] attention_mask, {pasts}"
    body = f"{_CAUSAL} bias = Where(seen, zero, lowest) {repeated(_HEADS + _CACHE + _REST, count)}"
    return _transformer(count, f"({inputs}) => (float[batch,seq,64] y, {presents})", body)


def convolutions(count):
    layer = "c{n} = Conv<pads = [1,1,1,1]>(t{n}, w{n}) r{n} = Relu(c{n}) t{m} = Add(r{n}, t{n})"
    body = f"t0 = Conv(x, first) {repeated(layer, count)} y = Conv(t{count}, last)"
    text = f"(float[batch,1,seq,128] x) => (float[batch,1,seq,128] y) {{ {body} }}"
    return parsed(text, first=(16, 1, 1, 1), last=(1, 16, 1, 1), **weights(count, w=(16, 16, 3, 3)))


# Many symbols


def _side_by_side(count, body, constants=""):
    inputs, outputs = listed("float[n{n},4] x{n}", count), listed("float[?,?] y{n}", count)
    return parsed(f"({inputs}) => ({outputs}) {constants} {{ {repeated(body, count)} }}".replace("y0", "y"))


def free(count):
    return _side_by_side(count, "y{n} = Tanh(x{n})")


def pinned(count):
    """A Reshape to a constant pins each symbol."""
    return _side_by_side(count, "r{n} = Reshape(x{n}, to) y{n} = Tanh(r{n})", "<int64[2] to = {7, 4}>")


def widths(count):
    """A weight pins each symbol."""
    inputs = listed("float[2,n{n}] x{n}", count)
    body = f"{repeated('p{n} = MatMul(x{n}, w{n})', count)} y = Sum({listed('p{n}', count)})"
    return parsed(f"({inputs}) => (float[2,3] y) {{ {body} }}", **weights(count, w=(5, 3)))


def batches(count):
    """A Reshape pins each symbol to a batch of 1."""
    return _side_by_side(count, "r{n} = Reshape(x{n}, to) y{n} = Tanh(r{n})", "<int64[2] to = {1, 4}>")


def _pins_joined(count, rows, join):
    body = f"{repeated('r{n} = Reshape(x{n}, to)', count)} {join}"
    return parsed(
        f"({listed('float[n{n},4] x{n}', count)}) => (float[?,?] y) <int64[2] to = {{{rows}, 4}}> {{ {body} }}"
    )


def pins_concatenated(count, rows=7, axis=0):
    return _pins_joined(count, rows, f"y = Concat<axis = {axis}>({listed('r{n}', count)})")


def pins_abreast(count):
    return pins_concatenated(count, axis=1)


def pins_summed(count, rows=7):
    return _pins_joined(count, rows, f"y = Sum({listed('r{n}', count)})")


def pins_added(count, rows=7):
    adds = repeated("t{m} = Add(t{n}, r{m})", count - 1).replace("t0", "r0")
    return _pins_joined(count, rows, f"{adds} y = Neg(t{count - 1})")


def batches_concatenated(count):
    return pins_concatenated(count, rows=1)


def batches_summed(count):
    return pins_summed(count, rows=1)


def batches_added(count):
    return pins_added(count, rows=1)


def doubtful(count):
    """Beside each pinned tensor stands a constant that may or may not be its length."""
    body = "r{n} = Reshape(x{n}, to) z{n} = ConstantOfShape(to) y{n} = Concat<axis = 0>(r{n}, z{n})"
    return _side_by_side(count, body, "<int64[2] to = {7, 4}>")


def doubtful_sum(count):
    """Each pinned tensor is divided by a number that may be its length, and then all are summed."""
    quotients = repeated("q{n} = Div(r{n}, seven)", count)
    return _pins_joined(count, 7, f"seven = Constant<value_float = 7.0>() {quotients} y = Sum({listed('q{n}', count)})")


def doubtful_lengths(count):
    """As `doubtful`, with another length for each symbol."""
    body = "r{n} = Reshape(x{n}, to{n}) z{n} = ConstantOfShape(to{n}) y{n} = Concat<axis = 0>(r{n}, z{n})"
    return _side_by_side(count, body, f"<{', '.join(f'int64[2] to{n} = {{{n + 7}, 4}}' for n in range(count))}>")


def batches_abreast(count):
    return pins_concatenated(count, rows=1, axis=1)


def pinned_cache(count):
    """A decoder whose KV cache has `count` tensors. Each has its own length, which a Reshape pins."""
    layers = count // 2
    pasts = listed("float[1,2,pk{n},16] past_k{n}, float[1,2,pv{n},16] past_v{n}", layers)
    presents = listed("float[1,2,?,16] keys{n}, float[1,2,?,16] values{n}", layers)
    pins = " old_k{n} = Reshape(past_k{n}, kept)  old_v{n} = Reshape(past_v{n}, kept)"
    layer = _HEADS + pins + _CACHE.replace("past_", "old_") + _REST
    body = f"kept = Constant<value_ints = [1,2,7,16]>() bias = Where(real, zero, lowest) {repeated(layer, layers)}"
    inputs = f"int64[1,seq] input_ids, int64[1,total] attention_mask, {pasts}"
    return _transformer(layers, f"({inputs}) => (float[1,seq,64] y, {presents})", body)


def multiples(count):
    """Each symbol must be a multiple of 3."""
    return _side_by_side(count, "r{n} = Reshape(x{n}, to) y{n} = Tanh(r{n})", "<int64[2] to = {-1, 12}>")


def _folded(count, shape, step):
    """A chain that takes in one more input at each step."""
    inputs = f"{shape.format(n='', m=0)} t0, {listed(shape + ' x{n}', count)}"
    return parsed(f"({inputs}) => (float[?,?] y) {{ {repeated(step, count)} y = Neg(t{count}) }}")


def tied(count):
    """Each symbol must equal the one before."""
    return _folded(count, "float[n{m},4]", "t{m} = Concat<axis = 1>(t{n}, x{n})")


def summed(count):
    """One Concat, whose length is the sum of all the symbols."""
    body = f"joined = Concat<axis = 0>({listed('x{n}', count)}) y = Tanh(joined)"
    return parsed(f"({listed('float[n{n},4] x{n}', count)}) => (float[?,4] y) {{ {body} }}")


def broadcast(count):
    """Chained Adds of inputs with unnamed dimensions."""
    return _folded(count, "float[?,?]", "t{m} = Add(t{n}, x{n})")


def data_dependent(count):
    body = repeated("s{n} = Sub(x, w{n}) r{n} = Relu(s{n}) y{n} = NonZero(r{n})", count)
    text = f"(float[n0,4] x) => ({listed('int64[2,?] y{n}', count)}) {{ {body} }}"
    return parsed(text.replace("y0", "y"), **weights(count, w=(4,)))


def filtered(count):
    """Each data-dependent size is bounded by the one before."""
    step = "s{n} = ReduceSum<keepdims = 0>(t{n}, one) k{n} = Less(s{n}, far) t{m} = Compress<axis = 0>(t{n}, k{n})"
    body = f"{repeated(step, count)} y = Neg(t{count})"
    return parsed(f"(float[n0,4] t0) => (float[?,4] y) <int64[1] one = {{1}}, float far = {{9}}> {{ {body} }}")
