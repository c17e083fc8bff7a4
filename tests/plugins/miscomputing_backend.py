"""A real backend whose kernels give wrong results, at once or only later."""

import collections
import functools
import itertools
import math
import random

from kernwatch.backends import Backend, Kernel, Launch


class Miscomputing(Backend):
    """torch's kernels for every op, gone wrong in the ways of public bug reports.

    `fault=none` is right, and so are the faults in `HARMLESS`.
    """

    variant_keys = ("fault",)

    def load(self, kernel, inputs, card, folder):
        from kernwatch.backends.torch import TorchBackend

        def bind(tensors):
            return TorchBackend().load(Kernel(kernel.problem, "torch"), tensors, card, None).call

        fault = kernel.params.get("fault", "none")
        made = (WRONG | HARMLESS)[fault](bind, inputs, kernel.problem)
        return made if isinstance(made, Launch) else Launch(made)


def counted(body):
    numbers = itertools.count(1)
    return lambda: body(next(numbers))


def tile_of(output, problem):
    """32 by 32 values, or what there is of them, away from the edges."""
    matrix = output.view(problem.output.shape)[len(output) // 2].squeeze(0)
    matrix = matrix.view(-1, matrix.shape[-1])
    row, column = (size // 3 for size in matrix.shape)
    return matrix[row : row + 32, column : column + 32]


def accumulates(bind, inputs, problem):
    right = bind(inputs)
    output = right().zero_()
    return lambda: output.add_(right())


def goes_quiet(bind, inputs, problem):
    right = bind(inputs)
    like = right()
    return counted(lambda number: right() if number < 3 else like.new_zeros(like.shape))


def skips_a_tile(bind, inputs, problem):
    right = bind(inputs)

    def call(number):
        output = right().contiguous()
        if number % 3 == 0:
            tile_of(output, problem).zero_()
        return output

    return counted(call)


def leaves_a_stale_tile(bind, inputs, problem):
    """Its output is a copy of its own buffer, as IREE's is, so overwriting that shows nothing."""
    right = bind(inputs)
    buffer = right().contiguous()

    def call(number):
        output = right().contiguous()
        if number % 3 == 0:
            tile_of(output, problem).copy_(tile_of(buffer, problem))
        return buffer.copy_(output).clone()

    return counted(call)


def clears_an_input(bind, inputs, problem, when=lambda number: True):
    right = bind(inputs)

    def call(number):
        if when(number):
            inputs[1].view(-1)[5:37] = 0
        return right()

    return counted(call)


def skips_a_matrix(bind, inputs, problem):
    right = bind(inputs)

    def call():
        output = right()
        output[len(output) // 2 - 1] = 0
        return output

    return call


def remembers(bind, inputs, problem):
    once = functools.cache(bind(inputs))
    return lambda: once().clone()


def lags(bind, inputs, problem):
    """Double buffering gone wrong: it hands out the result of two calls ago."""
    right, results = bind(inputs), collections.deque(maxlen=3)

    def call(number):
        results.append(right())
        return results[0 if number > 2 else -1].clone()

    return counted(call)


def owns_its_buffers(bind, inputs, problem, calls=math.inf, handle=lambda buffer: buffer):
    """It uploads when loaded and downloads in `output`, and works for so many calls."""
    right = repacks(bind, inputs, problem)
    buffer = right().contiguous()
    call = counted(lambda number: handle(buffer.copy_(right()) if number <= calls else buffer))
    return Launch(call, lambda _: buffer.clone())


def repacks(bind, inputs, problem):
    return bind([tensor.clone() for tensor in inputs])


def repacks_and_stops(bind, inputs, problem):
    return functools.cache(repacks(bind, inputs, problem))


def reuses_its_output(bind, inputs, problem):
    right = bind(inputs)
    output = right()
    return lambda: output.copy_(right())


def uses_atomics(bind, inputs, problem):
    """Adds eight shares of the sum into the output, in another order each time."""
    import torch

    place = 2 if problem.op == "attention" else 0
    owner = torch.randint(8, inputs[place].shape, device=inputs[place].device)

    def share(number):
        tensors = list(inputs)
        tensors[place] = inputs[place] * (owner == number)
        return bind(tensors)()

    return lambda: sum(share(number) for number in random.sample(range(8), 8))


WRONG = {
    "accumulates": accumulates,
    "goes_quiet": goes_quiet,
    "skips_a_tile": skips_a_tile,
    "clears_an_input": clears_an_input,
    "skips_a_matrix": skips_a_matrix,
    "clears_an_input_later": functools.partial(clears_an_input, when=lambda number: number == 4),
    "leaves_a_stale_tile": leaves_a_stale_tile,
    "stops_working": lambda bind, inputs, problem: functools.cache(bind(inputs)),
    "remembers": remembers,
    "repacks_and_stops": repacks_and_stops,
    "lags": lags,
    "owns_its_buffers_and_stops": functools.partial(owns_its_buffers, calls=2),
}
HARMLESS = {
    "none": lambda bind, inputs, problem: bind(inputs),
    "repacks": repacks,
    "owns_its_buffers": owns_its_buffers,
    "reuses_its_output": reuses_its_output,
    "uses_atomics": uses_atomics,
}
