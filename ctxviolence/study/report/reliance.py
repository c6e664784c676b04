"""The context reliance scores of a study: `reliance.csv`, their table and their findings."""

from collections.abc import Iterator, Sequence

from ctxviolence.learning.reliance import RELIANCE_COLUMNS, ContextReliance, get_reliance_cells
from ctxviolence.store.embeddings import Embeddings
from ctxviolence.study.report.formatting import get_classifier_title, make_recipe_titles
from ctxviolence.study.report.writer import ReportSection, ReportWriter
from ctxviolence.study.results import get_mask_columns
from ctxviolence.study.scoring import Study
from ctxviolence.support.choices import format_sigma
from ctxviolence.support.tables import write_table

_CSV_NAME = "reliance.csv"


def _iter_scores(
    study: Study, embeddings: Sequence[Embeddings], classifier: str | None = None
) -> Iterator[tuple[Embeddings, ContextReliance]]:
    for item in embeddings:
        if reliance := study.compute_reliance(item, classifier):
            yield item, reliance


def _format_geometry(embeddings: Embeddings) -> str:
    variant = embeddings.variant
    seed = [f"seed {variant.seed}"] if variant.seed else []
    return ", ".join([f"σ = {format_sigma(embeddings.sigma)}", *seed, *variant.geometry_labels])


def write_reliance_csv(study: Study, writer: ReportWriter) -> None:
    """Write a row for each classifier and direct test, unless the study has none."""
    rows = [
        [item.name, item.dataset.name, classifier, *get_mask_columns(item).values()]
        + get_reliance_cells(reliance)
        for classifier in study.classifiers
        for item, reliance in _iter_scores(study, study.embeddings, classifier)
    ]
    if rows:
        header = ["recipe", "dataset", "classifier", *get_mask_columns(study.embeddings[0])]
        write_table(writer.directory / _CSV_NAME, [*header, *RELIANCE_COLUMNS], rows)
        writer.register_file(_CSV_NAME)


def format_reliance_table(study: Study) -> tuple[list[str], list[list[str]]]:
    """Return the header and rows of the main classifier's scores, with a column per dataset."""
    titles = make_recipe_titles(study.embeddings)
    cells_by_row: dict[tuple[str, str], dict[str, str]] = {}
    for item, reliance in _iter_scores(study, study.embeddings):
        cells = cells_by_row.setdefault((titles[item.name], _format_geometry(item)), {})
        cells[item.dataset.name] = str(reliance)
    names = sorted({name for cells in cells_by_row.values() for name in cells})
    rows = [
        [*key, *(cells.get(name, "–") for name in names)] for key, cells in cells_by_row.items()
    ]
    return ["method", "mask", *names], rows


def build_reliance_section(study: Study, writer: ReportWriter) -> ReportSection:
    section = ReportSection(
        "Context reliance",
        "The fraction of the classifier's accuracy above chance that comes from the background: 0 "
        "if it ignores the background, and 1 if it uses nothing else. It compares people on "
        "backgrounds of the other class with people on backgrounds of their own, so compositing "
        "alone does not raise it. Noise can put it outside that range. It cannot tell if there "
        "are too few swaps, or if the accuracy on backgrounds of the same class is not clearly "
        "above chance.",
        is_collapsed=False,
    )
    header, rows = format_reliance_table(study)
    if rows:
        classifier = get_classifier_title(study.main_classifier)
        caption = f"Context reliance of {classifier}, with 95 % confidence intervals"
        section.tables.append(writer.write_table("reliance", caption, header, rows))
    return section


def describe_reliance(study: Study, dataset_name: str) -> Iterator[str]:
    """Yield a finding for each recipe's first direct test on the dataset, except for controls."""
    titles = make_recipe_titles(study.embeddings)
    embeddings = [
        item
        for item in sorted(study.embeddings, key=lambda item: item.mask_sort_key)
        if item.dataset.name == dataset_name and not (item.recipe and item.recipe.control_labels)
    ]
    findings: dict[str, str] = {}
    for item, reliance in _iter_scores(study, embeddings):
        subject = f"Context reliance of {titles[item.name]} ({_format_geometry(item)})"
        findings.setdefault(item.name, f"{subject}: {_describe_score(reliance)}")
    yield from findings.values()


def _describe_score(reliance: ContextReliance) -> str:
    if reliance.interval is None:
        return f"{reliance}, since {reliance.note}."
    low, high = reliance.interval
    if low > 0:
        verdict = "It uses the background."
    elif high < 0:
        verdict = "The background favours the wrong class."
    else:
        verdict = "Cannot tell whether it uses the background."
    return f"{reliance}, where 0 is the people alone and 1 the background alone. {verdict}"
