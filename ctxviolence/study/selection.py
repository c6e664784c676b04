"""Selection of a study's datasets, masks and protocols. `--help` imports this, so it is light."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, get_args

from ctxviolence.masking.variant import PAPER_VARIANT, NameValues, Variant, parse_variants
from ctxviolence.support.choices import Sigma, Sigmas, check_choice, format_sigma, parse_sigmas
from ctxviolence.support.errors import OptionError

if TYPE_CHECKING:
    from ctxviolence.store.embeddings import Embeddings

# The arguments of `extract` that define variants, with the values of the paper's mask.
VARIANT_DEFAULTS: dict[str, Any] = {
    key: getattr(PAPER_VARIANT, key, parameter.default)
    for key, parameter in inspect.signature(parse_variants).parameters.items()
}
VariantGrid = Mapping[str, Any]  # one value or several for some keys of `VARIANT_DEFAULTS`
VariantGrids = VariantGrid | Iterable[VariantGrid]


@dataclass(frozen=True)
class Selection:
    """The datasets, σ values and variants to evaluate. None selects all that are available."""

    dataset_names: Sequence[str] | None = None
    sigmas: Sequence[Sigma] | None = None
    variants: Sequence[Variant] | None = None

    @staticmethod
    def parse(
        datasets: NameValues | None, sigma: Sigmas, variants: VariantGrids | None
    ) -> Selection:
        return Selection(
            None if datasets is None else _split_names("datasets", datasets),
            None if sigma is None else parse_sigmas(sigma),
            None if variants is None else parse_variant_grids(variants),
        )

    def filter_embeddings(self, tables: list[Embeddings]) -> list[Embeddings]:
        """Return the selected `tables`. Raise `OptionError` if a requested value matches none."""
        tables = _filter_tables(tables, "datasets", self.dataset_names, lambda t: t.dataset.name)
        tables = _filter_tables(tables, "sigma", self.sigmas, lambda t: t.sigma, format_sigma)
        masked = _filter_tables(
            [table for table in tables if table.sigma is not None],
            "variants",
            self.variants,
            lambda table: replace(table.variant, segmenter=None),
            lambda variant: f"'{variant.label}'",
        )
        return [table for table in tables if table.sigma is None or table in masked]


def parse_variant_grids(grids: VariantGrids) -> list[Variant]:
    """Return the combinations of each grid's values. An omitted key has the paper's value."""
    variants = []
    for grid in [grids] if isinstance(grids, Mapping) else grids:
        for key in grid:
            check_choice("a key of variants", key, VARIANT_DEFAULTS)
        variants += parse_variants(**{**VARIANT_DEFAULTS, **grid})
    if not variants:
        raise OptionError("variants needs at least one value")
    return list(dict.fromkeys(variants))


def parse_protocols(protocols: NameValues | None) -> list[str] | None:
    """Validate the names of protocols that `classify` runs. None selects all of them."""
    from ctxviolence.study.results import ProtocolName

    if protocols is None:
        return None
    names = _split_names("protocols", protocols)
    allowed_names = [name for name in get_args(ProtocolName) if name != "finetune"]
    for name in names:
        check_choice("a protocol", name, allowed_names)
    return names


def _split_names(parameter: str, values: NameValues) -> list[str]:
    if isinstance(values, str):
        values = filter(None, map(str.strip, values.split(",")))
    if not (names := list(values)):
        raise OptionError(f"{parameter} needs at least one value")
    return names


def _filter_tables[T](
    tables: list[Embeddings],
    parameter: str,
    requested: Sequence[T] | None,
    get_value: Callable[[Embeddings], T],
    format_value: Callable[[T], str] = str,
) -> list[Embeddings]:
    if requested is None:
        return tables
    available = dict.fromkeys(map(get_value, tables))
    if missing := [value for value in requested if value not in available]:
        choices = ", ".join(map(format_value, available))
        hint = f"choose from {choices}" if available else "the selection has no masked clips"
        raise OptionError(
            f"{parameter}: there are no embeddings for {', '.join(map(format_value, missing))}; "
            f"{hint}"
        )
    return [table for table in tables if get_value(table) in requested]
