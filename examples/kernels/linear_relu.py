"""Goes with linear_relu.mlir. Without it, IREE's CPU backend would be the reference."""


def reference(x, w, bias):
    return (x.double() @ w.double().T + bias).relu()


def flops():
    return 2 * 256 * 1024 * 512
