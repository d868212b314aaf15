"""The standard operators that work element by element."""

VARIADIC = ("Max", "Min", "Sum", "Mean")  # these broadcast from opset 8, and the others from 7
BROADCASTING = (
    *("Add", "Sub", "Mul", "Div", "Pow", "Mod", "And", "Or", "Xor", "Where"),
    *("Equal", "Less", "Greater", "LessOrEqual", "GreaterOrEqual"),
    *("BitShift", "BitwiseAnd", "BitwiseOr", "BitwiseXor"),
    *VARIADIC,
)
POINTWISE = (
    *BROADCASTING,
    *("Abs", "Neg", "Not", "Sign", "Ceil", "Floor", "Round", "Cast", "Clip", "IsNaN", "IsInf"),
    *("Sqrt", "Reciprocal", "Exp", "Log", "Erf", "Sin", "Cos", "Tanh"),
    *("Relu", "LeakyRelu", "Elu", "Selu", "Celu", "Gelu", "Mish", "Softplus", "Softsign"),
    *("Sigmoid", "HardSigmoid", "HardSwish", "Swish"),
)
