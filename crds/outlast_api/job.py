"""The job resources: the one source of the CRDs, the defaults and the field reference."""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal, Self, cast

from pydantic import ConfigDict, Field, StrictBool, model_validator

from outlast_api.architecture import Architecture
from outlast_api.data_spec import DataSpec, Source
from outlast_api.model_spec import BYTE_TOKENIZER, JobReference, Kind, ModelSpec
from outlast_api.pod_spec import PodsSpec
from outlast_api.recovery_spec import CheckpointSpec, RecoverySpec, TuningRecovery
from outlast_api.schema import (
    Count,
    Location,
    Natural,
    NotBoolean,
    Record,
    Section,
    Text,
    field_error,
)
from outlast_api.tracking_spec import TrackingSpec
from outlast_api.training_spec import (
    MAX_BATCH_SIZE,
    DPOTraining,
    Objective,
    TrainingSpec,
    TuningTraining,
)

GROUP = "training.outlast.dev"
VERSION = "v1alpha1"
MAX_NODES = 4096
NO_TOKEN_CACHE = "none"

ONLY_FOR_PRETRAINING = "only a PretrainJob takes this; remove it"
ONLY_FOR_TUNING = "only an SFTJob or a DPOJob takes this; remove it"

Recompute = Literal["none", "selective", "full"]
ZeroStage = Literal[1, 2, 3]
MAX_INTERLEAVE = 8
Seconds = Annotated[Natural, Field(le=10**9)]


class NodesSpec(Section):
    """The machines to train on. They change the speed, never the result."""

    count: Annotated[Count, Field(le=MAX_NODES)] = 1
    """Nodes to ask for. `kubectl scale` changes it."""
    min: Count = 1
    """The fewest nodes to train on. Below it, or below what the model needs, the job waits."""
    spares: Annotated[Natural, Field(le=MAX_NODES)] = 0
    """Further nodes that wait warm, and take a lost node's place."""
    gpus_per_node: Annotated[Natural, Field(le=128)] = 0
    """GPUs on each node, with one worker each. 0 trains on CPUs."""
    workers_per_node: Annotated[Count, Field(le=128)] | None = None
    """Worker processes on each CPU node. Default: 1."""

    @property
    def workers(self) -> int:
        """Workers on each node."""
        return self.gpus_per_node or self.workers_per_node or 1

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.min > self.count:
            raise field_error("min", f"{self.min} is more than count ({self.count})")
        if self.gpus_per_node and self.workers_per_node not in (None, self.gpus_per_node):
            raise field_error("workersPerNode", "a GPU node runs one worker per GPU; remove it")
        return self


class ParallelismSpec(Section):
    """Pins parts of the layout. What is not pinned is planned for the nodes at hand."""

    tp: Count | None = None
    """Tensor parallel degree, always with sequence parallelism. Must divide heads, kvHeads,
    ffnSize and sequenceLength."""
    pp: Count | None = None
    """Pipeline stages, at most one for each layer."""
    zero: Annotated[ZeroStage, NotBoolean] | None = None
    """ZeRO stage. 1 shards master weights and moments over the replicas, 2 also the gradients, and
    3 also the weights that the passes use."""
    interleave: Annotated[Count, Field(le=MAX_INTERLEAVE)] | None = None
    """Chunks of layers in each pipeline stage. More than 1 shortens the pipeline's idle time, and
    costs memory and transfers. It has no effect on a single stage."""
    micro_batch_size: Annotated[Count, Field(le=MAX_BATCH_SIZE)] | None = None
    """Sequences in one forward pass. SFTJob and DPOJob pack conversations into this many times
    sequenceLength tokens, and on a CPU into at most 1,024."""
    recompute: Recompute | None = None
    """Activations to compute again in the backward pass: none, the norms' and SwiGLU's, or all."""


