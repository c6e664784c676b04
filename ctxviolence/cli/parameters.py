"""The options and arguments that several commands share."""

import inspect
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from ctxviolence.backbones.presets import Preset
from ctxviolence.backbones.table import Layer, list_extraction_backbones
from ctxviolence.pipeline.options import Options
from ctxviolence.support.choices import DEFAULT_STORE, BackupTracker, FlowMethod
from ctxviolence.tracking.table import DETECTORS

DatasetPaths = Annotated[
    list[Path] | None,
    Argument(
        metavar="[DATASET_DIR]...",
        description="Directories of labelled clips, or CSV manifests. Default: each directory in "
        "./data.",
    ),
]
_VIDEOS_HELP = "Video files, or directories to search. NAME=PATH sets the camera's name."
_MODEL_HELP = "A model file written by train or calibrate."
VideoSpecs = Annotated[list[str], Argument(description=_VIDEOS_HELP)]
ModelPath = Annotated[Path, Argument(description=_MODEL_HELP)]
SiteVideoSpecs = Annotated[
    list[str] | None, Argument(description=f"{_VIDEOS_HELP} Default: the site's.")
]
SiteModelPath = Annotated[Path | None, Argument(description=f"{_MODEL_HELP} Default: the site's.")]
SitePath = Annotated[
    Path | None,
    Option(
        "--site", description="A site file, which names the model, the cameras and their settings."
    ),
]
SIGMA_HELP = (
    "The overlap threshold, from 0 to 1: mask everything but the people whose boxes overlap by at "
    "least this fraction. 0 keeps every person, and none keeps the whole frame."
)
_LIST_HELP = "One value, or a comma-separated list."
SigmaList = Annotated[
    str, Option("--sigma", description=f"{SIGMA_HELP} One value, or a list such as none,0,0.5.")
]
FillList = Annotated[
    str,
    Option(
        "--fill",
        description="The fill of the masked region: black, mean (the clip's mean colour), blur, "
        f"still (the clip's static background) or swap (another clip's). {_LIST_HELP}",
    ),
]
KEEP_HELP = "The region that is not masked: people or context."
PAD_HELP = "Pad each side of a box by this fraction of the box's size."
HOLD_HELP = "Also keep a box for this many seconds before and after it reaches sigma."
SHAPE_HELP = "The mask's shape: box, or outline for the segmentation from --segmenter."
KeepList = Annotated[str, Option("--keep", description=f"{KEEP_HELP} {_LIST_HELP}")]
PadList = Annotated[str, Option("--pad", description=f"{PAD_HELP} {_LIST_HELP}")]
HoldList = Annotated[
    str, Option("--hold", metavar="SECONDS", description=f"{HOLD_HELP} {_LIST_HELP}")
]
ShapeList = Annotated[str, Option("--shape", description=f"{SHAPE_HELP} {_LIST_HELP}")]
CONTROL_HELP = (
    "A control input: none, boxes (white on black), swap-boxes (another clip's boxes), crop "
    "(people centred and scaled to one size), repeat (the middle frame), shuffle or reverse."
)
ControlList = Annotated[str, Option("--control", description=f"{CONTROL_HELP} {_LIST_HELP}")]
SwapSeed = Annotated[
    int,
    Option(
        "--seed",
        description="The random seed that pairs the clips for --fill swap and --control "
        "swap-boxes, and orders the frames for --control shuffle.",
    ),
]
TracksPath = Annotated[
    Path | None,
    Option(
        "--tracks",
        description="A directory of MOTChallenge files to use instead of the detector and the "
        "tracker: fight/a.txt for the clip fight/a.mp4.",
    ),
]
ViolentClassNames = Annotated[
    str | None,
    Option(
        "--violent",
        description="The class directories, or a manifest's labels, that are violent, such as "
        "kick,punch,push. All others are non-violent.",
    ),
]
_STORE_HELP = "The feature store: the SQLite file that caches the clips' tracks and embeddings."
StorePath = Annotated[Path, Option("--store", description=_STORE_HELP)]
SiteStorePath = Annotated[
    Path | None,
    Option("--store", description=f"{_STORE_HELP} Default: the site's, or {DEFAULT_STORE}."),
]
ShardStorePath = Annotated[
    Path | None,
    Option(
        "--store", description=f"{_STORE_HELP} Default: {DEFAULT_STORE}, or a file for each shard."
    ),
]
ShardSpec = Annotated[
    str | None,
    Option(
        "--shard",
        description="Process one shard of the input, such as 3/16 for the third of 16. "
        "The merge command then combines the shards' stores.",
    ),
]
LayoutPattern = Annotated[
    str | None,
    Option(
        "--layout",
        description="A pattern that parses the camera and time from the end of a recording's "
        "path, such as '{camera}/{day}.{month}.{year}/{time}.mp4'. Common recorders need none.",
    ),
]
RecipeName = Annotated[
    str | None,
    Option(
        "--recipe",
        description="Use only the embeddings of this recipe (a backbone with its settings, as "
        "extract names it). A prefix of its name is enough.",
    ),
]
WeightsPath = Annotated[
    Path | None,
    Option(
        "--weights",
        description="The directory of network weights; missing files are downloaded into it. "
        "Default: $CTXVIOLENCE_WEIGHTS, or else the cache.",
    ),
]

