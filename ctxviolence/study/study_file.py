"""Loading and validating a study file. Its tables' keys come from the options of `extract`."""

from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, BeforeValidator, Field, create_model

from ctxviolence.learning.classifiers import parse_classifiers
from ctxviolence.masking.variant import (
    PAPER_VARIANT,
    Control,
    describe_control_requirements,
    is_control_applicable,
    parse_controls,
)
from ctxviolence.pipeline.options import Options
from ctxviolence.study.classification import ClassifyConfig
from ctxviolence.study.results import StudySettings
from ctxviolence.study.selection import (
    VARIANT_DEFAULTS,
    Selection,
    VariantGrid,
    parse_protocols,
    parse_variant_grids,
)
from ctxviolence.support.choices import (
    DEFAULT_STORE,
    HUB_PREFIX,
    FeatureKind,
    RunOptions,
    Sigma,
    parse_sigmas,
)
from ctxviolence.support.toml_files import StrictSchema, Text, TomlLoader, define_key, wrap_in_list
from ctxviolence.support.user_code import is_callable_reference, split_reference

# These depend on the machine and are part of no recipe, so they are arguments of `run`.
_MACHINE_OPTIONS = ("weights", *(field.name for field in fields(RunOptions)))
_RECIPE_DEFAULTS = {
    field.name: field.default for field in fields(Options) if field.name not in _MACHINE_OPTIONS
}


@dataclass(frozen=True)
class DatasetGroup:
    """Datasets that one call of `extract` can process, since they have the same settings."""

    paths: list[Path]
    sigmas: tuple[Sigma, ...]
    violent_classes: tuple[str, ...] | None

    def select_controls(self, controls: list[Control]) -> list[Control]:
        """Return the `controls` that apply to the paper's mask at any of `sigmas`."""
        return [
            control
            for control in controls
            if any(is_control_applicable(control, sigma, PAPER_VARIANT) for sigma in self.sigmas)
        ]


@dataclass(frozen=True)
class ExtractionSource:
    """Embeddings that are extracted from datasets into a store."""

    dataset_groups: list[DatasetGroup]
    recipes: list[Options]
    variant_grids: list[VariantGrid]
    tracks: Path | None
    store: Path
    controls: list[Control]


@dataclass(frozen=True)
class PortableSource:
    """Embeddings that are read from a portable file."""

    path: Path
    recipe_name: str | None
    selection: Selection


def load_study_file(
    path: Path, options: Options
) -> tuple[ExtractionSource | PortableSource, ClassifyConfig]:
    """Read and validate a study file. Its recipe keys override the same fields of `options`."""
    return _StudyLoader(path).load(options)


type _OneOrMore[T] = Annotated[list[T], Field(min_length=1), BeforeValidator(wrap_in_list)]


def _define_option(default: object, *, allows_list: bool) -> tuple[Any, Any]:
    """Return the type and field of a key for an option whose default value is `default`."""
    if type(default) is int:
        return int, define_key(str(default))
    value_type: Any = Text if isinstance(default, str) else float
    example = f'"{default}"' if isinstance(default, str) else str(default or 0.5)
    return _OneOrMore[value_type] if allows_list else value_type, define_key(example)


def _create_schema(name: str, defaults: dict[str, Any], *, allows_list: bool) -> type[BaseModel]:
    keys: dict[str, Any] = {
        key: _define_option(default, allows_list=allows_list) for key, default in defaults.items()
    }
    return create_model(name, __base__=StrictSchema, **keys)


def _to_dataset_table(value: object) -> object:
    return {"path": value} if isinstance(value, str) else value


_RecipeSchema: Any = _create_schema("Recipe", _RECIPE_DEFAULTS, allows_list=False)
_VariantSchema: Any = _create_schema("Variants", VARIANT_DEFAULTS, allows_list=True)
_SigmaList = _OneOrMore[Annotated[str, BeforeValidator(str)]]  # `parse_sigmas` checks the values
_SIGMA_EXAMPLE = '["none", 0, 0.5]'


class _DatasetSchema(StrictSchema):
    path: Text = define_key('"data/hockey"', ...)
    sigma: _SigmaList | None = define_key(_SIGMA_EXAMPLE)
    violent: _OneOrMore[Text] | None = define_key('["kick", "punch"]')


class _CommonSchema(StrictSchema):
    sigma: _SigmaList | None = define_key(_SIGMA_EXAMPLE)
    variants: _OneOrMore[_VariantSchema] | None = define_key('{ fill = ["black", "swap"] }')
    protocols: _OneOrMore[Text] | None = define_key('["cv", "cross"]')
    classifiers: _OneOrMore[Text] | None = define_key('["svm", "logreg"]')
    features: FeatureKind = define_key('"probabilities"', StudySettings.features)
    repeats: int = define_key("100", StudySettings.repeats)
    folds: int = define_key("4", StudySettings.folds)
    seed: int = define_key("0", StudySettings.seed)
    adapt: bool = define_key("true", StudySettings.adapt)
    out: Text = define_key('"results"', "results")


class _ExtractionSchema(_CommonSchema):
    datasets: _OneOrMore[Annotated[_DatasetSchema, BeforeValidator(_to_dataset_table)]] = (
        define_key('["data/hockey", "data/avd"]', ...)
    )
    recipe: _OneOrMore[_RecipeSchema] | None = define_key('{ backbone = "i3d-rgb" }')
    controls: _OneOrMore[Text] | None = define_key('["boxes", "shuffle"]')
    tracks: Text | None = define_key('"tracks"')
    store: Text = define_key(f'"{DEFAULT_STORE}"', DEFAULT_STORE)
    frames: bool = define_key("false", True)


