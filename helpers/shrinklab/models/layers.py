"""Which layers of a loaded model are quantized: the Linear ones in its language blocks, but for those of its family."""

from typing import Any

from torch import nn

from shrinklab import compat
from shrinklab.errors import LabError
from shrinklab.models import families


def blocks(model: Any) -> list[nn.Module]:
    """List the repeated blocks of the language model, of any architecture. A vision tower has blocks of its own."""
    names = {module: name for name, module in model.named_modules()}
    return [block for block in compat.decoder_blocks(model) if not families.is_beside_the_decoder(names[block])]


def to_ignore(model: Any) -> list[str]:
    """List the Linear layers to leave in 16 bits. Refuses a model whose blocks have no others."""
    family = families.or_defaults(model.config.model_type)
    inside = {module for block in blocks(model) for module in block.modules()}
    linear = {name: module for name, module in model.named_modules() if isinstance(module, nn.Linear)}
    ignored = [name for name, module in linear.items() if module not in inside or family.leaves_unquantized(name)]
    if len(ignored) == len(linear):
        kinds = sorted({type(each).__name__ for each in inside if any(p.ndim > 1 for p in each.parameters(False))})
        raise LabError(
            f"{type(model).__name__} keeps its weights in {' and '.join(kinds) or 'unknown'} layers, and the kit "
            f"quantizes Linear ones. Choose another model, such as a {families.listed()}."
        )
    return ignored