_OPTION_TYPES = {
    "preset": Annotated[
        Preset,
        Option(
            description="The features to extract. paper uses the backbone's output, and fast does "
            "so with tvl1-fast; camera runs I3D and X-CLIP on each motion "
            "region, and generalizes best to new cameras; robust is cheaper to run."
        ),
    ],
    "backbone": Annotated[
        str,
        Option(
            description=f"The network that embeds a clip: {', '.join(list_extraction_backbones())} "
            "(an image or video model from Hugging Face). extract also accepts FILE.py:FUNCTION, "
            "and the .pt file that 'finetune --keep-weights' wrote."
        ),
    ],
    "layer": Annotated[
        Layer,
        Option(
            description="The backbone's layer to use as the embedding: its output, or the pooled "
            "features before its classifier."
        ),
    ],
    "detector": Annotated[
        str,
        Option(
            description=f"The person detector: {', '.join(DETECTORS)} (from Hugging Face), or the "
            "name of other YOLO weights, such as yolo11s."
        ),
    ],
    "detector_size": Annotated[
        int,
        Option(
            metavar="PIXELS",
            description="The long side of the detector's input. A larger value detects smaller "
            "people, and makes inference slower.",
        ),
    ],
    "min_confidence": Annotated[
        float,
        Option(
            description="The minimum confidence for a detection to start a track. A third of it is "
            "enough to continue one."
        ),
    ],
    "backup": Annotated[
        BackupTracker,
        Option(description="The tracker that follows people whom the detector misses."),
    ],
    "segmenter": Annotated[
        str,
        Option(
            description="The model for --shape outline: hf:MODEL (Segment Anything, from Hugging "
            "Face), or the name of YOLO segmentation weights, such as yolo11n-seg."
        ),
    ],
    "flow": Annotated[
        FlowMethod, Option(description="The optical flow method, for I3D's flow stream.")
    ],
    "device": Annotated[
        str,
        Option(
            description="The inference device: cpu, cuda, cuda:N, or auto to use a GPU if "
            "available."
        ),
    ],
    "weights": WeightsPath,
    "fps": Annotated[
        float | None,
        Option(
            description="The frame rate of input with no timestamps: frames, or a raw H.264 stream."
        ),
    ],
    "workers": Annotated[
        int | None,
        Option(
            description="The number of concurrent jobs. Default: one per core, as memory allows."
        ),
    ],
    "ray": Annotated[
        str | None,
        Option(
            description="Run on the Ray cluster at this address; 'local' starts one on this "
            "machine."
        ),
    ],
}
DEFAULT_OPTION_NAMES = tuple(name for name in _OPTION_TYPES if name != "segmenter")
TRACKING_OPTION_NAMES = (
    "detector",
    "detector_size",
    "min_confidence",
    "backup",
    "device",
    "weights",
    "fps",
)
RUNTIME_OPTION_NAMES = ("device", "weights", "fps", "workers")


def add_options(*names: str, **defaults: Any) -> Callable[[Callable[..., None]], Any]:
    """Add the named fields of `Options`, by default `DEFAULT_OPTION_NAMES`, to a command's options.

    The command receives them as one argument, `options`. `defaults` override those of `Options`.
    """
    names = names or DEFAULT_OPTION_NAMES

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @wraps(command)
        def wrapper(**arguments: Any) -> None:
            fields = defaults | {name: arguments.pop(name) for name in names}
            if fields.get("backbone", "").endswith(".pt"):
                from ctxviolence.study.finetuning.saved_weights import load_backbone

                fields["backbone"] = load_backbone(fields["backbone"], device=fields["device"])
            command(options=Options(**fields), **arguments)

        declared_parameters = inspect.signature(command).parameters.values()
        parameters = [parameter for parameter in declared_parameters if parameter.name != "options"]
        parameters += [
            inspect.Parameter(
                name,
                inspect.Parameter.KEYWORD_ONLY,
                default=defaults.get(name, getattr(Options, name)),
                annotation=_OPTION_TYPES[name],
            )
            for name in names
        ]
        wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return wrapper

    return decorate