class _PortableSchema(_CommonSchema):
    embeddings: Text = define_key('"embeddings.npz"', ...)
    datasets: _OneOrMore[Text] | None = define_key('["hockey", "avd"]')
    recipe: Text | None = define_key('"i3d-rgb"')


class _StudyLoader(TomlLoader):
    FILE_KIND = "study"
    SUBSCHEMAS: ClassVar = {
        "datasets": _DatasetSchema,
        "recipe": _RecipeSchema,
        "variants": _VariantSchema,
    }

    def load(self, options: Options) -> tuple[ExtractionSource | PortableSource, ClassifyConfig]:
        document = self._read_document()
        if "embeddings" in document:
            portable_table = self._validate_document(document, _PortableSchema)
            config = self._build_config(portable_table, include_frames=False)
            return self._build_portable_source(portable_table), config
        table = self._validate_document(document, _ExtractionSchema)
        config = self._build_config(table, include_frames=table.frames)
        return self._build_extraction_source(table, options), config

    def _build_config(self, table: _CommonSchema, *, include_frames: bool) -> ClassifyConfig:
        settings = StudySettings()
        for field in fields(settings):
            with self._locate_errors(field.name):
                settings = replace(settings, **{field.name: getattr(table, field.name)})
        with self._locate_errors("classifiers"):
            classifiers = parse_classifiers(table.classifiers)
        with self._locate_errors("protocols"):
            protocol_names = parse_protocols(table.protocols)
        directory = self._resolve_path("out", table.out)
        return ClassifyConfig(settings, classifiers, protocol_names, directory, include_frames)

    def _build_portable_source(self, table: _PortableSchema) -> PortableSource:
        grids = self._build_variant_grids(table) or None
        with self._locate_errors("sigma"):
            selection = Selection.parse(table.datasets, table.sigma, grids)
        path = self._resolve_existing_path("embeddings", table.embeddings)
        return PortableSource(path, table.recipe, selection)

    def _build_extraction_source(
        self, table: _ExtractionSchema, options: Options
    ) -> ExtractionSource:
        recipes = [
            self._build_recipe(f"recipe {number}", recipe.model_dump(exclude_unset=True), options)
            for number, recipe in enumerate(table.recipe or [], 1)
        ]
        grids = self._build_variant_grids(table)
        groups = self._build_dataset_groups(table)
        is_masked = any(sigma is not None for group in groups for sigma in group.sigmas)
        if not is_masked and (grids or table.tracks):
            with self._locate_errors("variants" if grids else "tracks"):
                raise ValueError('there is no mask at sigma none; add sigma = ["none", 0]')
        tracks = self._resolve_existing_path("tracks", table.tracks) if table.tracks else None
        store = self._resolve_path("store", table.store)
        with self._locate_errors("controls"):
            controls = parse_controls(table.controls) if table.controls else []
            for control in controls:
                if not any(group.select_controls([control]) for group in groups):
                    raise ValueError(describe_control_requirements(control))
        return ExtractionSource(
            groups, recipes or [options], grids or [{}], tracks, store, controls
        )

    def _build_recipe(self, key: str, values: dict[str, Any], options: Options) -> Options:
        backbone = values.get("backbone", "")
        if is_callable_reference(backbone) and not backbone.startswith(HUB_PREFIX):
            with self._locate_errors(key):
                path, name = split_reference(backbone)
            values["backbone"] = f"{self._resolve_existing_path(key, path)}:{name}"
        with self._locate_errors(key):
            return replace(options, **values)

    def _build_dataset_groups(self, table: _ExtractionSchema) -> list[DatasetGroup]:
        with self._locate_errors("sigma"):
            default_sigmas = parse_sigmas(table.sigma)
        groups: dict[object, DatasetGroup] = {}
        for number, dataset in enumerate(table.datasets, 1):
            key = f"datasets {number}"
            with self._locate_errors(key):
                sigmas = tuple(parse_sigmas(dataset.sigma or default_sigmas))
            classes = tuple(dataset.violent) if dataset.violent else None
            group = groups.setdefault((sigmas, classes), DatasetGroup([], sigmas, classes))
            group.paths.append(self._resolve_existing_path(key, dataset.path))
        return list(groups.values())

    def _build_variant_grids(self, table: _CommonSchema) -> list[VariantGrid]:
        grids = [item.model_dump(exclude_unset=True) for item in table.variants or []]
        for number, grid in enumerate(grids, 1):
            with self._locate_errors(f"variants {number}"):
                parse_variant_grids(grid)
        return grids

    def _resolve_existing_path(self, key: str, text: str) -> Path:
        path = self._resolve_path(key, text)
        with self._locate_errors(key):
            if not path.exists():
                raise ValueError(f"{path} does not exist; paths are relative to the study file")
        return path

    def _suggest_key(self, key: str, schema: type[BaseModel]) -> str:
        is_nested = not issubclass(schema, _CommonSchema)
        is_extraction_key = key in _ExtractionSchema.model_fields
        if key in _MACHINE_OPTIONS:
            return f"it depends on the machine, so pass --{key} to run"
        if is_nested and (is_extraction_key or key in _PortableSchema.model_fields):
            return "move it to the top of the file, above the first [table]"
        if schema is _PortableSchema and (is_extraction_key or key in _RECIPE_DEFAULTS):
            return "it does not apply to a study that names a file of embeddings"
        for section, subschema in self.SUBSCHEMAS.items():
            if key in subschema.model_fields:
                return f"move it under a [[{section}]] header"
        return super()._suggest_key(key, schema)