class JobSpec(Section):
    """What all kinds share."""

    objective: ClassVar[Objective]

    model: ModelSpec
    """The model. Give exactly one of preset, shape, weights, fromJob and fromCheckpoint."""
    data: DataSpec
    """What the model trains on."""
    training: TrainingSpec
    """How long and how to train. Give exactly one of tokens, steps and epochs."""
    output: Location
    """The folder for checkpoints, history and the finished model, as a path or any fsspec URI.
    A relative path starts at the job file's folder."""
    token_cache: Location | None = None
    """A folder where jobs note which tokens their outputs hold, so that a later job copies them
    instead of tokenising again, or `none`. Default: `.outlast-tokens` beside the output, and the
    user's own cache folder."""
    nodes: NodesSpec = NodesSpec.model_construct()
    """The machines to train on. They change the speed, never the result."""
    parallelism: ParallelismSpec = ParallelismSpec.model_construct()
    """Pins parts of the layout. What is not pinned is planned for the nodes at hand."""
    checkpoint: CheckpointSpec = CheckpointSpec.model_construct()
    """When checkpoints are saved and how many stay."""
    recovery: RecoverySpec = RecoverySpec.model_construct()
    """What the job does about faults by itself."""
    tracking: TrackingSpec | None = None
    """Where the curves go, beside the output's history and TensorBoard files."""
    pods: PodsSpec = PodsSpec.model_construct()
    """The job's pods on Kubernetes. `outlast run` ignores this."""
    backoff_limit: Annotated[Natural, Field(le=100)] | None = None
    """How often to try again, with no new step in between, after an error of the job's own. Lost
    nodes and evicted pods never count. Default: 2 for errors in training, and 3 for pods that
    exit."""
    suspend: StrictBool = False
    """On Kubernetes, save the job and free its pods, until this is false again."""
    active_deadline_seconds: Seconds | None = None
    """On Kubernetes, save and fail the job once it has had workers for this long in all."""
    ttl_seconds_after_finished: Seconds | None = None
    """On Kubernetes, delete the job this long after it has succeeded or failed. Its output
    stays."""
    retry: Natural = 0
    """On Kubernetes, raise this to run a failed job again, from its newest checkpoint."""

    def locations(self) -> Iterator[tuple[str, str]]:
        """Each path or URI, after its field."""
        yield "spec.output", self.output
        if self.token_cache not in (None, NO_TOKEN_CACHE):
            yield "spec.tokenCache", str(self.token_cache)
        if self.model.weights:
            yield "spec.model.weights", self.model.weights
        if self.model.from_checkpoint:
            yield "spec.model.fromCheckpoint.output", self.model.from_checkpoint.output
        if self.model.tokenizer not in (None, BYTE_TOKENIZER):
            yield "spec.model.tokenizer", str(self.model.tokenizer)
        for path, source in self.all_sources():
            yield f"spec.{path}.uri", source.uri

    def all_sources(self) -> Iterator[tuple[str, Source]]:
        """Each after its field below `spec`."""
        lists = {"data.sources": self.data.sources, "data.validation": self.data.validation}
        for number, phase in enumerate(self.training.phases):
            lists[f"training.phases[{number}].sources"] = phase.sources or []
        for path, sources in lists.items():
            yield from ((f"{path}[{index}]", source) for index, source in enumerate(sources))

    def sizes_split_by_tp(self, model: Architecture | None = None) -> dict[str, int]:
        """The sizes that the tensor parallel degree must divide, by field name."""
        model = model or self.model.architecture()
        sizes = {"heads": model.heads, "kvHeads": model.kv_heads, "ffnSize": model.ffn_size}
        if self.objective == "pretrain":
            # A packed row is padded to fit instead.
            sizes["sequenceLength"] = self.data.sequence_length
        return sizes

    def wrong_pin(self, model: Architecture) -> tuple[str, str] | None:
        """A field of parallelism that the model does not allow, and why."""
        tp, pp = self.parallelism.tp or 1, self.parallelism.pp or 1
        for name, size in self.sizes_split_by_tp(model).items():
            if size % tp:
                return "parallelism.tp", f"{tp} does not divide {name} ({size})"
        if pp > model.layers:
            return "parallelism.pp", f"{pp} stages are more than the {model.layers} layers"
        if pp > 1 and pp * (chunks := self.parallelism.interleave or 1) > model.layers:
            too_many = f"{chunks} chunks in each of {pp} stages"
            return "parallelism.interleave", f"{too_many} are more than the {model.layers} layers"
        return None

    @model_validator(mode="after")
    def _check_pins(self) -> Self:
        if self.model.is_new and (wrong := self.wrong_pin(self.model.architecture())):
            raise field_error(*wrong)
        tp, pp = self.parallelism.tp or 1, self.parallelism.pp or 1
        workers = self.nodes.count * self.nodes.workers
        if tp * pp > workers:
            raise field_error(
                "parallelism",
                f"tp {tp} and pp {pp} need {tp * pp} workers, but spec.nodes gives {workers}",
            )
        return self


