"""What a file would do on a model, worked out from its tokenizer alone and in flat memory."""

import sqlite3
import time
from contextlib import closing
from pathlib import Path

import msgspec

from jobs.input.images.paths import require_media_root
from jobs.input.reader import check_usable, read_rows
from jobs.records import Job, JobSpec, Payload, Totals
from jobs.validation.images import checking_images, sources_in
from jobs.validation.responses.request import in_its_own_terms
from jobs.validation.rows import Row, RowParser, repeated_id
from jobs.validation.shared_prefixes import SharedPrefixes
from model_specs.checkpoint.files import find_model
from model_specs.checkpoint.generation import sampling_defaults, sampling_warnings
from model_specs.load import load_spec
from model_specs.spec import ModelSpec
from model_specs.vision import load_vision
from protocol.config import Config
from protocol.errors import Failure, RowError
from protocol.requests import Request, images_of
from tokenization.grammars import Grammars
from tokenization.images.spans import find_images
from tokenization.pooled_inputs import PooledInputs
from tokenization.prompts import prepare
from tokenization.tokenizer import Tokenizer

_MAX_PROBLEMS = 100


class Problem(msgspec.Struct, frozen=True):
    line: int
    custom_id: str | None
    code: str
    message: str
    param: str | None


class Report(msgspec.Struct, kw_only=True):
    """Token counts are of the rows that would run."""

    max_model_len: int  # the context, or less if the KV pool is smaller
    rows: int = 0
    bad_rows: int = 0
    problems: list[Problem] = []  # the first of the bad rows
    errors: dict[str, int] = {}  # all of them, by code
    over_context: int = 0
    capped_rows: int = 0  # whose `max_tokens` reaches past the context
    truncated_rows: int = 0  # whose prompt `truncate_prompt_tokens` would cut
    rows_without_max_tokens: int = 0
    prompts: int = 0
    prompt_tokens: int = 0
    images: int = 0
    image_tokens: int = 0  # among the prompts' tokens
    longest_prompt: int = 0
    mean_prompt: float = 0.0
    max_completion_tokens: int = 0  # if every choice ran to its limit
    shared_prefix_share: float = 0.0  # of prompt tokens, which the prefix cache could save
    ignored_fields: list[str] = []
    warnings: list[str] = []
    first_prompt: str | None = None  # as the model would read it


def check(config: Config, path: Path) -> Report:
    """Raises UsageError for an unusable file or model."""
    check_usable(path, config.max_job_bytes)
    require_media_root(config)
    # The database is a temporary file, which SQLite removes.
    with closing(sqlite3.connect("")) as db, checking_images(config) as (sources, read_image):
        parser = RowParser(
            config.model,
            0,
            config.template_time(time.time()),
            sampling_defaults(config),
            read_image,
        )
        checker, rows = _Checker(config, db), read_rows(path, config.max_job_bytes)
        for number, raw in enumerate(sources.ahead(rows, lambda row: sources_in(row.value)), 1):
            checker.add(parser.parse(number, raw))
    return checker.finish(parser)


