"""Puts the origin of a NaN into words."""

from rankwatch.schema.causes import NonFiniteOrigin

BACKWARD_ADVICE = "Look for a root, logarithm or division at zero, or an overflow."
_COMPILED = "The model is compiled whole, which hides its modules; compile it block by block to see them."


def account(origin: NonFiniteOrigin, weights_finite: bool | None) -> tuple[str, str]:
    """What happened, and advice. `weights_finite` is what the step's own reading of the weights says."""
    batch = f"micro-batch {origin.micro_batch}"
    if origin.arose_in == "batch":
        return f"{batch} came with a NaN or an infinity in {origin.tensor}", "Look at that data."
    if origin.tensor:
        advice = "Resume from a checkpoint saved before this step."
        return f"the loss of {batch} is not finite because the weight {origin.tensor} is not", advice
    if origin.arose_in == "backward":
        where = _where(origin)
        limit = " Only gradients tell where, since the model is compiled whole." * origin.compiled_whole
        return (
            f"a NaN arose in the backward of {batch}{where}, though the loss is finite",
            BACKWARD_ADVICE + limit,
        )
    weights_finite = weights_finite if origin.weights_finite is None else origin.weights_finite
    known = [
        name
        for name, is_finite in (("inputs", origin.inputs_finite), ("weights", weights_finite))
        if is_finite
    ]
    finite = f"; {'its' if origin.block else 'the'} {' and '.join(known)} were finite" if known else ""
    if not (where := _where(origin)):
        advice = (
            _COMPILED
            if origin.compiled_whole
            else "Look at the model's arithmetic, the loss and its targets."
        )
        return f"the loss of {batch} is not finite{finite}", advice
    advice = "Look at the arithmetic there, for an overflow or a root, logarithm or division at zero."
    if not (origin.block or origin.before):
        advice = (
            "Look at the code that follows it, the loss function and the targets, which may all be masked."
        )
    return f"the loss is not finite: a NaN arose in the forward of {batch}{where}{finite}", advice


def _where(origin: NonFiniteOrigin) -> str:
    inner = origin.module or origin.block
    place = f", in {inner}" if inner else ""
    if origin.block and inner != origin.block:
        place += f" of block {origin.block}"
    sides = {"after": origin.after, "before": origin.before}
    if not inner:
        return ", " * any(sides.values()) + " and ".join(
            f"{word} {name}" for word, name in sides.items() if name
        )
    own = [
        f"{word} its {name.removeprefix(f'{inner}.')}"
        for word, name in sides.items()
        if name and name.startswith(f"{inner}.")
    ]
    return f"{place} ({' and '.join(own)})" if own else place