class PretrainSpec(JobSpec):
    """What to train. model, data and training define the result, so only later steps may change."""

    objective: ClassVar[Objective] = "pretrain"

    @model_validator(mode="after")
    def _check_kind(self) -> Self:
        if self.model.chat_template:
            raise field_error("model.chatTemplate", ONLY_FOR_TUNING)
        return self


class TuningSpec(JobSpec):
    """What SFTJob and DPOJob share."""

    training: TuningTraining = TuningTraining.model_construct()
    """How long and how to train. Give at most one of tokens, steps and epochs."""
    recovery: TuningRecovery = TuningRecovery.model_construct()
    """What the job does about faults by itself."""

    @model_validator(mode="after")
    def _check_kind(self) -> Self:
        if self.data.mask_between_documents:
            raise field_error("data.maskBetweenDocuments", ONLY_FOR_PRETRAINING)
        for path, source in self.all_sources():
            if source.text_field != "text":
                raise field_error(f"{path}.textField", ONLY_FOR_PRETRAINING)
        return self


class SFTSpec(TuningSpec):
    """What to train. model, data and training define the result, so only later steps may change."""

    objective: ClassVar[Objective] = "sft"


class DPOSpec(TuningSpec):
    """What to train. model, data and training define the result, so only later steps may change."""

    objective: ClassVar[Objective] = "dpo"

    training: DPOTraining = DPOTraining.model_construct()
    """How long and how to train. Give at most one of tokens, steps and epochs."""


class Metadata(Record):
    model_config = ConfigDict(extra="allow")

    name: Text


class Job(Section):
    """A resource of any kind."""

    api_version: Literal["training.outlast.dev/v1alpha1"]
    kind: Kind
    metadata: Metadata
    spec: JobSpec
    # So that the output of `kubectl get -o yaml` is a job file too.
    status: dict[str, Any] | None = Field(None, exclude=True)

    @property
    def reference(self) -> JobReference:
        return JobReference.model_construct(kind=self.kind, name=self.metadata.name)


class PretrainJob(Job):
    """Trains a dense decoder on text, from scratch or from given weights."""

    kind: Literal["PretrainJob"]
    spec: PretrainSpec


class SFTJob(Job):
    """Fine-tunes a model on the replies in conversations."""

    kind: Literal["SFTJob"]
    spec: SFTSpec


class DPOJob(Job):
    """Fine-tunes a model on pairs of a chosen and a rejected reply."""

    kind: Literal["DPOJob"]
    spec: DPOSpec


KINDS: dict[str, type[Job]] = {job.__name__: job for job in (PretrainJob, SFTJob, DPOJob)}
SPECS: dict[Objective, type[JobSpec]] = {s.objective: s for s in (PretrainSpec, SFTSpec, DPOSpec)}


def spec_type(job: type[Job]) -> type[JobSpec]:
    return cast(type[JobSpec], job.model_fields["spec"].annotation)


def kind_of(spec: JobSpec) -> str:
    return next(kind for kind, job in KINDS.items() if isinstance(spec, spec_type(job)))