class _Checker:
    def __init__(self, config: Config, db: sqlite3.Connection) -> None:
        self._config = config
        self._spec = spec = load_spec(config)
        self._tokenizer = Tokenizer(find_model(config), config.reply_format)
        self._grammars = Grammars(self._tokenizer, spec.vocab_size)
        self._pooled = PooledInputs(self._tokenizer, spec) if spec.pooling else None
        self._shared = SharedPrefixes()
        self._takes_images = False  # until a row has asked
        self._report = Report(max_model_len=_max_len(config, spec))
        self._db = db
        db.execute("CREATE TABLE ids (id TEXT PRIMARY KEY, line INTEGER) WITHOUT ROWID")

    def add(self, row: Row) -> None:
        self._report.rows += 1
        repeat = self._repeat(row)
        if failure := row.failure or repeat:
            self._fail(row, failure)
        elif row.payload:
            requests = row.payload.requests
            try:
                if self._pooled and (requests[0].sampling.pooling or not self._spec.generates):
                    self._count_pooled(self._pooled, requests)
                else:
                    self._count(row.payload)
            except RowError as error:
                is_response = type(row.form) is bytes
                self._fail(row, in_its_own_terms(error.failure) if is_response else error.failure)

    def finish(self, parser: RowParser) -> Report:
        report = self._report
        report.over_context = report.errors.get("context_length_exceeded", 0)
        report.mean_prompt = report.prompt_tokens / max(report.prompts, 1)
        report.shared_prefix_share = self._shared.shared_tokens() / max(report.prompt_tokens, 1)
        report.ignored_fields = sorted(parser.ignored_fields | parser.unknown_fields)
        job = Job(  # the one that the file would become, for its warnings
            id="",
            spec=JobSpec(owner="", model=self._config.model, fingerprint=""),
            seed=0,
            created_at=0,
            totals=Totals(capped=report.capped_rows),
            other_models=sorted(parser.other_models),
            unknown_fields=sorted(parser.unknown_fields),
        )
        report.warnings = [*self._spec.notes, *sampling_warnings(self._config), *job.warnings]
        return report

    def _repeat(self, row: Row) -> Failure | None:
        if row.custom_id is None:
            return None
        insert = "INSERT OR IGNORE INTO ids VALUES (?, ?)"
        if self._db.execute(insert, (row.custom_id, row.line)).rowcount:
            return None
        [(first,)] = self._db.execute("SELECT line FROM ids WHERE id = ?", (row.custom_id,))
        return repeated_id(row.custom_id, row.line, first)

    def _count(self, payload: Payload) -> None:
        """Does what a prefill worker does before the model runs, and counts only if all passes."""
        report, prompts, images = self._report, [], []
        vocab_size = self._spec.vocab_size
        for request in payload.requests:
            if images_of(request.prompt) and not self._takes_images:
                self._takes_images = bool(load_vision(self._config))
            prompts.append(prepare(self._tokenizer, request, vocab_size, report.max_model_len))
            self._grammars.matcher(request, prompts[-1].prompt_ids)
            images.append(find_images(self._tokenizer, request.prompt, prompts[-1].prompt_ids))
        if report.first_prompt is None:
            first = payload.requests[0]
            report.first_prompt = self._tokenizer.render_text(first.prompt, first.submitted_at)
        for prompt, spans in zip(prompts, images, strict=True):
            report.prompt_tokens += len(prompt.prompt_ids)
            report.longest_prompt = max(report.longest_prompt, len(prompt.prompt_ids))
            report.max_completion_tokens += prompt.max_tokens * payload.n
            self._shared.add(spans.keyed_ids if spans else prompt.prompt_ids)
            for span in spans.spans if spans else ():
                report.images += not span.first
                report.image_tokens += span.end - span.start
        report.prompts += len(prompts)
        report.capped_rows += any(prompt.capped for prompt in prompts)
        report.truncated_rows += any(prompt.truncated for prompt in prompts)
        report.rows_without_max_tokens += payload.requests[0].sampling.max_tokens is None

    def _count_pooled(self, inputs: PooledInputs, requests: list[Request]) -> None:
        report, pooling, found = self._report, self._spec.pooling, []
        for each in inputs.encode(requests, report.max_model_len):
            if isinstance(each, Failure):
                raise RowError(each.code, each.message, each.param)
            found.append(each)
        if report.first_prompt is None:
            report.first_prompt = inputs.render(requests[0])
        for each in found:
            report.prompt_tokens += len(each.ids)
            report.longest_prompt = max(report.longest_prompt, len(each.ids))
            if pooling and not (self._spec.encoder or pooling.reads_every_token):
                self._shared.add(each.ids)
        report.prompts += len(found)
        report.truncated_rows += any(each.truncated for each in found)

    def _fail(self, row: Row, failure: Failure) -> None:
        report = self._report
        report.bad_rows += 1
        report.errors[failure.code] = report.errors.get(failure.code, 0) + 1
        if len(report.problems) < _MAX_PROBLEMS:
            report.problems.append(
                Problem(row.line, row.custom_id, failure.code, failure.message, failure.param)
            )


def _max_len(config: Config, spec: ModelSpec) -> int:
    """A worker lets one sequence fill all of its pool but a block."""
    if config.kv_cache_tokens is None or spec.encoder:
        return spec.context
    blocks = max(-(-config.kv_cache_tokens // config.kv_block_size), 2)
    return min(spec.context, (blocks - 1) * config.kv_block_size)
