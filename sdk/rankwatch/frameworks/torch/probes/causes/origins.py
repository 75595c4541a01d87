"""Works out where a NaN arose, from the blocks' notes or from which gradients hold it."""

from collections.abc import Iterable, Sequence

from rankwatch.frameworks.torch.probes.causes.blocks import Note
from rankwatch.frameworks.torch.probes.causes.graph import Gap, common_module
from rankwatch.schema.causes import NonFiniteOrigin


def among_blocks(number: int, notes: Sequence[Note], finite: Iterable[bool | None]) -> NonFiniteOrigin:
    """For a micro-batch whose loss is not finite."""
    origin, was_finite = NonFiniteOrigin(number, "forward"), None
    for note, is_finite in zip(notes, finite, strict=True):
        if is_finite is False:
            if note.is_output and was_finite is not None:
                return NonFiniteOrigin(number, "forward", block=note.block, inputs_finite=True)
            origin.before = None if note.is_output else note.block
            break
        was_finite = is_finite
        if is_finite and note.is_output:
            origin.after = note.block
    return origin


def narrow(origin: NonFiniteOrigin, gap: Gap) -> None:
    if gap.is_hidden:
        return
    if origin.block:
        origin.after, origin.before = (
            name if is_inside(name, origin.block) else None for name in (gap.after, gap.before)
        )
    elif gap.after or gap.before:
        origin.after, origin.before = gap.after, gap.before
        origin.arose_in = "forward" if gap.before else "loss"
    if origin.after and origin.before:
        origin.module = common_module([origin.after, origin.before]) or None


def among_gradients(
    number: int, gradients: Sequence[tuple[str, bool]], blocks: Sequence[str]
) -> NonFiniteOrigin | None:
    """`gradients` tells of each weight, in the model's order, whether its gradient is finite. Backward
    carries a NaN to all that comes before its origin, and to nothing after it."""
    if all(is_finite for _, is_finite in gradients):
        return None
    modules = [(name.rpartition(".")[0], is_finite) for name, is_finite in gradients]
    nearest = next(name for name, is_finite in reversed(gradients) if not is_finite)
    origin = NonFiniteOrigin(number, "backward", gradient=nearest)
    if not any(is_finite for _, is_finite in gradients):
        origin.before = modules[-1][0] or None
        return origin
    spoilt = [name for name, is_finite in modules if not is_finite]
    block = next((each for each in reversed(blocks) if any(is_inside(name, each) for name in spoilt)), None)
    if block and is_inside(spoilt[-1], block):
        origin.block, modules = block, [each for each in modules if is_inside(each[0], block)]
        origin.module = _innermost_split(block, modules)
        modules = [each for each in modules if is_inside(each[0], origin.module or block)]
    last = max(at for at, (_, is_finite) in enumerate(modules) if not is_finite)
    # Inside a block, the order of declaration is often not that of the pass.
    if origin.module or not origin.block:
        origin.before = modules[last][0] or None
        origin.after = next((name for name, _ in modules[last + 1 :] if name != origin.before), None)
    return origin


def _innermost_split(block: str, modules: Sequence[tuple[str, bool]]) -> str | None:
    """The smallest module in the block that has both finite gradients and others."""
    holders = [
        {
            ".".join(parts[:length])
            for name, each in modules
            if each == kind
            for parts in [name.split(".")]
            for length in range(1, len(parts) + 1)
        }
        for kind in (True, False)
    ]
    split = max(sorted(holders[0] & holders[1]), key=lambda name: name.count("."), default=block)
    return split if split.startswith(f"{block}.") else None


def is_inside(name: str | None, module: str) -> bool:
    return name is not None and f"{name}.".startswith(f"{module}.")
