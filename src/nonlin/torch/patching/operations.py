"""The names of the PyTorch operations that a trace records. `catalogue/torch_functions.py` says what each means."""

CURVED = {
    *("celu", "elu", "gelu", "log_sigmoid", "mish", "selu"),
    *("sigmoid", "silu", "softplus", "softsign", "tanh", "tanhshrink"),
}
# These are worth fusing with something else, but not on their own.
PIECEWISE = {
    *("hardshrink", "hardsigmoid", "hardswish", "hardtanh", "leaky_relu"),
    *("relu", "relu6", "softshrink", "threshold"),
}
ACTIVATIONS = CURVED | PIECEWISE
ROWS = {"log_softmax", "softmax", "softmin"}
ARITHMETIC = {"add", "sub", "rsub", "mul", "div", "neg"}
COMPARISONS = {"gt", "ge", "lt", "le"}
_FUNCTIONS = {"erf", "exp", "expm1", "log", "log1p", "sin", "cos", "pow", "sqrt", "rsqrt", "square"}
_SELECTIONS = {"abs", "clamp", "clip", "minimum", "maximum", "where"}
ELEMENTWISE = {*ACTIVATIONS, *ARITHMETIC, *COMPARISONS, *_FUNCTIONS, *_SELECTIONS, "to", "nonlin"}
CASTS = {"to", "float", "double", "half", "bfloat16", "type_as"}
REWRITTEN = {"chunk", "dropout", "getitem", "glu", "max", "min", "rdiv", "rms_norm"}  # recorded as other operations
TRACED = {*ELEMENTWISE, *ROWS, *CASTS, *REWRITTEN, "mean"}

NO_GAIN = "PyTorch's own kernel is as fast and as exact"
REASONS_TO_SKIP = {"prelu": NO_GAIN, "rrelu": "its slopes are random"}
